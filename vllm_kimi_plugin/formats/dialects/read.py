"""From a dialect's tensors to a number format."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Packing
from vllm_kimi_plugin.formats.weight import QuantizedWeight, interleave_nibbles, scale_dtype


def _pack_codes(values: Tensor) -> Tensor:
    """From -8 ... 7 to the codes 0 ... 15, two to a byte."""
    codes = values.to(torch.int8).view(torch.uint8) + 8
    if codes.max() > 15:
        low, high = map(int, values.aminmax())
        raise PluginError(f"the config says 4 bits, but a weight tensor has values from {low} to {high}")
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _nibbles(words: Tensor, packing: Packing) -> Tensor:
    """Give each of the eight numbers in a word a byte of its own, in their order."""
    words = words.contiguous().view(torch.int32)
    pairs = (interleave_nibbles(words) if packing == Packing.AWQ else words).view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def _transposed_back(dialect: Dialect, packing: Packing, name: str, tensor: Tensor, device: str | None) -> Tensor:
    if name == dialect.zero_points:
        words = tensor.view(torch.int32).mT if packing == Packing.ROWS else tensor.view(torch.int32)
        # GPTQModel subtracts the ones from a whole word, so a zero point of 0 has borrowed from its neighbour.
        return _nibbles(words + 0x11111111 if packing == Packing.GPTQ else words, packing).mT
    if name == dialect.codes and packing == Packing.AWQ:
        codes = _nibbles(tensor.to(device), packing)
        return (codes[0::2] | codes[1::2] << 4).mT.contiguous().view(torch.int32)
    return tensor.mT if dialect.is_transposed else tensor


def as_loaded(dialect: Dialect, name: str, tensor: Tensor, device: str | None = None) -> Tensor:
    """Convert one of a checkpoint's tensors to the dialect `dialect.loaded`. `device` is where to do the heavy part."""
    if dialect.packing and name in dialect.needed:
        tensor = _transposed_back(dialect, dialect.packing, name, tensor, device)
    if name in (dialect.scales, dialect.zero_points) and dialect.scale_repeats > 1:
        return tensor.repeat_interleave(dialect.scale_repeats, -1)
    if name == dialect.codes and dialect.unpacked:
        return _pack_codes(tensor.to(device))
    return tensor


def read_weight(dialect: Dialect, tensors: Mapping[str, Tensor], part_rows: Sequence[int]) -> QuantizedWeight:
    """Read one weight from matrices that are fused along their rows. The tensor scale has one entry for each part."""
    tensors = {name: as_loaded(dialect, name, tensor) for name, tensor in tensors.items()}
    codes = tensors[dialect.codes].contiguous()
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
        scales = tensors[dialect.scales].contiguous()
        if dialect.format.is_integer:
            scales = scales.to(scale_dtype(dialect.format, scales.dtype))
    else:
        groups = codes.shape[-1] * dialect.format.codes_per_byte // dialect.format.group_size
        scales = codes.new_ones(*rows, groups, dtype=torch.bfloat16)
    zero_points = tensors[dialect.zero_points].contiguous() if dialect.zero_points else None
    return QuantizedWeight(dialect.format, codes, scales, row_scales, zero_points)
