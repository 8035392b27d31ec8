"""On Hopper, an order of weight rows that lets results be stored straight from registers.

wgmma leaves a lane the results of rows r and r + 8 of each fragment that its warp multiplies. Storing those well takes
a trip through shared memory, with two barriers for every 16 bytes a thread. But any weight row can be loaded into any
place. So a lane is given adjacent ones, RUN = BLOCK_N / (8 * WARPS) of them:

    place in the tile    [fragment][warp][r or r + 8][r]
    row of the matrix    [warp][r][fragment][r or r + 8]

Triton deals the rows of a load or store out to lanes first, then warps, then registers. The tensors here list theirs in
that order, so that it moves nothing. Another Triton may move them, which would cost only time.
"""

import triton
import triton.language as tl


@triton.jit
def matrix_rows(BLOCK_N: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """Return the matrix's row for each place in the tile."""
    place = tl.arange(0, BLOCK_N)
    return (place // 16 % WARPS * 8 + place % 8) * (BLOCK_N // (8 * WARPS)) + place // (16 * WARPS) * 2 + place // 8 % 2


@triton.jit
def load_lane_rows(
    pointers: tl.tuple, step: tl.tensor, BLOCK_N: tl.constexpr, K: tl.constexpr, WARPS: tl.constexpr,
    SCALE_LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Load as `step.load_weights` does, in the order of `matrix_rows`."""
    RUN: tl.constexpr = BLOCK_N // (8 * WARPS)
    i = tl.arange(0, 4 * BLOCK_N)
    rows = i // 4 % (8 * WARPS) * RUN + i // (32 * WARPS)
    lanes = tl.max_contiguous(rows // 16 * (K // 2) + rows % 16 * 4 + i % 4, 1)
    words = tl.load(pointers[0] + step * 256 + (lanes[:, None] * 4 + tl.arange(0, 4)[None, :]))
    scales = tl.load(pointers[1] + step * (64 // SCALE_LANES) + lanes // SCALE_LANES)
    if scales.dtype == tl.int16:
        scales = scales.to(tl.uint16, bitcast=True)
    words = words.to(tl.uint32, bitcast=True).reshape(RUN // 2, 2, WARPS, 128).permute(0, 2, 1, 3)
    scales = scales.reshape(RUN // 2, 2, WARPS, 32).permute(0, 2, 1, 3)
    return words.reshape(BLOCK_N, 4, 4), scales.reshape(BLOCK_N, 4)


@triton.jit
def to_runs(total: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """[places, tokens] to one row for each run of adjacent results."""
    RUN: tl.constexpr = total.shape[0] // (8 * WARPS)
    runs = total.reshape(RUN // 2, WARPS, 2, 8, total.shape[1] // 8, 4, 2).permute(4, 6, 1, 3, 5, 0, 2)
    return runs.reshape(total.numel // RUN, RUN)


@triton.jit
def run_positions(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WARPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the token of each run that `to_runs` makes, and the column of each result."""
    RUN: tl.constexpr = BLOCK_N // (8 * WARPS)
    run = tl.arange(0, BLOCK_M * 8 * WARPS)
    tokens = run // (64 * WARPS) * 8 + run % 4 * 2 + run // (32 * WARPS) % 2
    return tokens, (run // 4 % (8 * WARPS) * RUN)[:, None] + tl.arange(0, RUN)[None, :]
