"""A point that LLVM's scheduler moves no AMD instruction across. It emits none of its own."""

import triton
import triton.language as tl

from vllm_kimi_plugin.kernels.gemm.intrinsics import call_amd


@triton.jit
def fence(AMD: tl.constexpr, PORTABLE: tl.constexpr) -> None:
    """Left alone, LLVM starts on loaded values as early as it can, and so waits for loads that were just issued."""
    if AMD and not PORTABLE:
        call_amd("vllm_kimi_fence", tl.program_id(0), is_pure=False)
