"""The experts' first GEMM, with the activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.config import XCDS, Tile
from vllm_kimi_plugin.kernels.gemm.arguments import gemm_arguments
from vllm_kimi_plugin.kernels.gemm.mainloop import halvings, input_pointers, multiply_tile, tile_rows
from vllm_kimi_plugin.kernels.gemm.operand import (
    Operand,
    first_operand,
    make_operand,
    operand_columns,
    row_arguments,
    source_columns,
    store_operand,
)
from vllm_kimi_plugin.kernels.gemm.overlap import wait_for_previous
from vllm_kimi_plugin.kernels.launch.per_batch import PerBatch, per_token
from vllm_kimi_plugin.kernels.launch.steps import launch
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.activation import activate, activation_constants
from vllm_kimi_plugin.kernels.moe.choices import CHOICE_ARGUMENTS, Choices, chosen_expert
from vllm_kimi_plugin.kernels.moe.routing import Routing, load_block
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.shapes import Activation


@triton.jit
def _store_hidden(
    out_ptr: tl.tensor, total: tl.tensor, rows: tl.tensor, live: tl.tensor, first_column: tl.tensor, split: tl.tensor,
    N: tl.constexpr, SPLIT_K: tl.constexpr, HIDDEN_RUN: tl.constexpr,
    GATE_RUN: tl.constexpr, LIMIT: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr,
) -> None:  # fmt: skip
    """Activated, unless the splits of K have yet to be added. With HIDDEN_RUN, in the down GEMM's lane order."""
    BLOCK_M: tl.constexpr = total.shape[0]
    BLOCK_N: tl.constexpr = total.shape[1]
    if SPLIT_K > 1:
        offsets = (rows * SPLIT_K + split)[:, None] * N + first_column + tl.arange(0, BLOCK_N)[None, :]
        tl.store(out_ptr + offsets, total, mask=live[:, None])
    else:
        gate, up = total.reshape(BLOCK_M, BLOCK_N // (2 * GATE_RUN), 2, GATE_RUN).permute(0, 1, 3, 2).split()
        hidden = activate(gate, up, LIMIT, BETA, LINEAR_BETA).reshape(BLOCK_M, BLOCK_N // 2)
        columns = first_column // 2 + tl.arange(0, BLOCK_N // 2)
        if HIDDEN_RUN is not None:
            columns = operand_columns(columns, HIDDEN_RUN)
        offsets = rows[:, None] * (N // 2) + columns[None, :]
        tl.store(out_ptr + offsets, hidden.to(out_ptr.dtype.element_ty), mask=live[:, None])


@triton.jit
def tile_by_die(block_count: tl.tensor, DIES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's tile along N and its block, which is `block_count` or more if there is none for it.

    Each die takes a run of blocks with all their tiles. So one L2 cache serves the blocks that read the same weights,
    and the tiles that read the same rows. The grid's blocks must be a multiple of DIES.
    """
    tiles, share = tl.num_programs(0), tl.cdiv(block_count, DIES)
    program = tl.program_id(1) * tiles + tl.program_id(0)
    die, turn = program % DIES, program // DIES // tiles
    return program // DIES % tiles, tl.where(turn < share, die * share + turn, block_count)


@triton.jit
def _gate_up_kernel(
    out_ptr: tl.tensor, inputs_ptr: tl.tensor, input_scales_ptr: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    slots_ptr: tl.tensor, blocks_ptr: tl.tensor, block_count_ptr: tl.tensor, HEIGHTS: tl.constexpr, DIES: tl.constexpr,
    GATHER_RUN: tl.constexpr, HIDDEN_RUN: tl.constexpr,
    TOP_K: tl.constexpr, GATE_RUN: tl.constexpr, LIMIT: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(C.PDL)
    block_count = tl.load(block_count_ptr)
    tile, block = tile_by_die(block_count, DIES) if DIES > 1 else (tl.program_id(0), tl.program_id(1))
    if block >= block_count:
        return
    first_column, split = tile * C.BLOCK_N, tl.program_id(2)
    expert, first, end = load_block(blocks_ptr, block)
    height = halvings(end - first, C.BLOCK_M, HEIGHTS)
    for i in tl.static_range(HEIGHTS):
        if height == i:
            rows, live = tile_rows(first, end, C.BLOCK_M >> i)
            total = multiply_tile(
                input_pointers(inputs_ptr, tl.load(slots_ptr + rows) // TOP_K, split, C.K, C.SPLIT_K, GATHER_RUN),
                words_ptr, scales_ptr, row_scales_ptr, expert * C.N + first_column, split, C,
            )  # fmt: skip
            if not C.AMD and C.BLOCK_M >> i >= 128:
                # Kept through the loop, they would spill. The barrier stops the compiler from keeping them.
                tl.debug_barrier()
                _, first_again, end_again = load_block(blocks_ptr, block)
                rows, live = tile_rows(first_again, end_again, C.BLOCK_M >> i)
            if input_scales_ptr is not None:
                # Loaded again, as a load that cannot be merged with the first: kept, they fill 32 registers.
                tokens = tl.load(slots_ptr + rows, eviction_policy="evict_last") // TOP_K
                total *= tl.load(input_scales_ptr + tokens)[:, None]
            _store_hidden(
                out_ptr, total, rows, live, first_column, split, C.N, C.SPLIT_K, HIDDEN_RUN,
                GATE_RUN, LIMIT, BETA, LINEAR_BETA,
            )  # fmt: skip


@triton.jit(do_not_specialize=CHOICE_ARGUMENTS)
def _unsorted_gate_up_kernel(
    out_ptr: tl.tensor, inputs_ptr: tl.tensor, input_scales_ptr: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    ids_ptr: tl.tensor, expert_map_ptr: tl.tensor, id_words: tl.tensor, global_experts: tl.tensor,
    local_experts: tl.tensor, GATHER_RUN: tl.constexpr, HIDDEN_RUN: tl.constexpr,
    TOP_K: tl.constexpr, GATE_RUN: tl.constexpr, LIMIT: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(C.PDL)
    first_column, slot, split = tl.program_id(0) * C.BLOCK_N, tl.program_id(1), tl.program_id(2)
    expert = chosen_expert(slot, ids_ptr, expert_map_ptr, id_words, global_experts, local_experts)
    if expert < 0:
        return
    # Every row of the tile is the slot's, so its token takes no vector arithmetic.
    zeros, live = tl.zeros((C.BLOCK_M,), tl.int32), tl.arange(0, C.BLOCK_M) == 0
    rows, tokens = zeros + slot, zeros + slot // TOP_K
    factor = 1.0 if input_scales_ptr is None else tl.load(input_scales_ptr + slot // TOP_K)
    total = multiply_tile(
        input_pointers(inputs_ptr, tokens, split, C.K, C.SPLIT_K, GATHER_RUN),
        words_ptr, scales_ptr, row_scales_ptr, expert * C.N + first_column, split, C,
    )  # fmt: skip
    _store_hidden(
        out_ptr, total * factor, rows, live, first_column, split, C.N, C.SPLIT_K, HIDDEN_RUN,
        GATE_RUN, LIMIT, BETA, LINEAR_BETA,
    )  # fmt: skip


@triton.jit
def _join_splits_kernel(
    parts_ptr: tl.tensor, values_ptr: tl.tensor, scales_ptr: tl.tensor, row_count_ptr: tl.tensor, like_ptr: tl.tensor,
    SPLIT_K: tl.constexpr, GATE_RUN: tl.constexpr, LIMIT: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr,
    WIDE_HALF: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, LANE_RUN: tl.constexpr, SWAP_RUN: tl.constexpr,
    FP8_MAX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add up one row's splits, activate, and make the operand of the down GEMM."""
    wait_for_previous(PDL)
    if row_count_ptr is not None and tl.program_id(0) >= tl.load(row_count_ptr):
        return
    columns = source_columns(BLOCK_K, LANE_RUN, SWAP_RUN)
    gate_ptrs = (
        parts_ptr + tl.program_id(0) * (SPLIT_K * 2 * K) + columns // GATE_RUN * (2 * GATE_RUN) + columns % GATE_RUN
    )
    gate = tl.zeros((1, BLOCK_K), tl.float32)
    up = tl.zeros((1, BLOCK_K), tl.float32)
    for split in tl.static_range(SPLIT_K):
        gate += tl.load(gate_ptrs + split * 2 * K, mask=columns < K, other=0.0)
        up += tl.load(gate_ptrs + split * 2 * K + GATE_RUN, mask=columns < K, other=0.0)
    # Rounded as it is without a split.
    hidden = activate(gate, up, LIMIT, BETA, LINEAR_BETA).to(like_ptr.dtype.element_ty)
    rows = tl.program_id(0) + tl.arange(0, 1)
    store_operand(hidden, rows, rows >= 0, values_ptr, scales_ptr, K, FP8_MAX, WIDE_HALF)


def gate_up(
    x: Tensor, weight: PackedWeight, routing: Routing | Choices, activation: Activation, layout: Layout, tile: Tile
) -> Operand:
    """activation(x @ gate.T, x @ up.T) for each routed row, as the down GEMM's operand.

    With `Choices`, a slot's row is the slot itself, and holds garbage if no expert here takes it.
    """
    rows = routing.slot_count if isinstance(routing, Choices) else len(routing.slots)
    operand, gather_run = first_operand(x, layout, tile)
    return gate_up_of(operand, x, rows // len(x), weight, routing, activation, layout, tile, gather_run)


def gate_up_of(
    operand: Operand, x: Tensor, top_k: int, weight: PackedWeight, routing: Routing | Choices, activation: Activation,
    layout: Layout, tile: Tile, gather_run: int | None = None,
) -> Operand:  # fmt: skip
    """Do what `gate_up` does, from the `operand` that was made of `x`. A slot's input is its row `slot // top_k`."""
    outputs = weight.size[0]
    if isinstance(routing, Choices):
        kernel, rows, row_count = _unsorted_gate_up_kernel, routing.slot_count, None
        blocks, placing = PerBatch(rows), routing._asdict()
    else:
        kernel, rows, row_count = _gate_up_kernel, len(routing.slots), routing.row_count
        # Weights that are streamed are read once, and pass the caches.
        dies = XCDS if layout.arch.is_amd and not tile.stream else 1
        blocks = routing.most_blocks(len(weight.words), tile.block_m).then(lambda most: -(-most // dies) * dies)
        placing = {**routing.block_pointers(), "HEIGHTS": tile.heights, "DIES": dies}
    gating = {"GATE_RUN": layout.gate_run, **activation_constants(activation)}
    # gate * up can pass 65,504 where the layer's result is far below it.
    wide_half = x.dtype == torch.float16
    hidden_dtype = torch.float32 if wide_half else x.dtype
    # An operand that has no scales needs no row's peak, so the GEMM can store it.
    stores_operand = tile.split_k == 1 and layout.operand_dtype(x.dtype) == hidden_dtype
    if tile.split_k > 1:
        out = per_token(x.new_empty(rows, tile.split_k, outputs, dtype=torch.float32))
    else:
        out = per_token(x.new_empty(rows, outputs // 2, dtype=hidden_dtype))
    launch(
        kernel, (outputs // tile.block_n, blocks, tile.split_k), out_ptr=out,
        TOP_K=top_k, GATHER_RUN=gather_run, HIDDEN_RUN=layout.lane_run if stores_operand else None,
        **placing, **gating, **gemm_arguments(operand, weight, layout, tile),
    )  # fmt: skip
    if tile.split_k == 1:
        return Operand(out, None) if stores_operand else make_operand(out, layout, row_count, wide_half)

    hidden = Operand.empty(x, rows, outputs // 2, layout, wide_half)
    launch(
        _join_splits_kernel, (PerBatch(rows),), parts_ptr=out, values_ptr=hidden.values, scales_ptr=hidden.scales,
        row_count_ptr=row_count, like_ptr=x.new_empty(1, dtype=hidden_dtype),
        SPLIT_K=tile.split_k, WIDE_HALF=wide_half, **gating, **row_arguments(outputs // 2, layout),
    )  # fmt: skip
    return hidden
