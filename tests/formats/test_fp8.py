import pytest
import torch

from tests.kernels.cases import each_format
from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.formats.fp8 import OCP_MAX, OCP_MIN_NORMAL, fit_to_fp8
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.kernels.reference import Reference


def spread_weight(number_format, binades, seed):
    generator = torch.Generator().manual_seed(seed)
    weight = random_weight(number_format, (64, 512), torch.bfloat16, generator)
    exponents = torch.randint(-binades, 1, weight.scales.shape, generator=generator)
    if number_format == MXFP4:
        weight.scales.copy_(exponents + torch.randint(40, 200, (64, 1), generator=generator))
    else:
        weight.scales.copy_(weight.scales.float() * 2.0 ** (exponents + 7))
    return weight


@each_format
@pytest.mark.parametrize("seed", range(3))
def test_every_product_is_zero_or_normal_and_little_is_lost(number_format, seed):
    weight = spread_weight(number_format, 20, seed)
    fitted = fit_to_fp8(weight)
    products = fitted.group_values().abs()
    assert products.max() <= OCP_MAX
    assert products[products > 0].min() >= OCP_MIN_NORMAL

    before, after = weight.dequantize(), fitted.dequantize()
    assert ((after - before).abs().amax(1) <= before.abs().amax(1) * 2**-12).all()
    assert (
        Reference(fp8=True).receipt(weight[None], torch.bfloat16).underflows == ((before != 0) & (after == 0)).sum() > 0
    )


@pytest.mark.parametrize("fnuz", [False, True])
def test_mxfp4_is_exact_within_a_spread_of_11(fnuz):
    weight = spread_weight(MXFP4, 11, seed=0)
    assert torch.equal(Reference(fp8=True, fnuz=fnuz).round_weight(weight, torch.bfloat16), weight.dequantize())
