"""NaN stays NaN, and what is finite stays finite."""

import pytest
import torch

from tests.helpers.kernels.cases import PLAIN, TILE, MoECase, each_activation, each_backend, each_sum
from vllm_kimi_plugin.formats import NVFP4
from vllm_kimi_plugin.kernels.config import MoEConfig
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.shapes import MoEShape

SHAPE = MoEShape(experts=2, top_k=2, hidden=256, intermediate=128)
each_split = pytest.mark.parametrize(
    "config", [PLAIN, MoEConfig(TILE._replace(split_k=2), TILE)], ids=["whole", "split"]
)


@each_backend
@each_activation
@pytest.mark.parametrize("row", [0, SHAPE.intermediate], ids=["gate", "up"])
def test_the_activation_keeps_nan(gpu, device, backend, activation, row):
    case = MoECase.random(Layout(NVFP4, backend, gpu.arch), SHAPE._replace(activation=activation), 2, device)
    case.w13.row_scales[0, row] = torch.nan
    assert case.run().isnan().all()


@each_sum
@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1, 0x7FC00000], ids=hex)
def test_rounding_the_result_keeps_every_nan(gpu, device, config, bits):
    case = MoECase.random(Layout(NVFP4, "w4a8", gpu.arch), SHAPE, 2, device)
    case.weights.view(torch.int32)[0, 0] = bits
    result = case.run(config)
    assert result[0].isnan().all()
    assert result[1].isfinite().all()


@each_backend
@each_split
def test_float16_holds_a_result_whose_hidden_values_it_cannot(gpu, device, backend, config):
    case = MoECase.random(Layout(NVFP4, backend, gpu.arch), SHAPE, 3, device, torch.float16)
    case.x[0] *= 200
    case.w2.row_scales.mul_(1e-3)
    exact = case.expected(exact=True)
    gate, up = (case.x[0].float() @ case.w13[0].dequantize().T).chunk(2)
    assert (gate.relu() * up).abs().max() > 65504 > 4 * exact.abs().max()
    for result, expected in zip(case.run(config), exact, strict=True):
        assert relative_error(result, expected) < (0.09 if backend == "w4a8" else 2e-3)
