"""A point that LLVM's scheduler moves no AMD instruction across. It emits none of its own.

`Tile.arguments` links fence.ll, which defines it.
"""

import triton
import triton.language as tl
from triton.language import core


def _sched_barrier(unused: tl.tensor, _semantic: object = None) -> tl.tensor:
    signature = {(tl.int32,): ("vllm_kimi_fence", tl.int32)}
    return core.extern_elementwise("", "", [unused], signature, is_pure=False, _semantic=_semantic)


# See `permute._v_perm_b32`.
setattr(_sched_barrier, core.TRITON_BUILTIN, True)


@triton.jit
def fence(AMD: tl.constexpr, PORTABLE: tl.constexpr) -> None:
    """Left alone, LLVM starts on loaded values as early as it can, and so waits for loads that were just issued."""
    if AMD and not PORTABLE:
        _sched_barrier(tl.program_id(0))
