"""Repack weights at load into the order that the kernels read."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.gemm.lookup import encode_words
from vllm_kimi_plugin.kernels.layout import FRAGMENT_ROWS, Layout
from vllm_kimi_plugin.kernels.scales import fit_scales, store_scales, stored_dtype
from vllm_kimi_plugin.kernels.shapes import STEP, padded


class PackedWeight(NamedTuple):
    """Padded matrices in fragment order. The shapes give sizes only: rows are not contiguous."""

    words: Tensor
    """int32 [experts, N, K / 8]"""
    scales: Tensor
    """[experts, N, K / 32], or with one for each larger group"""
    row_scales: Tensor
    """float32 [experts, N]"""

    @property
    def size(self) -> tuple[int, int]:
        return self.words.shape[1], 8 * self.words.shape[2]

    @classmethod
    def empty(
        cls, layout: Layout, experts: int, rows: int, columns: int, dtype: torch.dtype, device: torch.device | str
    ) -> "PackedWeight":
        """`dtype` is that of the checkpoint's scales, where the format leaves it open."""
        dtype = stored_dtype(layout, dtype)
        rows, columns = padded(rows), padded(columns)
        return cls(
            torch.empty(experts, rows, columns // 8, dtype=torch.int32, device=device),
            torch.empty(experts, rows, columns // 32 // layout.scale_lanes, dtype=dtype, device=device),
            torch.empty(experts, rows, dtype=torch.float32, device=device),
        )


def _arrange_rows(tensor: Tensor, layout: Layout, gated: bool) -> Tensor:
    """Pad [E, N, ...] with zero rows. See `Layout.gate_run` for the order of gated ones."""
    parts = tensor.unflatten(1, (2 if gated else 1, -1))
    result = parts.new_zeros(*parts.shape[:2], padded(parts.shape[2]), *parts.shape[3:])
    result[:, :, : parts.shape[2]] = parts
    return result.unflatten(2, (-1, layout.gate_run)).transpose(1, 2).flatten(1, 3)


def _to_fragments(tensor: Tensor, width: int, layout: Layout, lanes: int = 4) -> Tensor:
    """Order [E, N, K / 128 * lanes * width] as lanes hold it, so that it loads straight into their registers.

    NVIDIA   [16 rows' fragment][step][row][lane][width]
    AMD      [16 rows' fragment][step][lane][row][width]
    """
    experts, rows, _ = tensor.shape
    fragments = tensor.view(experts, rows // FRAGMENT_ROWS, FRAGMENT_ROWS, -1, lanes, width)
    order = (0, 1, 3, 4, 2, 5) if layout.arch.is_amd else (0, 1, 3, 2, 4, 5)
    return fragments.permute(order).reshape(tensor.shape)


def _pad_columns(weight: QuantizedWeight) -> QuantizedWeight:
    """With zeros under each row's last scale, which leaves the row's range as it is."""
    missing = padded(weight.columns) - weight.columns
    if not missing:
        return weight
    codes = torch.nn.functional.pad(weight.codes, (0, missing // 2), value=0x11 * weight.format.values.index(0.0))
    scales = torch.cat([weight.scales, *[weight.scales[..., -1:]] * (missing // weight.format.group_size)], -1)
    zeros = weight.zero_points
    zeros = None if zeros is None else torch.nn.functional.pad(zeros, (0, scales.shape[-1] - zeros.shape[-1]))
    return QuantizedWeight(weight.format, codes, scales, weight.row_scales, zeros)


def _pack_chunk(weight: QuantizedWeight, layout: Layout, gated: bool) -> PackedWeight:
    fitted = fit_scales(_pad_columns(weight).map(lambda tensor: _arrange_rows(tensor, layout, gated)), layout)
    scales = store_scales(fitted.scales, layout, weight.scales.dtype, fitted.zero_points)
    words = _to_fragments(encode_words(fitted.codes, layout), 4, layout)
    return PackedWeight(words, _to_fragments(scales, 1, layout, 4 // layout.scale_lanes), fitted.row_scales)


def pack(weight: QuantizedWeight, layout: Layout, *, gated: bool = False) -> PackedWeight:
    """Repack [experts, N, K] on its own device, a bounded number of weights at a time.

    With `gated`, the first half of the rows is the gate and the second half is up.
    """
    if weight.format != layout.format:
        raise ValueError(f"{weight.format.name} weights cannot be packed as {layout}")
    experts = len(weight.codes)
    rows = 2 * padded(weight.rows // 2) if gated else weight.rows
    result = PackedWeight.empty(layout, experts, rows, weight.columns, weight.scales.dtype, weight.codes.device)

    # Gate and up rows are interleaved, so an expert's stay together.
    for chunk in weight.chunks(rows if gated else STEP):
        for whole, part in zip(result, _pack_chunk(weight[chunk], layout, gated), strict=True):
            whole[chunk] = part
    return result
