"""A quantized matrix, independent of the checkpoint it came from and the GPU it goes to."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.int4 import GROUP_SIZES, INT4, INT4_ZP
from vllm_kimi_plugin.formats.number_format import NumberFormat

CHUNK_WEIGHTS = 2**25
"""How many weights a conversion holds in float32 at once."""
_CPU_CHUNK_WEIGHTS = 2**20
"""On a CPU, a larger piece misses the cache, and the allocator maps fresh pages for each result."""


def scale_dtype(number_format: NumberFormat, model_dtype: torch.dtype) -> torch.dtype:
    return getattr(torch, number_format.scale_type) if number_format.scale_type else model_dtype


def decode_scales(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def decode_codes(number_format: NumberFormat, codes: Tensor) -> Tensor:
    """Bytes to unscaled float32 values."""
    values = torch.tensor(number_format.values, dtype=torch.float32, device=codes.device)
    if number_format.codes_per_byte == 2:
        # A byte's two values travel as one element, which a CPU looks up several times faster than a row of two.
        values = torch.cartesian_prod(values, values).flip(1).flatten().view(torch.int64)
    return values.index_select(0, codes.int().flatten()).view(codes.shape).view(torch.float32)


def interleave_nibbles(words: Tensor) -> Tensor:
    """Nibbles 7 6 5 4 3 2 1 0 of int32 words to 7 3 6 2 5 1 4 0: swap the middle bytes, then the middle nibbles."""
    for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
        difference = (words ^ (words >> shift)) & mask
        words = words ^ difference ^ (difference << shift)
    return words


@dataclass(frozen=True)
class QuantizedWeight:
    """weight[..., n, k] = (value of the code - zero point of its group) * scale of its group * scale of its row.

    `INT4` may be given groups of 64 or 128, and zero points. The format then becomes the one that has those zero
    points, or without them each scale is repeated for groups of 32.
    """

    format: NumberFormat
    codes: Tensor
    """uint8 [..., N, K / codes_per_byte]; of two, the even column is the low nibble."""
    scales: Tensor
    """[..., N, K / group_size], as the format stores them."""
    row_scales: Tensor
    """float32 [..., N]. Per-tensor scales go here, so fused matrices keep their own."""
    zero_points: Tensor | None = None
    """uint8 from 0 to 15, shaped as the scales, in a format that has them."""

    def __post_init__(self) -> None:
        for name, tensor in zip(("codes", "scales", "row_scales", "zero_points"), self.tensors, strict=False):
            if not isinstance(tensor, Tensor) or (name != "row_scales" and not tensor.dim()):
                raise PluginError(f"{name} must be a tensor with a dimension for the weight's columns")
        size = self.columns / max(self.scales.shape[-1], 1)
        if self.format == INT4 and size in GROUP_SIZES:
            if self.zero_points is not None:
                object.__setattr__(self, "format", INT4_ZP[int(size)])
            elif size > INT4.group_size:
                object.__setattr__(self, "scales", self.scales.repeat_interleave(int(size) // INT4.group_size, -1))
        rows, groups = self.codes.shape[:-1], self.columns / self.format.group_size
        if self.scales.shape != (*rows, groups) or self.row_scales.shape != rows:
            sizes = "32, 64 or 128" if self.format == INT4 else self.format.group_size
            raise PluginError(
                f"{self.format.name} codes of shape {tuple(self.codes.shape)} need one scale per {sizes} weights and "
                f"one per row, but scales has shape {tuple(self.scales.shape)} and row_scales "
                f"{tuple(self.row_scales.shape)}"
            )
        wanted = tuple(self.scales.shape) if self.format.has_zero_points else None
        if (found := None if self.zero_points is None else tuple(self.zero_points.shape)) != wanted:
            raise PluginError(f"the shape of zero_points must be {wanted} for this {self.format}, and is {found}")

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Return the fields after `format`, without zero points where there are none."""
        return self.codes, self.scales, self.row_scales, *(() if self.zero_points is None else (self.zero_points,))

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Apply a function that changes only the dimensions before K, or the device, to each tensor."""
        return QuantizedWeight(self.format, *map(function, self.tensors))

    def zero_bytes(self) -> Tensor | int:
        """Return the byte of two codes that stand for zero: as [..., N, groups, 1] if each group has its own."""
        return 0x11 * (self.format.values.index(0.0) if self.zero_points is None else self.zero_points[..., None])

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def columns(self) -> int:
        return self.format.codes_per_byte * self.codes.shape[-1]

    def __getitem__(self, index: int | slice | tuple[int | slice, slice] | Tensor | None) -> "QuantizedWeight":
        """Index the dimensions before K."""
        return self.map(lambda tensor: tensor[index])

    def chunks(self, row_multiple: int) -> list[tuple[slice, slice]]:
        """Indices that cut [experts, N, K] into pieces of about CHUNK_WEIGHTS, or smaller ones on a CPU."""
        weights = min(CHUNK_WEIGHTS, _CPU_CHUNK_WEIGHTS) if self.codes.is_cpu else CHUNK_WEIGHTS
        rows = max(1, weights // (self.columns * row_multiple)) * row_multiple
        experts = max(1, rows // self.rows)
        starts = itertools.product(range(0, len(self.codes), experts), range(0, self.rows, rows))
        return [(slice(expert, expert + experts), slice(row, row + rows)) for expert, row in starts]

    def group_values(self) -> Tensor:
        """float32 [..., N, K]: the weights before their row scales."""
        values = decode_codes(self.format, self.codes).unflatten(-1, (-1, self.format.group_size))
        if self.zero_points is not None:
            values -= self.zero_points[..., None]
        return values.mul_(decode_scales(self.scales)[..., None]).flatten(-2)

    def dequantize(self) -> Tensor:
        return self.group_values().mul_(self.row_scales[..., None])
