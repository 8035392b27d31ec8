"""The group scales of a packed weight, which both readers take.

A fitted scale is the checkpoint's, times the power of two that brings its row into FP8's range (`fit_rows`). Storing
it takes the checkpoint's own bytes, and 12 bits more with a zero point:

    MXFP4   E8M0
    NVFP4   unsigned E5M3, the upper bits of a float16, of 2^7 times the scale. Two make an int16
    INT4    a float. A 16-bit one holds the scale times 2^10 (float16) or 2^119 (bfloat16), so that its product
            with the dtype's smallest number is the scale times INT4_UNIT
    INT4 with zero points
            an int32 of two float16: below, the scale times 2^10, never negative; above, minus the zero point
            times ZERO_STEP
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.formats import MXFP4, NVFP4
from vllm_kimi_plugin.formats.fp8 import fit_rows, fit_to_fp8, smallest_scale
from vllm_kimi_plugin.formats.weight import QuantizedWeight, decode_scales, scale_dtype
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.settings import Backend

INT4_UNIT = tl.constexpr(2.0**-14)
ZERO_STEP = tl.constexpr(2.0**-9)
"""A code read as a float16, times that dtype's largest power of two, is the code times this."""
ZERO_POINT_UNIT = tl.constexpr(2.0**10 * ZERO_STEP.value)
"""As INT4_UNIT, with zero points."""
HALF_FLOOR = tl.constexpr(127 - 20)
"""Read as float16, an MXFP4 scale is raised to this exponent, 26 below that of its row's largest."""
INT4_FACTORS = {torch.float16: 2.0**10, torch.bfloat16: 2.0**119, torch.float32: 1.0}
_FLOAT16_FACTOR, _BFLOAT16_FACTOR = (tl.constexpr(INT4_FACTORS[one]) for one in (torch.float16, torch.bfloat16))
_SMALLEST_E8M0 = 8
"""The exact reader subtracts 7."""
_DEAD_ROW = 2.0**-16
"""A row whose largest scale is this share of its matrix's largest, or less, adds nothing that 16 bits could show."""


def stored_dtype(layout: Layout, dtype: torch.dtype) -> torch.dtype:
    """`dtype` is that of the checkpoint's scales. AMD multiplies pairs in float16 only."""
    if not layout.format.is_integer:
        return torch.uint8 if layout.format == MXFP4 else torch.int16
    if layout.format.has_zero_points:
        return torch.int32
    dtype = scale_dtype(layout.format, dtype)
    return torch.float16 if layout.arch.is_amd and dtype == torch.bfloat16 else dtype


def fit_to_tables(weight: QuantizedWeight) -> QuantizedWeight:
    """Return the same matrix, with what the readers cannot take moved out of its group scales.

    A scale that is not finite spoils its row's result, so it goes to the row scale. A scale of zero goes to its codes,
    and so does the sign of an NVFP4 scale, or of one with a zero point.
    """
    scales = decode_scales(weight.scales)
    groups, stored = weight.codes.unflatten(-1, (-1, weight.format.group_size // 2)), weight.scales
    if weight.format == NVFP4:
        scale_bytes = stored.view(torch.uint8)
        groups, stored = groups ^ (scale_bytes >> 7)[..., None] * 0x88, (scale_bytes & 0x7F).view(stored.dtype)
    elif weight.zero_points is not None:
        # (code - zero) * -scale = ((15 - code) - (15 - zero)) * scale
        flips = (scales < 0).to(torch.uint8) * 15
        groups, stored = groups ^ flips[..., None] * 0x11, stored.abs()
        weight = replace(weight, zero_points=weight.zero_points ^ flips)
    codes = groups.where(((scales != 0) & scales.isfinite())[..., None], weight.zero_bytes()).flatten(-2)
    row_scales = weight.row_scales.where(scales.isfinite().all(-1), torch.nan)
    return replace(weight, codes=codes, scales=stored, row_scales=row_scales)


def fit_scales(weight: QuantizedWeight, layout: Layout) -> QuantizedWeight:
    """Return it with float32 fitted scales. w4a8 never reads exactly, so it rounds again the groups it would raise."""
    return (fit_to_fp8 if layout.backend == Backend.W4A8 else fit_rows)(fit_to_tables(weight))


def store_scales(
    scales: Tensor, layout: Layout, dtype: torch.dtype = torch.bfloat16, zero_points: Tensor | None = None
) -> Tensor:
    """Turn fitted scales into one stored element for each group, or for two of NVFP4's.

    `dtype` is that of the checkpoint's scales.
    """
    if zero_points is not None:
        halves = scales * INT4_FACTORS[torch.float16], (0 - zero_points.float()) * ZERO_STEP.value
        return torch.stack(halves, -1).half().view(torch.int32)[..., 0]
    if layout.format == MXFP4:
        return (scales.view(torch.int32) >> 23).clamp(min=_SMALLEST_E8M0).to(torch.uint8)
    if layout.format == NVFP4:
        return ((scales * 2**7).half().view(torch.int16) >> 7).to(torch.uint8).view(torch.int16)
    dtype = stored_dtype(layout, dtype)
    return (scales * INT4_FACTORS[dtype]).to(dtype)


def raised_groups(weight: QuantizedWeight, layout: Layout) -> int:
    """Count the groups of [experts, N, K] that the FP8 reader would enlarge, being too far below their row's largest.

    Groups of zeros and dead rows do not count.
    """
    if layout.keeps_fp4:
        return 0
    counts, sizes = torch.zeros_like(weight.row_scales, dtype=torch.int32), torch.zeros_like(weight.row_scales)
    for chunk in weight.chunks(1):
        fitted = fit_rows(fit_to_tables(weight[chunk]))
        scales = fitted.scales.abs()
        counts[chunk] = ((scales > 0) & (scales < smallest_scale(weight.format))).sum(-1)
        sizes[chunk] = scales.amax(-1) * fitted.row_scales.abs()
    return int(counts[sizes > _DEAD_ROW * sizes.nan_to_num().amax(-1, keepdim=True)].sum())


@triton.constexpr_function
def int4_factor(dtype: tl.dtype) -> float:
    """Return the ratio of a stored INT4 scale to the fitted one."""
    return _FLOAT16_FACTOR.value if dtype == tl.float16 else _BFLOAT16_FACTOR.value if dtype == tl.bfloat16 else 1.0


@triton.jit
def decode_e8m0(stored: tl.tensor) -> tl.tensor:
    return (stored << 23).to(tl.float32, bitcast=True)


@triton.jit
def decode_e5m3(stored: tl.tensor) -> tl.tensor:
    return (stored << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**-7


@triton.jit
def split_zero_points(stored: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the stored float16 scales, and minus the zero points in float32."""
    upper = (stored >> 16).to(tl.uint16).to(tl.float16, bitcast=True)
    return stored.to(tl.uint16).to(tl.float16, bitcast=True), upper.to(tl.float32) * (1.0 / ZERO_STEP)
