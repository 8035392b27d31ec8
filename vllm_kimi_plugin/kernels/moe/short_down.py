"""The down GEMM for a short K, which leaves nothing to pipeline along K.

A program unpacks its weights once and keeps them in registers, while its expert's rows pass by a few at a time.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.config import XCDS, MoEConfig
from vllm_kimi_plugin.kernels.gemm.arguments import gemm_arguments
from vllm_kimi_plugin.kernels.gemm.fence import fence
from vllm_kimi_plugin.kernels.gemm.mainloop import load_short_rows
from vllm_kimi_plugin.kernels.gemm.operand import Operand
from vllm_kimi_plugin.kernels.gemm.overlap import wait_for_previous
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
from vllm_kimi_plugin.kernels.moe.lane_rows import load_lane_rows, matrix_rows, run_positions, to_runs
from vllm_kimi_plugin.kernels.moe.routing import SPAN_ROWS, Routing, load_block
from vllm_kimi_plugin.kernels.moe.scatter import scatter
from vllm_kimi_plugin.kernels.pack import PackedWeight


@triton.jit(do_not_specialize=["topk_weights_ptr", "span_rows"])
def _short_down_kernel(
    out_ptr: tl.tensor, inputs_ptr: tl.tensor, input_scales_ptr: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    slots_ptr: tl.tensor, spans_ptr: tl.tensor, span_count_ptr: tl.tensor, topk_weights_ptr: tl.tensor,
    span_rows: tl.tensor, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, FUSED_SUM: tl.constexpr, WARPS: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    span, first_column = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.program_id(1) * C.BLOCK_N
    wait_for_previous(C.PDL)
    if span >= tl.load(span_count_ptr):
        return
    expert, first, end = load_block(spans_ptr, span)
    end = tl.minimum(end, first + span_rows)
    DTYPE: tl.constexpr = inputs_ptr.dtype.element_ty
    weight_ptrs = weight_pointers(words_ptr, scales_ptr, expert * C.N + first_column, 0, C)
    weights = ()
    for step in tl.static_range(C.UNROLL):
        if C.AMD:
            packed = load_weights(weight_ptrs, step, C)
        else:
            packed = load_lane_rows(weight_ptrs, step, C.BLOCK_N, C.K, WARPS, C.SCALE_LANES)
        weights += (unpack(packed, DTYPE, C),)  # type: ignore[assignment]
    if C.AMD:
        places, offsets, columns = tl.arange(0, C.BLOCK_N), tl.arange(0, C.BLOCK_M), tl.arange(0, C.BLOCK_N)[None, :]
    else:
        places = matrix_rows(C.BLOCK_N, WARPS)
        offsets, columns = run_positions(C.BLOCK_M, C.BLOCK_N, WARPS)
    row_scales = row_factors(tl.load(row_scales_ptr + expert * C.N + first_column + places), DTYPE, C)

    # Loaded a tile ahead, since the router's weights cannot be asked for until they are here.
    slots = tl.load(slots_ptr + tl.minimum(first + offsets, end - 1))
    if C.RING:
        next_inputs = load_short_rows(inputs_ptr, first, end, C.K, C.BLOCK_M)
    for start in range(first, end, C.BLOCK_M):
        inputs = next_inputs if C.RING else load_short_rows(inputs_ptr, start, end, C.K, C.BLOCK_M)
        factors = tl.load(topk_weights_ptr + slots).to(tl.float32)
        if input_scales_ptr is not None:
            factors *= tl.load(input_scales_ptr + tl.minimum(start + offsets, end - 1))
        next_slots = tl.load(slots_ptr + tl.minimum(start + C.BLOCK_M + offsets, end - 1))
        if C.RING:
            next_inputs = load_short_rows(inputs_ptr, start + C.BLOCK_M, end, C.K, C.BLOCK_M)
            fence(C.AMD, C.PORTABLE)
        total = empty_total(C.BLOCK_M, C.BLOCK_N, C.AMD)
        for step in tl.static_range(C.UNROLL):
            total = add_product(total, inputs[step], weights[step], C)
        if C.RING:
            fence(C.AMD, C.PORTABLE)
        result = total * row_scales[None, :] if C.AMD else to_runs(total * row_scales[:, None], WARPS)
        scatter(
            out_ptr, result * factors[:, None], slots, start + offsets < end, first_column, columns, 0,
            TOP_K, COLUMNS, FUSED_SUM, C.N, 1, DTYPE,
        )  # fmt: skip
        slots = next_slots


def short_down(
    target: Tensor, hidden: Operand, weight: PackedWeight, routing: Routing, topk_weights: Tensor, layout: Layout,
    config: MoEConfig, sums: dict[str, Any],
) -> None:  # fmt: skip
    """Launch the down GEMM that keeps its weights in registers."""
    if routing.spans is None or routing.span_count is None:
        spans, count, rows = routing.blocks, routing.block_count, config.gate_up.block_m
    else:
        spans, count, rows = routing.spans, routing.span_count, SPAN_ROWS.value
    # A width of XCDS puts all tiles of a span on one die, which then fetches its rows once. Otherwise spans vary
    # fastest, so that the columns being summed stay in cache until every expert has added to them.
    tile, most = config.down, routing.most_blocks(len(weight.words), rows)
    width, depth = (XCDS, most.in_pieces_of(XCDS)) if layout.arch.is_amd and routing.spans is not None else (most, 1)
    launch(
        _short_down_kernel, (width, weight.size[0] // tile.block_n, depth),
        out_ptr=target, slots_ptr=routing.slots, spans_ptr=spans, span_count_ptr=count, topk_weights_ptr=topk_weights,
        span_rows=rows, WARPS=min(tile.num_warps, tile.block_n // 16), **sums,
        **gemm_arguments(hidden, weight, layout, tile),
    )  # fmt: skip
