"""Experts whose tokens arrive sorted, as from DeepEP's low-latency dispatch: [experts, capacity, width].

Only the first `counts[expert]` places of each expert hold tokens, and only the device knows the counts. One kernel
packs those tokens into consecutive rows and cuts the rows into blocks. The GEMMs are the usual ones, and the second
stores each row's result at its token's place. The router's weights and the sum are left to whoever dispatched.

    places   a a a . . . | . . . . . . | c c . . . .
    rows     a a a c c
"""

from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig
from vllm_kimi_plugin.kernels.gemm.operand import Operand, in_lane_order, row_arguments, store_operand
from vllm_kimi_plugin.kernels.gemm.overlap import wait_for_previous
from vllm_kimi_plugin.kernels.launch.steps import launch
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.down import down_products
from vllm_kimi_plugin.kernels.moe.gate_up import gate_up_of
from vllm_kimi_plugin.kernels.moe.hidden import offer_hidden, read_operand
from vllm_kimi_plugin.kernels.moe.routing import Routing
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.shapes import Activation, padded

_PROGRAMS_PER_EXPERT = 128
"""One popular expert still fills the GPU."""


@triton.jit(do_not_specialize=["experts", "capacity", "most_rows", "block_m", "top_k"])
def _compact_kernel(
    out_ptr: tl.tensor, x_ptr: tl.tensor, counts_ptr: tl.tensor, values_ptr: tl.tensor, scales_ptr: tl.tensor,
    slots_ptr: tl.tensor, blocks_ptr: tl.tensor, block_count_ptr: tl.tensor, row_count_ptr: tl.tensor,
    places_ptr: tl.tensor, weights_ptr: tl.tensor,
    experts: tl.tensor, capacity: tl.tensor, most_rows: tl.tensor, block_m: tl.tensor, top_k: tl.tensor,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
    K: tl.constexpr, BLOCK_K: tl.constexpr, LANE_RUN: tl.constexpr, SWAP_RUN: tl.constexpr, FP8_MAX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(PDL)
    rank, expert = tl.program_id(0), tl.program_id(1)
    count = tl.minimum(tl.maximum(tl.load(counts_ptr + expert), 0), capacity)
    writes_totals = (rank == 0) & (expert == experts - 1)
    if (rank >= count) & (writes_totals == 0):
        return
    others = tl.arange(0, EXPERTS)
    counts = tl.minimum(tl.maximum(tl.load(counts_ptr + others, mask=others < experts, other=0), 0), capacity)
    first = tl.sum(tl.where(others < expert, counts, 0), 0)
    first_block = tl.sum(tl.where(others < expert, tl.cdiv(counts, block_m), 0), 0)
    overflows = tl.sum(counts, 0) > most_rows
    if writes_totals:
        tl.store(row_count_ptr, tl.where(overflows, 0, first + count))
        tl.store(block_count_ptr, tl.where(overflows, 0, first_block + tl.cdiv(count, block_m)))

    columns = tl.arange(0, BLOCK_K)
    while rank < count:
        row, place = first + rank, expert * capacity + rank
        if overflows:
            for start in tl.static_range(0, WIDTH, BLOCK_K):
                tl.store(out_ptr + place * WIDTH + start + columns, float("nan"), mask=start + columns < WIDTH)
        else:
            x = tl.load(x_ptr + place * WIDTH + columns, mask=(columns < K) & (columns < WIDTH), other=0.0)
            x = in_lane_order(x[None, :], LANE_RUN, SWAP_RUN)
            rows = row + tl.arange(0, 1)
            store_operand(x, rows, rows >= 0, values_ptr, scales_ptr, K, FP8_MAX, False)
            # The first GEMM divides by top_k, as it does in the standard format.
            tl.store(slots_ptr + row, row * top_k)
            tl.store(places_ptr + row, place)
            tl.store(weights_ptr + place, 1.0)
            if rank % block_m == 0:
                block_ptr = blocks_ptr + 4 * (first_block + rank // block_m)
                tl.store(block_ptr, expert)
                tl.store(block_ptr + 1, row)
                tl.store(block_ptr + 2, first + count)
            for start in tl.static_range(K, WIDTH, BLOCK_K):
                tl.store(out_ptr + place * WIDTH + start + columns, 0.0, mask=start + columns < WIDTH)
        rank += tl.num_programs(0)


def batched_config(schedule: Sequence[MoEConfig], tokens: int) -> MoEConfig:
    """That of the standard format for as many tokens, without the kinds of sum that have nothing to add here."""
    bucket = (min(tokens, TOKEN_BUCKETS[-1]) - 1).bit_length()
    config = next((one for one in schedule[bucket:] if not one.unsorted), schedule[-1])
    return MoEConfig(config.gate_up, config.down._replace(split_k=1))


def expert_chunks(x: Tensor, w2: PackedWeight) -> list[slice]:
    """Groups of experts whose buffers 32-bit offsets can address."""
    experts, capacity, width = x.shape
    size = (2**31 - 1) // max(1, capacity * x.element_size() * max(width, *w2.size))
    if not size:
        raise ValueError(f"room for {capacity} tokens takes 2 GiB for each expert; lower --max-num-batched-tokens")
    return [slice(start, start + size) for start in range(0, experts if capacity else 0, size)]


def batched_moe(
    out: Tensor,
    x: Tensor,
    w13: PackedWeight,
    w2: PackedWeight,
    counts: Tensor,
    tokens: int,
    top_k: int,
    activation: Activation,
    layout: Layout,
    config: MoEConfig,
) -> None:
    """Write each token's result to its place in `out`, and leave the other places as they are.

    Scratch and grids are sized for `tokens * top_k` rows. If the counts add up to more, every result is NaN.
    Dispatch may have padded the width. Results are zero there.
    """
    (experts, capacity, width), hidden_size = x.shape, w13.size[1]
    if w13.size[0] != 2 * w2.size[1] or w2.size[0] != hidden_size or hidden_size > padded(width):
        raise ValueError(f"packed experts of {w13.size} and {w2.size} do not take {width} columns")
    if out.shape != x.shape or out.dtype != x.dtype or not (out.is_contiguous() and x.is_contiguous()):
        raise ValueError("the input and the output must be contiguous, with one shape and dtype")
    if counts.shape != (experts,) or len(w13.words) != experts:
        raise ValueError(f"tokens for {experts} experts came with {len(counts)} counts and {len(w13.words)} weights")
    if config.fused_sum or config.unsorted or config.down.split_k > 1:
        raise ValueError(f"the batched format has no sum, and cannot take {config}")

    rows, block_m = min(tokens * top_k, experts * capacity), config.gate_up.block_m
    integers = partial(x.new_empty, dtype=torch.int32)
    slots, places, blocks = integers(rows), integers(rows), integers(min(rows, experts + rows // block_m), 4)
    # No slot is left out, and that is all that ranks are read for.
    routing = Routing(slots, blocks, block_count=integers(1), row_count=integers(1), ranks=slots)
    operand, weights = Operand.empty(x, rows, hidden_size, layout), x.new_empty(experts * capacity, dtype=torch.float32)
    launch(
        _compact_kernel, (min(tokens, capacity, _PROGRAMS_PER_EXPERT), experts),
        out_ptr=out, x_ptr=x, counts_ptr=counts, values_ptr=operand.values, scales_ptr=operand.scales,
        **routing.block_pointers(), row_count_ptr=routing.row_count, places_ptr=places, weights_ptr=weights,
        experts=experts, capacity=capacity, most_rows=rows, block_m=block_m, top_k=top_k,
        EXPERTS=triton.next_power_of_2(max(experts, 64)), WIDTH=width, **row_arguments(hidden_size, layout),
    )  # fmt: skip
    hidden = gate_up_of(operand, x, top_k, w13, routing, activation, layout, config.gate_up)
    down_products(out, hidden, w2, routing._replace(slots=places), weights, top_k, layout, config)
    offer_hidden(routing.row_count, partial(read_operand, hidden, None, layout))
