"""The loop over K that the GEMM kernels share."""

import triton
import triton.language as tl

from vllm_kimi_plugin.kernels.gemm.fence import fence
from vllm_kimi_plugin.kernels.gemm.operand import source_columns
from vllm_kimi_plugin.kernels.gemm.step import (
    add_product,
    empty_total,
    load_weights,
    row_factors,
    unpack,
    weight_pointers,
)


@triton.jit
def tile_rows(first: tl.tensor, end: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's input rows, and which of them to store. The last one repeats, so no load needs a mask."""
    rows = first + tl.arange(0, BLOCK_M)
    return tl.minimum(rows, end - 1), rows < end


@triton.jit
def halvings(rows: tl.tensor, BLOCK_M: tl.constexpr, HEIGHTS: tl.constexpr) -> tl.tensor:
    """Return how often BLOCK_M can be halved and still cover the rows. That is less than HEIGHTS."""
    count = 0
    for i in tl.static_range(1, HEIGHTS):
        count += rows <= BLOCK_M >> i
    return count


@triton.jit
def input_pointers(
    inputs_ptr: tl.tensor, rows: tl.tensor, split: tl.tensor, K: tl.constexpr, SPLIT_K: tl.constexpr,
    GATHER_RUN: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    """Point at the first step of a split. With GATHER_RUN, the loads put the checkpoint's columns in lane order."""
    if GATHER_RUN is None:
        columns = tl.arange(0, 128)[None, :]
    else:
        columns = tl.max_contiguous(
            tl.multiple_of(source_columns(128, GATHER_RUN, 1), [1, GATHER_RUN]), [1, GATHER_RUN]
        )
    return inputs_ptr + split * (K // SPLIT_K) + (rows[:, None] * K + columns)


@triton.jit
def load_short_rows(
    inputs_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, K: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """Load all of a short K for one tile of inputs, step by step."""
    rows, _ = tile_rows(first, end, BLOCK_M)
    steps = ()
    for step in tl.static_range(K // 128):
        steps += (tl.load(input_pointers(inputs_ptr, rows, 0, K, 1) + step * 128),)  # type: ignore[assignment]
    return steps


@triton.jit
def _load_step(input_ptrs: tl.tensor, weight_ptrs: tl.tuple, step: tl.tensor, C: tl.constexpr) -> tl.tuple:
    return tl.load(input_ptrs + step * 128), load_weights(weight_ptrs, step, C)


@triton.jit
def _fill_ring(input_ptrs: tl.tensor, weight_ptrs: tl.tuple, C: tl.constexpr) -> tl.tuple:
    # Triton compiles neither generators nor annotated variables.
    ring = ()
    for step in tl.static_range(C.RING):
        fence(C.AMD, C.PORTABLE)
        ring += (_load_step(input_ptrs, weight_ptrs, step, C),)  # type: ignore[assignment]
    # Without a loop after it, LLVM would sink the last loads behind the unpacking of the first.
    fence(C.AMD, C.PORTABLE)
    return ring


@triton.jit
def _add_step(total: tl.tensor, loaded: tl.tuple, C: tl.constexpr) -> tl.tensor:
    unpacked = unpack(loaded[1], loaded[0].dtype, C)
    return add_product(total, loaded[0], unpacked, C)


@triton.jit
def _row_scale_pointers(row_scales_ptr: tl.tensor, first_row: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    if len(first_row.shape) == 0:
        return row_scales_ptr + first_row + tl.arange(0, BLOCK_N)
    else:
        return row_scales_ptr + (first_row + tl.arange(0, 16)[None, :]).reshape(BLOCK_N)


@triton.jit
def multiply_tile(
    input_ptrs: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor, row_scales_ptr: tl.tensor,
    first_row: tl.tensor, split: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply the inputs by the weight rows from `first_row`, over one split of K, into float32 [rows, BLOCK_N]."""
    STEPS: tl.constexpr = C.K // 128 // C.SPLIT_K
    BLOCK_M: tl.constexpr = input_ptrs.shape[0]
    weight_ptrs = weight_pointers(words_ptr, scales_ptr, first_row, split * STEPS, C)
    # Loaded early, they cost no wait. The tallest tiles have no registers to hold them.
    EARLY_SCALES: tl.constexpr = BLOCK_M * C.BLOCK_N < 128 * 128
    if EARLY_SCALES:
        row_scales = tl.load(_row_scale_pointers(row_scales_ptr, first_row, C.BLOCK_N))

    total = empty_total(BLOCK_M, C.BLOCK_N, C.AMD)
    if C.RING == 0:
        for turn in range(STEPS // C.UNROLL):
            for i in tl.static_range(C.UNROLL):
                loaded = _load_step(input_ptrs, weight_ptrs, turn * C.UNROLL + i, C)
                total = _add_step(total, loaded, C)
    else:
        ring = _fill_ring(input_ptrs, weight_ptrs, C)
        # A turn uses and refills each place once, so no register is copied, and no copy waits for its load.
        for turn in tl.range(1, STEPS // C.RING, num_stages=1):
            for i in tl.static_range(C.RING):
                fence(C.AMD, C.PORTABLE)
                total = _add_step(total, ring[0], C)
                ring = ring[1:]
                ring += (_load_step(input_ptrs, weight_ptrs, turn * C.RING + i, C),)
        for step in tl.static_range(STEPS // C.RING * C.RING, STEPS + C.RING):
            total = _add_step(total, ring[0], C)
            ring = ring[1:]
            if step < STEPS:
                ring += (_load_step(input_ptrs, weight_ptrs, step, C),)

    if not EARLY_SCALES:
        row_scales = tl.load(_row_scale_pointers(row_scales_ptr, first_row, C.BLOCK_N))
    if not C.AMD:
        total = total.T
    return total * row_factors(row_scales, input_ptrs.dtype.element_ty, C)[None, :]
