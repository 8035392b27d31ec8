"""Turn activations into a GEMM's right operand: padded, in lane order, and in the dtype that the reader takes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.formats.fp8 import fp8_max
from vllm_kimi_plugin.kernels.config import Tile, overlap_arguments
from vllm_kimi_plugin.kernels.gemm.overlap import wait_for_previous
from vllm_kimi_plugin.kernels.launch.per_batch import PerBatch, per_token
from vllm_kimi_plugin.kernels.launch.steps import launch
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.shapes import padded

# Keeps the reciprocal of an all-zero row's peak finite.
SMALLEST_PEAK = tl.constexpr(1e-30)
SMALLEST_POWER = tl.constexpr(-100)
_TALLEST_GATHERING = 32
"""Gathering takes four times the loads. In a taller tile they would cost more than a pass over the inputs does."""


class Operand(NamedTuple):
    values: Tensor
    scales: Tensor | None
    """float32, one per row; None unless the values are FP8, or float16 that came from a wider range."""

    @classmethod
    def empty(cls, like: Tensor, rows: int, columns: int, layout: Layout, wide_half: bool = False) -> "Operand":
        dtype = layout.operand_dtype(torch.float16 if wide_half else like.dtype)
        values, has_scales = like.new_empty(rows, padded(columns), dtype=dtype), dtype != like.dtype or wide_half
        return cls(per_token(values), per_token(like.new_empty(rows, dtype=torch.float32)) if has_scales else None)


def row_arguments(columns: int, layout: Layout) -> dict[str, Any]:
    """Return the launch arguments of a kernel that ends in `store_operand`."""
    block = triton.next_power_of_2(padded(columns))
    return {
        "K": padded(columns),
        "BLOCK_K": block,
        "LANE_RUN": layout.lane_run,
        "SWAP_RUN": layout.swap_run,
        "FP8_MAX": fp8_max(layout.arch.fnuz),
        "num_warps": min(16, max(4, block // 1024)),
        **overlap_arguments(layout.overlaps_launches),
    }


@triton.jit
def source_columns(BLOCK_K: tl.constexpr, LANE_RUN: tl.constexpr, SWAP_RUN: tl.constexpr) -> tl.tensor:
    """Return the checkpoint's column for each column of the operand. See `Layout.lane_run` and `Layout.swap_run`."""
    k = tl.arange(0, BLOCK_K)
    lane, turn = k // LANE_RUN % 4, k % 128 // (4 * LANE_RUN)
    columns = k // 128 * 128 + lane * 32 + turn * LANE_RUN + k % LANE_RUN
    if SWAP_RUN > 1:
        columns += (columns % 2 - columns // SWAP_RUN % 2) * (SWAP_RUN - 1)
    return columns[None, :]


@triton.jit
def operand_columns(columns: tl.tensor, LANE_RUN: tl.constexpr) -> tl.tensor:
    """Reverse `source_columns` for the exact reader, given a range of the checkpoint's columns."""
    lane, turn = columns % 128 // 32, columns % 32 // LANE_RUN
    places = columns // 128 * 128 + (turn * 4 + lane) * LANE_RUN + columns % LANE_RUN
    return tl.max_contiguous(tl.multiple_of(places, LANE_RUN), LANE_RUN)


@triton.jit
def in_lane_order(x: tl.tensor, LANE_RUN: tl.constexpr, SWAP_RUN: tl.constexpr) -> tl.tensor:
    """Return the columns of `x` that `source_columns` names."""
    ROWS: tl.constexpr = x.shape[0]
    BLOCK_K: tl.constexpr = x.shape[1]
    if SWAP_RUN > 1:
        x = x.reshape(ROWS, BLOCK_K // (2 * SWAP_RUN), 2, SWAP_RUN // 2, 2).permute(0, 1, 4, 3, 2)
    return x.reshape(ROWS, BLOCK_K // 128, 4, 32 // LANE_RUN, LANE_RUN).permute(0, 1, 3, 2, 4).reshape(ROWS, BLOCK_K)


@triton.jit
def _to_half(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows of float32 as float16, each divided by a power of two for a peak just below 2^15; and those powers."""
    excess = tl.maximum((tl.max(tl.abs(x), axis=1).to(tl.int32, bitcast=True) >> 23) - (127 + 14), SMALLEST_POWER)
    shrink = ((127 - excess) << 23).to(tl.float32, bitcast=True)
    return (x * shrink[:, None]).to(tl.float16), ((127 + excess) << 23).to(tl.float32, bitcast=True)


@triton.jit
def store_operand(
    x: tl.tensor, rows: tl.tensor, live: tl.tensor, values_ptr: tl.tensor, scales_ptr: tl.tensor, K: tl.constexpr,
    FP8_MAX: tl.constexpr, WIDE_HALF: tl.constexpr,
) -> None:  # fmt: skip
    scales = 1.0
    if WIDE_HALF or (x.dtype.is_bf16() and values_ptr.dtype.element_ty.is_fp16()):
        x, scales = _to_half(x.to(tl.float32))
    if values_ptr.dtype.element_ty.is_fp8():
        x = x.to(tl.float32)
        peaks = tl.maximum(tl.max(tl.abs(x), axis=1), SMALLEST_PEAK)
        scales *= peaks * (1.0 / FP8_MAX)
        x *= tl.div_rn(tl.full(peaks.shape, FP8_MAX, tl.float32), peaks)[:, None]
    if scales_ptr is not None:
        tl.store(scales_ptr + rows, scales, mask=live)
    k = tl.arange(0, x.shape[1])[None, :]
    tl.store(values_ptr + rows[:, None] * K + k, x.to(values_ptr.dtype.element_ty), mask=live[:, None] & (k < K))


@triton.jit(do_not_specialize=["row_count"])
def _operand_kernel(
    x_ptr: tl.tensor, values_ptr: tl.tensor, scales_ptr: tl.tensor, row_count: tl.tensor, row_count_ptr: tl.tensor,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, WIDE_HALF: tl.constexpr,
    K: tl.constexpr, BLOCK_K: tl.constexpr, LANE_RUN: tl.constexpr, SWAP_RUN: tl.constexpr, FP8_MAX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(PDL)
    if row_count_ptr is not None:
        row_count = tl.load(row_count_ptr)
    if tl.program_id(0) * ROWS >= row_count:
        return
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < row_count
    # Through `source_columns`, each element would be a load of its own. So they are read in order, then moved.
    columns = tl.arange(0, BLOCK_K)[None, :]
    x = tl.load(x_ptr + rows[:, None] * COLUMNS + columns, mask=live[:, None] & (columns < COLUMNS), other=0.0)
    store_operand(in_lane_order(x, LANE_RUN, SWAP_RUN), rows, live, values_ptr, scales_ptr, K, FP8_MAX, WIDE_HALF)


def _aligned(x: Tensor) -> Tensor:
    """Triton would compile another kernel for a misaligned pointer."""
    return (x.clone() if x.storage_offset() * x.element_size() % 16 else x).contiguous()


def make_operand(x: Tensor, layout: Layout, row_count: Tensor | None = None, wide_half: bool = False) -> Operand:
    """Turn `x` into a GEMM's operand. `row_count`, a number on the device, leaves out the rows past it.

    With `wide_half`, `x` is float32 in a float16 model. It gets float16's precision, and keeps its range.
    """
    operand = Operand.empty(x, len(x), x.shape[1], layout, wide_half)
    arguments = row_arguments(x.shape[1], layout)
    rows = max(1, 2048 // arguments["BLOCK_K"])
    grid = (PerBatch(len(x)).in_pieces_of(rows),)
    launch(
        _operand_kernel, grid, x_ptr=_aligned(x), values_ptr=operand.values, scales_ptr=operand.scales,
        row_count=PerBatch(len(x)), row_count_ptr=row_count,
        COLUMNS=x.shape[1], ROWS=rows, WIDE_HALF=wide_half, **arguments,
    )  # fmt: skip
    return operand


def first_operand(x: Tensor, layout: Layout, tile: Tile) -> tuple[Operand, int | None]:
    """Return the operand of a layer's first GEMM, and that GEMM's GATHER_RUN.

    On Hopper the exact reader takes `x` as it is if that has its dtype, and its loads put the columns in lane order.
    """
    is_exact_on_hopper = not layout.arch.is_amd and layout.operand_dtype(x.dtype) == x.dtype
    if is_exact_on_hopper and tile.block_m <= _TALLEST_GATHERING and x.shape[1] == padded(x.shape[1]):
        return Operand(_aligned(x), None), layout.lane_run
    return make_operand(x, layout), None
