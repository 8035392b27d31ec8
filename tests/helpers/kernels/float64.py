"""A layer in float64, from the raw codes and scales. It shares no arithmetic with the plugin or its reference."""

import torch

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def _four_bits(values, lowest_exponent=-1000):
    """Round to the four significant bits of FP8."""
    step = (torch.frexp(values).exponent.clamp(min=lowest_exponent) - 4.0).double().exp2()
    return (values / step).round() * step


def matrix(weight, fp8):
    """With `fp8`, a row's scales must lie close enough together that no weight is subnormal."""
    codes = torch.stack([weight.codes & 15, weight.codes >> 4], -1).flatten(-2).long()
    table = range(-8, 8) if weight.format.is_integer else [*E2M1, *(-value for value in E2M1)]
    scales = (weight.scales.double() - 127).exp2() if weight.format.name == "mxfp4" else weight.scales.double()
    values = torch.tensor(table).double()[codes]
    if weight.zero_points is not None:
        values = codes - weight.zero_points.double().repeat_interleave(weight.format.group_size, -1)
    values *= scales.repeat_interleave(weight.format.group_size, -1)
    return (_four_bits(values) if fp8 else values) * weight.row_scales.double()[..., None]


def operand(x, fp8):
    if not fp8:
        return x.double()
    # The quotient is taken in float32, as on a GPU, or a tie could tip the other way.
    peaks = x.float().abs().amax(-1, keepdim=True)
    return _four_bits((x.float() * (torch.full_like(peaks, 448) / peaks)).double(), -5) * peaks.double() / 448


def linear(x, weight, fp8):
    return operand(x, fp8) @ matrix(weight, fp8).T


def moe(case, fp8):
    """For SwiGLU."""
    ids = case.ids.long() if case.expert_map is None else case.expert_map.long()[case.ids.long()]
    out = torch.zeros_like(case.x, dtype=torch.float64)
    for expert in range(len(case.w13.codes)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = linear(case.x[tokens], case.w13[expert], fp8).chunk(2, -1)
        hidden = (gate * gate.sigmoid() * up).to(case.x.dtype)
        out.index_add_(0, tokens, linear(hidden, case.w2[expert], fp8) * case.weights[tokens, choices, None])
    return out
