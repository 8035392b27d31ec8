import pytest
import torch

from tests.helpers.kernels.cases import each_format
from tests.helpers.weights import set_scales, spread_weight
from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.formats.fp8 import OCP_MAX, OCP_MIN_NORMAL, fit_to_fp8
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.kernels.reference import Reference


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


@each_format
def test_an_all_zero_group_does_not_set_its_rows_range(number_format):
    weight = random_weight(number_format, (4, 128), torch.bfloat16, torch.Generator().manual_seed(0))
    zeros = [code for code, value in enumerate(number_format.values) if value == 0]
    weight.codes[:, : number_format.group_size // 2] = zeros[0] | zeros[-1] << 4
    set_scales(weight, slice(None), -7)
    set_scales(weight, 0, 8)
    fitted = fit_to_fp8(weight)
    assert torch.equal(fitted.dequantize(), weight.dequantize())
    assert (fitted.scales * number_format.largest <= OCP_MAX).all()

    # One value is enough to count.
    weight.codes[:, 0] = zeros[0] | number_format.values.index(-4.0) << 4
    assert torch.equal(fit_to_fp8(weight).dequantize()[:, 1], weight.dequantize()[:, 1])


@pytest.mark.parametrize("fnuz", [False, True])
def test_mxfp4_is_exact_within_a_spread_of_11(fnuz):
    weight = spread_weight(MXFP4, 11, seed=0)
    assert torch.equal(Reference(fp8=True, fnuz=fnuz).round_weight(weight, torch.bfloat16), weight.dequantize())
