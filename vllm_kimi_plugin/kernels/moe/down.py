"""The experts' second GEMM, with the router's weights and the sum over a token's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.config import MoEConfig
from vllm_kimi_plugin.kernels.gemm.arguments import gemm_arguments
from vllm_kimi_plugin.kernels.gemm.mainloop import halvings, input_pointers, multiply_tile, tile_rows
from vllm_kimi_plugin.kernels.gemm.operand import Operand
from vllm_kimi_plugin.kernels.gemm.overlap import prefetch_weights, prefetches, wait_for_previous
from vllm_kimi_plugin.kernels.gemm.sum_parts import sum_parts
from vllm_kimi_plugin.kernels.launch.per_batch import per_token
from vllm_kimi_plugin.kernels.launch.steps import launch, zero
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.routing import Routing, load_block
from vllm_kimi_plugin.kernels.moe.scatter import scatter
from vllm_kimi_plugin.kernels.moe.short_down import short_down
from vllm_kimi_plugin.kernels.moe.wide_down import wide_down
from vllm_kimi_plugin.kernels.pack import PackedWeight


@triton.jit
def _load_slots(
    slots_ptr: tl.tensor, topk_weights_ptr: tl.tensor, input_scales_ptr: tl.tensor, rows: tl.tensor,
    COPIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each row's slot, and what its result is multiplied by."""
    # Triton would load a vector shorter than the program's threads straight into the accumulator's
    # layout, 32 addresses a thread for a tall tile. So enough copies for all are loaded and handed round.
    copies = rows[:, None] + tl.zeros((rows.shape[0], COPIES if rows.shape[0] >= 128 else 1), tl.int32)
    factors = tl.load(topk_weights_ptr + tl.load(slots_ptr + copies)).to(tl.float32)
    if input_scales_ptr is not None:
        factors *= tl.load(input_scales_ptr + copies)
    return tl.load(slots_ptr + rows), tl.max(factors, 1)


@triton.jit(do_not_specialize=["topk_weights_ptr"])
def _down_kernel(
    out_ptr: tl.tensor, inputs_ptr: tl.tensor, input_scales_ptr: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    slots_ptr: tl.tensor, blocks_ptr: tl.tensor, block_count_ptr: tl.tensor, topk_weights_ptr: tl.tensor,
    TOP_K: tl.constexpr, COLUMNS: tl.constexpr, FUSED_SUM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, REPEAT: tl.constexpr, HEIGHTS: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    TILES_PER_BLOCK: tl.constexpr = (BLOCK_ROWS + C.BLOCK_M - 1) // C.BLOCK_M
    COPIES: tl.constexpr = 4 if C.BLOCK_N >= 256 and not C.AMD else 2
    # Blocks vary fastest, so the columns being summed stay in cache until every expert has added to them.
    block, split = tl.program_id(0) // TILES_PER_BLOCK, tl.program_id(2)
    if prefetches(C.PDL, C.BLOCK_M) and block < tl.load(block_count_ptr):
        first_row = tl.load(blocks_ptr + 4 * block) * C.N + tl.program_id(1) * REPEAT * C.BLOCK_N
        prefetch_weights(words_ptr, scales_ptr, first_row, split, C.BLOCK_N, C)
    wait_for_previous(C.PDL)
    if block >= tl.load(block_count_ptr):
        return
    expert, first, end = load_block(blocks_ptr, block)
    if C.BLOCK_M > BLOCK_ROWS:
        # `end` is the expert's. The rows between belong to its next blocks.
        end = tl.minimum(end, first + BLOCK_ROWS)
    first += tl.program_id(0) % TILES_PER_BLOCK * C.BLOCK_M
    if first >= end:
        return
    height = halvings(end - first, C.BLOCK_M, HEIGHTS)
    for i in tl.static_range(HEIGHTS):
        if height == i:
            rows, live = tile_rows(first, end, C.BLOCK_M >> i)
            for j in range(REPEAT):
                first_column = (tl.program_id(1) * REPEAT + j) * C.BLOCK_N
                total = multiply_tile(
                    input_pointers(inputs_ptr, rows, split, C.K, C.SPLIT_K),
                    words_ptr, scales_ptr, row_scales_ptr, expert * C.N + first_column, split, C,
                )  # fmt: skip
                slots, factors = _load_slots(slots_ptr, topk_weights_ptr, input_scales_ptr, rows, COPIES)
                scatter(
                    out_ptr, total * factors[:, None], slots, live, first_column, tl.arange(0, C.BLOCK_N)[None, :],
                    split, TOP_K, COLUMNS, FUSED_SUM, C.N, C.SPLIT_K, inputs_ptr.dtype.element_ty,
                )  # fmt: skip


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
        target = out
        zero(out)
    else:
        dtype = torch.float32 if tile.split_k > 1 else out.dtype
        target = per_token(out.new_empty(tokens, top_k, tile.split_k, columns, dtype=dtype))
    down_products(target, hidden, weight, routing, topk_weights.contiguous(), top_k, layout, config)
    if not fused_sum:
        sum_parts(out, target, routing.ranks, layout.overlaps_launches)


def down_products(
    target: Tensor, hidden: Operand, weight: PackedWeight, routing: Routing, topk_weights: Tensor, top_k: int,
    layout: Layout, config: MoEConfig,
) -> None:  # fmt: skip
    """Store each row's weighted result at its slot's place in `target`, or with the fused sum add it to its token's."""
    tile, sums = config.down, {"TOP_K": top_k, "COLUMNS": target.shape[-1], "FUSED_SUM": config.fused_sum}
    if tile.holds(weight.size[1]):
        short_down(target, hidden, weight, routing, topk_weights, layout, config, sums)
    elif tile.passes_weights(weight.size[1], config.gate_up.block_m):
        wide_down(target, hidden, weight, routing, topk_weights, layout, config, sums)
    else:
        tiles_per_block = triton.cdiv(config.gate_up.block_m, tile.block_m)
        tiles = routing.most_blocks(len(weight.words), config.gate_up.block_m).then(lambda most: most * tiles_per_block)
        grid = (tiles, weight.size[0] // (tile.block_n * tile.repeat), tile.split_k)
        launch(
            _down_kernel, grid, out_ptr=target, topk_weights_ptr=topk_weights, **routing.block_pointers(),
            BLOCK_ROWS=config.gate_up.block_m, REPEAT=tile.repeat, HEIGHTS=tile.heights,
            **sums, **gemm_arguments(hidden, weight, layout, tile),
        )  # fmt: skip
