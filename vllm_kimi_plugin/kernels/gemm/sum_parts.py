"""Add up a token's experts and K splits, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.config import overlap_arguments
from vllm_kimi_plugin.kernels.gemm.overlap import wait_for_previous
from vllm_kimi_plugin.kernels.launch.per_batch import PerBatch
from vllm_kimi_plugin.kernels.launch.steps import launch

_BLOCK = 512


@triton.jit
def _sum_parts_kernel(
    out_ptr: tl.tensor, parts_ptr: tl.tensor, ranks_ptr: tl.tensor,
    TOP_K: tl.constexpr, SPLIT_K: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(PDL)
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        written = columns < COLUMNS
        if ranks_ptr is not None:
            written &= tl.load(ranks_ptr + slot) >= 0
        for split in tl.static_range(SPLIT_K):
            part = tl.load(parts_ptr + (slot * SPLIT_K + split) * COLUMNS + columns, mask=written, other=0.0)
            total += part.to(tl.float32)
    tl.store(out_ptr + token * COLUMNS + columns, total.to(out_ptr.dtype.element_ty), mask=columns < COLUMNS)


def sum_parts(out: Tensor, parts: Tensor, ranks: Tensor | None, pdl: bool = False) -> None:
    """Sum `parts`, [tokens, top_k, splits, columns], into `out`. Slots of negative rank are skipped."""
    tokens, top_k, splits, columns = parts.shape
    grid = (PerBatch(tokens), triton.cdiv(columns, _BLOCK))
    launch(
        _sum_parts_kernel, grid, out_ptr=out, parts_ptr=parts, ranks_ptr=ranks,
        TOP_K=top_k, SPLIT_K=splits, COLUMNS=columns, BLOCK=_BLOCK, num_warps=2, **overlap_arguments(pdl),
    )  # fmt: skip
