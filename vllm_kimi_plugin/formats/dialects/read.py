"""From a dialect's tensors to a number format."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.formats.weight import QuantizedWeight, interleave_nibbles


def read_weight(dialect: Dialect, tensors: Mapping[str, Tensor], part_rows: Sequence[int]) -> QuantizedWeight:
    """From matrices fused along their rows. The tensor scale has one entry for each part."""
    codes = tensors[dialect.codes]
    if dialect.signed_interleaved:
        # Flipping the sign bit adds 8. The constant is 0x88888888 as an int32.
        codes = interleave_nibbles(codes.view(torch.int32)) ^ -0x77777778
    codes = codes.view(torch.uint8)
    rows = codes.shape[:-1]

    row_scales = codes.new_ones(rows, dtype=torch.float32)
    if dialect.tensor_scale:
        parts = tensors[dialect.tensor_scale].float().view(*rows[:-1], len(part_rows))
        parts = parts.reciprocal() if dialect.tensor_scale_divides else parts
        row_scales = parts.repeat_interleave(torch.tensor(part_rows, device=codes.device), dim=-1)
    if dialect.row_scale:
        row_scales = row_scales * tensors[dialect.row_scale].view(rows)

    if dialect.scales:
        scales = tensors[dialect.scales]
    else:
        groups = codes.shape[-1] * dialect.format.codes_per_byte // dialect.format.group_size
        scales = codes.new_ones(*rows, groups, dtype=torch.bfloat16)
    return QuantizedWeight(dialect.format, codes, scales, row_scales)
