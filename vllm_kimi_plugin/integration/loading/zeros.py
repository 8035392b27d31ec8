"""Find matrices that hold nothing. An unfinished download leaves zero bytes, which every format can read."""

from functools import cache

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.settings import SELF_CHECK

ADVICE = f"An unfinished download leaves that: download it again. If it is meant, {SELF_CHECK}=off skips the check."
_GLANCE = 64


def _holds_only(tensor: Tensor, allowed: frozenset[int]) -> bool:
    """Its first bytes settle it for nearly every tensor, so that the rest need not be read."""
    start = tensor[(0,) * (tensor.dim() - 1)].reshape(-1)[:_GLANCE]
    if not allowed.issuperset(start.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()):
        return False
    counts = tensor.contiguous().view(-1).view(torch.uint8).bincount()
    return allowed.issuperset(counts.nonzero()[:, 0].tolist())


def is_blank(tensor: Tensor) -> bool:
    """Return whether all bytes are zero. As codes, they may stand for 0 or for -8; as scales, for 0 or for 2**-127."""
    return _holds_only(tensor, frozenset([0]))


@cache
def _zero_bytes(values: tuple[float, ...], signed: bool) -> frozenset[int]:
    codes = [code ^ 8 * signed for code, value in enumerate(values) if value == 0]
    return frozenset(codes if len(values) > 16 else (low | high << 4 for low in codes for high in codes))


def encodes_zeros(codes: Tensor, dialect: Dialect) -> bool:
    """Return whether every code stands for zero, as a quantizer leaves a dead matrix."""
    return _holds_only(codes, _zero_bytes(dialect.format.values, dialect.signed_interleaved))
