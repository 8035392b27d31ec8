"""The experts' second GEMM, with the router's weights and the sum over a token's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.config import MoEConfig
from vllm_kimi_plugin.kernels.launch import launch
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.mainloop import input_pointers, load_inputs, multiply_tile, tile_rows
from vllm_kimi_plugin.kernels.operand import Operand
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.routing import Routing, load_block
from vllm_kimi_plugin.kernels.sum_parts import sum_parts


@triton.jit
def _narrow(x: tl.tensor, DTYPE: tl.constexpr, OPERAND_DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE and tl.float8e4b8 == OPERAND_DTYPE:
        # gfx942 rounds to bfloat16 in software. Adding half of the last place and cutting takes two
        # instructions, not five. An integer sum would take one, but carries some NaNs over into zero.
        sign_and_exponent = (x.to(tl.uint32, bitcast=True) & 0xFF800000).to(tl.float32, bitcast=True)
        rounded = tl.fma(sign_and_exponent, 2.0**-8, x)
        return (rounded.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def _load_slots(
    slots_ptr: tl.tensor, topk_weights_ptr: tl.tensor, input_scales_ptr: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's slot, and what its result is multiplied by."""
    # Triton would load a vector shorter than the program's threads straight into the accumulator's
    # layout, 32 addresses a thread for a tall tile. Two copies are loaded once and handed round.
    copies = rows[:, None] + tl.zeros((rows.shape[0], 2 if rows.shape[0] >= 128 else 1), tl.int32)
    factors = tl.load(topk_weights_ptr + tl.load(slots_ptr + copies)).to(tl.float32)
    if input_scales_ptr is not None:
        factors *= tl.load(input_scales_ptr + copies)
    return tl.load(slots_ptr + rows), tl.max(factors, 1)


@triton.jit(do_not_specialize=["topk_weights_ptr"])
def _down_kernel(
    out_ptr: tl.tensor, inputs_ptr: tl.tensor, input_scales_ptr: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    slots_ptr: tl.tensor, blocks_ptr: tl.tensor, block_count_ptr: tl.tensor, topk_weights_ptr: tl.tensor,
    TOP_K: tl.constexpr, COLUMNS: tl.constexpr, TILES_PER_BLOCK: tl.constexpr,
    REPEAT: tl.constexpr, FUSED_SUM: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    SPLIT_K: tl.constexpr, UNROLL: tl.constexpr,
    FORMAT: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr, NATIVE: tl.constexpr, LANE_RUN: tl.constexpr,
) -> None:  # fmt: skip
    # Blocks vary fastest, so the columns being summed stay in cache until every expert has added to them.
    block, split = tl.program_id(0) // TILES_PER_BLOCK, tl.program_id(2)
    if block >= tl.load(block_count_ptr):
        return
    expert, first, end = load_block(blocks_ptr, block)
    first += tl.program_id(0) % TILES_PER_BLOCK * BLOCK_M
    if first >= end:
        return
    rows, live = tile_rows(first, end, BLOCK_M)
    input_ptrs = input_pointers(inputs_ptr, rows, split, K, SPLIT_K)

    # A short K leaves nothing to pipeline. Tiles along N take its place, and share what is loaded
    # here. A long K needs the registers, and loads it afterwards.
    SHORT_K: tl.constexpr = K == 128 * UNROLL * SPLIT_K
    inputs = load_inputs(input_ptrs, UNROLL) if SHORT_K else None
    if SHORT_K:
        slots, factors = _load_slots(slots_ptr, topk_weights_ptr, input_scales_ptr, rows)
    for i in range(REPEAT):
        first_column = (tl.program_id(1) * REPEAT + i) * BLOCK_N
        total = multiply_tile(
            input_ptrs, inputs, words_ptr, scales_ptr, row_scales_ptr, expert * N + first_column, split,
            K, BLOCK_N, SPLIT_K, UNROLL, FORMAT, AMD, PORTABLE, NATIVE, LANE_RUN,
        )  # fmt: skip
        if not SHORT_K:
            slots, factors = _load_slots(slots_ptr, topk_weights_ptr, input_scales_ptr, rows)
        result = _narrow(total * factors[:, None], out_ptr.dtype.element_ty, inputs_ptr.dtype.element_ty)
        out_rows = slots // TOP_K if FUSED_SUM else slots * SPLIT_K + split
        out_ptrs = out_ptr + (out_rows[:, None] * COLUMNS + tl.arange(0, BLOCK_N)[None, :])
        mask = live[:, None]
        if COLUMNS != N:
            mask &= (first_column + tl.arange(0, BLOCK_N) < COLUMNS)[None, :]
        if FUSED_SUM:
            tl.atomic_add(out_ptrs + first_column, result, mask=mask, sem="relaxed")
        else:
            tl.store(out_ptrs + first_column, result, mask=mask)


def down(
    out: Tensor,
    hidden: Operand,
    weight: PackedWeight,
    routing: Routing,
    topk_weights: Tensor,
    layout: Layout,
    config: MoEConfig,
) -> None:
    """out[token] = the sum over its rows of router weight * (hidden[row] @ down.T)."""
    (tokens, columns), top_k = out.shape, topk_weights.shape[1]
    tile, fused_sum = config.down, config.fused_sum
    if fused_sum:
        target = out.zero_()
    else:
        dtype = torch.float32 if tile.split_k > 1 else out.dtype
        target = out.new_empty(tokens, top_k, tile.split_k, columns, dtype=dtype)
    tiles_per_block = triton.cdiv(config.gate_up.block_m, tile.block_m)
    grid = (len(routing.blocks) * tiles_per_block, weight.size[0] // (tile.block_n * tile.repeat), tile.split_k)
    launch(
        _down_kernel, grid,
        target, *hidden, *weight, routing.slots, routing.blocks, routing.block_count, topk_weights.contiguous(),
        TOP_K=top_k, COLUMNS=columns, TILES_PER_BLOCK=tiles_per_block, REPEAT=tile.repeat, FUSED_SUM=fused_sum,
        **tile.arguments(layout, *weight.size),
    )  # fmt: skip
    if not fused_sum:
        sum_parts(out, target, routing.ranks)
