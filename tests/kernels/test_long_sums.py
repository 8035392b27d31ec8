"""The limits that tests/gpu sets for Hopper, held to MMA-Sim's bit-accurate model of its tensor cores."""

import torch
from mmasim.arithmetic.fdpa import t_fdpa

from tests.helpers.kernels.long_sums import each_long_sum
from vllm_kimi_plugin.formats.fp8 import OCP_MAX, fit_to_fp8
from vllm_kimi_plugin.kernels.reference import Reference, relative_error


def hopper_product(x, weight, split_k, fraction_bits=13):
    weight, scales = fit_to_fp8(weight), x.abs().amax(-1, keepdim=True) / OCP_MAX
    # [token, row, split, instruction, 32 columns]
    left = (x / scales).to(torch.float8_e4m3fn).view(len(x), 1, split_k, -1, 32)
    right = weight.group_values().to(torch.float8_e4m3fn).view(1, weight.rows, split_k, -1, 32)
    parts = torch.zeros(len(x), weight.rows, split_k)
    for a, b in zip(left.unbind(3), right.unbind(3), strict=True):
        parts = t_fdpa(a, b, parts, fraction_bits, "RZ-E8M13", -133)
    return parts.sum(-1) * scales * weight.row_scales


@each_long_sum
def test_hopper_meets_its_limit_and_one_bit_less_would_not(case):
    x, weight = case.operands("cpu")
    expected = Reference(fp8=True).linear(x, weight)
    real, worse = (relative_error(hopper_product(x, weight, case.split_k, bits), expected) for bits in (13, 12))
    assert 1.15 * real < case.hopper_limit < worse
