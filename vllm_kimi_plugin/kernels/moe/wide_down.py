"""The down GEMM for a short K at decode, on Hopper.

An expert has so few rows that one tile holds them all. A program keeps that tile, and Triton's pipeline streams
several tiles of weights past it. That takes few registers, so many programs wait for memory at once.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.config import MoEConfig
from vllm_kimi_plugin.kernels.gemm.arguments import gemm_arguments
from vllm_kimi_plugin.kernels.gemm.mainloop import load_short_rows, tile_rows
from vllm_kimi_plugin.kernels.gemm.operand import Operand
from vllm_kimi_plugin.kernels.gemm.overlap import prefetch_weights, prefetches, wait_for_previous
from vllm_kimi_plugin.kernels.gemm.step import (
    add_product,
    empty_total,
    load_weights,
    row_factors,
    unpack,
    weight_pointers,
)
from vllm_kimi_plugin.kernels.launch.steps import launch
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.routing import Routing, load_block
from vllm_kimi_plugin.kernels.moe.scatter import scatter
from vllm_kimi_plugin.kernels.pack import PackedWeight


@triton.jit(do_not_specialize=["topk_weights_ptr", "block_rows", "repeat"])
def _wide_down_kernel(
    out_ptr: tl.tensor, inputs_ptr: tl.tensor, input_scales_ptr: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    slots_ptr: tl.tensor, blocks_ptr: tl.tensor, block_count_ptr: tl.tensor, topk_weights_ptr: tl.tensor,
    block_rows: tl.tensor, repeat: tl.tensor, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, FUSED_SUM: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    first_column, block = tl.program_id(0) * repeat * C.BLOCK_N, tl.program_id(1)
    if prefetches(C.PDL, C.BLOCK_M) and block < tl.load(block_count_ptr):
        first_row = tl.load(blocks_ptr + 4 * block) * C.N + first_column
        prefetch_weights(words_ptr, scales_ptr, first_row, 0, 2 * C.BLOCK_N, C)
    wait_for_previous(C.PDL)
    if block >= tl.load(block_count_ptr):
        return
    expert, first, end = load_block(blocks_ptr, block)
    end = tl.minimum(end, first + block_rows)
    rows, live = tile_rows(first, end, C.BLOCK_M)
    inputs, slots = load_short_rows(inputs_ptr, first, end, C.K, C.BLOCK_M), tl.load(slots_ptr + rows)
    factors = tl.load(topk_weights_ptr + slots).to(tl.float32)
    if input_scales_ptr is not None:
        factors *= tl.load(input_scales_ptr + rows)

    DTYPE: tl.constexpr = inputs_ptr.dtype.element_ty
    for turn in range(repeat):
        column = first_column + turn * C.BLOCK_N
        weight_ptrs = weight_pointers(words_ptr, scales_ptr, expert * C.N + column, 0, C)
        row_scales = tl.load(row_scales_ptr + expert * C.N + column + tl.arange(0, C.BLOCK_N))
        total = empty_total(C.BLOCK_M, C.BLOCK_N, C.AMD)
        for step in tl.static_range(C.UNROLL):
            packed = load_weights(weight_ptrs, step, C)
            weights = unpack(packed, DTYPE, C)
            total = add_product(total, inputs[step], weights, C)
        result = (total if C.AMD else total.T) * row_factors(row_scales, DTYPE, C)[None, :]
        scatter(
            out_ptr, result * factors[:, None], slots, live, column, tl.arange(0, C.BLOCK_N)[None, :], 0,
            TOP_K, COLUMNS, FUSED_SUM, C.N, 1, DTYPE,
        )  # fmt: skip


def wide_down(
    target: Tensor, hidden: Operand, weight: PackedWeight, routing: Routing, topk_weights: Tensor, layout: Layout,
    config: MoEConfig, sums: dict[str, Any],
) -> None:  # fmt: skip
    """Launch the down GEMM that keeps its rows, and streams the weights past them."""
    tile, block_rows = config.down, config.gate_up.block_m
    grid = (weight.size[0] // (tile.block_n * tile.repeat), routing.most_blocks(len(weight.words), block_rows))
    launch(
        _wide_down_kernel, grid, out_ptr=target, topk_weights_ptr=topk_weights, **routing.block_pointers(),
        block_rows=block_rows, repeat=tile.repeat, **sums, **gemm_arguments(hidden, weight, layout, tile),
    )  # fmt: skip
