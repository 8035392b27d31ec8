"""On Hopper, a kernel starts while the one before it still runs. CUDA calls that programmatic dependent launch (PDL).

Every program of every kernel calls `wait_for_previous` before it writes anything, and before it reads anything that
its result depends on. Until then it may only ask for its weights to be brought into the L2 cache. Without a launch that
overlaps, the wait does nothing.
"""

import triton
import triton.language as tl

from vllm_kimi_plugin.kernels.gemm.step import fragment_starts, weight_pointers

_PREFETCHED_STEPS = tl.constexpr(4)
"""With five programs of 128 weight rows on each multiprocessor, they take half of an H100's L2 cache."""
_TALLEST_PREFETCHING = tl.constexpr(32)
"""Taller tiles belong to batches whose GEMMs run far longer than a launch takes."""


@triton.jit
def wait_for_previous(PDL: tl.constexpr) -> None:
    """Wait until the kernel before has ended, and then let the next one start.

    In this order, a kernel that starts knows that all but the one before it have ended.
    """
    if PDL:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, $1;",
            "=r,r", [tl.program_id(0)], tl.uint32, False, 1,
        )  # fmt: skip


@triton.constexpr_function
def prefetches(pdl: bool, block_m: int) -> bool:
    return pdl and block_m <= _TALLEST_PREFETCHING.value


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    addresses = pointers.to(tl.int64, bitcast=True)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.uint32, False, 1)


@triton.jit
def prefetch_weights(
    words_ptr: tl.tensor, scales_ptr: tl.tensor, first_row: tl.tensor, split: tl.tensor, ROWS: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    """Ask for the first steps of a tile's weights. A step of 16 rows has 256 words, and a cache line holds 32."""
    STEPS: tl.constexpr = C.K // 128 // C.SPLIT_K
    words, scales = weight_pointers(words_ptr, scales_ptr, first_row, split * STEPS, C)
    lines = tl.minimum(tl.arange(0, 8 * _PREFETCHED_STEPS), 8 * STEPS - 1)[None, :]
    steps = tl.minimum(tl.arange(0, _PREFETCHED_STEPS), STEPS - 1)[None, :]
    _prefetch(words + (fragment_starts(words, ROWS, 2 * C.K) + lines * 32))
    _prefetch(scales + (fragment_starts(scales, ROWS, C.K // 2 // C.SCALE_LANES) + steps * (64 // C.SCALE_LANES)))
