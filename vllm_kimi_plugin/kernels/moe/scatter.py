"""The end of a down GEMM: each row's result, times its router weight, goes to its slot or its token."""

import triton
import triton.language as tl


@triton.jit
def _narrow(x: tl.tensor, DTYPE: tl.constexpr, OPERAND_DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE and tl.float8e4b8 == OPERAND_DTYPE:
        # gfx942 rounds to bfloat16 in software. Adding half of the last place and cutting takes two
        # instructions, not five. An integer sum would take one, but carries some NaNs over into zero.
        sign_and_exponent = (x.to(tl.uint32, bitcast=True) & 0xFF800000).to(tl.float32, bitcast=True)
        rounded = tl.fma(sign_and_exponent, 2.0**-8, x)
        return (rounded.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def scatter(
    out_ptr: tl.tensor, result: tl.tensor, slots: tl.tensor, live: tl.tensor, first_column: tl.tensor,
    columns: tl.tensor, split: tl.tensor, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, FUSED_SUM: tl.constexpr,
    N: tl.constexpr, SPLIT_K: tl.constexpr, OPERAND_DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    """`columns` has two dimensions, and counts from `first_column`."""
    result = _narrow(result, out_ptr.dtype.element_ty, OPERAND_DTYPE)
    out_rows = slots // TOP_K if FUSED_SUM else slots * SPLIT_K + split
    out_ptrs = out_ptr + (out_rows[:, None] * COLUMNS + columns)
    mask = live[:, None]
    if COLUMNS != N:
        mask &= first_column + columns < COLUMNS
    if FUSED_SUM:
        tl.atomic_add(out_ptrs + first_column, result, mask=mask, sem="relaxed")
    else:
        tl.store(out_ptrs + first_column, result, mask=mask)
