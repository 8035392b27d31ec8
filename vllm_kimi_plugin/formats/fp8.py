"""FP8 E4M3, and how 4-bit weights are brought into its range."""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.number_format import NumberFormat
from vllm_kimi_plugin.formats.weight import QuantizedWeight, decode_codes, decode_scales

OCP_MAX = 448.0
OCP_MIN_NORMAL = 2.0**-6
# A byte read as FNUZ is half of what it is as OCP. Scaling to 224, and not to FNUZ's
# own 240, makes both flavours round alike.
FNUZ_MAX = OCP_MAX / 2


def fp8_dtype(fnuz: bool) -> torch.dtype:
    return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn


def fp8_max(fnuz: bool) -> float:
    return FNUZ_MAX if fnuz else OCP_MAX


def headroom(peaks: Tensor, limit: float) -> Tensor:
    """Return the largest int32 k for which peak * 2**k <= limit, kept where 2**k and 2**-k are normal."""
    mantissas, exponents = torch.frexp(peaks)
    limit_mantissa, limit_exponent = torch.frexp(peaks.new_tensor(limit))
    return (limit_exponent - exponents - (mantissas > limit_mantissa).int()).clamp(-120, 120)


def power_of_two(exponents: Tensor) -> Tensor:
    """2**k, exactly, from int32 k."""
    return ((exponents + 127) << 23).view(torch.float32)


def _has_values(weight: QuantizedWeight) -> Tensor:
    """For each group, whether any of its codes stands for something other than zero."""
    # Where the top bit is a sign, zero has two codes.
    magnitudes = weight.codes & 0x77 if weight.format.values.count(0.0) == 2 else weight.codes
    return (magnitudes.unflatten(-1, (-1, weight.format.group_size // 2)) != weight.zero_bytes()).any(-1)


def smallest_scale(number_format: NumberFormat) -> float:
    """Return the smallest scale under which every value is a normal OCP FP8."""
    return OCP_MIN_NORMAL / number_format.smallest


def fit_rows(weight: QuantizedWeight) -> QuantizedWeight:
    """Return the same matrix, with each row's scales times the largest power of two that keeps it in OCP FP8's range.

    The scales come back in float32. Those of all-zero groups become zero.
    """
    # Quantizers give an all-zero group any scale, often 1, which must not set the row's range.
    scales = decode_scales(weight.scales).where(_has_values(weight), 0)
    if weight.format.has_zero_points:
        # The kernels keep 11 bits of such a scale, which is all that a 16-bit one has.
        mantissas, exponents = torch.frexp(scales)
        scales = torch.ldexp(mantissas.half().float(), exponents)
    shift = headroom(scales.abs().amax(-1), OCP_MAX / weight.format.largest)
    row_scales = weight.row_scales * power_of_two(-shift)
    return replace(weight, scales=scales * power_of_two(shift)[..., None], row_scales=row_scales)


def fit_to_fp8(weight: QuantizedWeight) -> QuantizedWeight:
    """Rescale each row by a power of two so that every value * scale is zero or a normal OCP FP8.

    That leaves room for group scales at least 2**10 apart within a row. A group that is smaller
    still is rounded again with the smallest scale that fits. So no product is subnormal, which
    lets the kernels build their tables with integer adds, and none rounds to -0, which is NaN
    in FNUZ. The scales come back in float32, and only INT4 keeps negative ones.
    """
    weight = fit_rows(weight)
    number_format, scales, floor = weight.format, weight.scales, smallest_scale(weight.format)
    can_negate = min(number_format.values) == -max(number_format.values)
    misfits = ((scales if can_negate else scales.abs()) < floor).nonzero(as_tuple=True)
    codes = weight.codes
    if misfits[0].numel():
        groups = codes.unflatten(-1, (-1, number_format.group_size // 2)).clone()
        old_scales = scales[misfits]
        new_scales, values = old_scales.abs().clamp(min=floor), decode_codes(number_format, groups[misfits])
        if weight.zero_points is None:
            grid, order = values.new_tensor(number_format.values).sort(stable=True)
            nearest = torch.bucketize(values * (old_scales / new_scales)[:, None], (grid[1:] + grid[:-1]) / 2)
            nibbles = order.to(torch.uint8)[nearest]
        else:
            # With the scale's sign kept, each code only moves towards its zero point.
            zeros, new_scales = weight.zero_points[misfits][:, None], new_scales.copysign(old_scales)
            nibbles = (((values - zeros) * (old_scales / new_scales)[:, None]).round() + zeros).to(torch.uint8)
        scales[misfits] = new_scales
        groups[misfits] = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        codes = groups.flatten(-2)
    return replace(weight, codes=codes, scales=scales)
