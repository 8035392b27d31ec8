"""The start-up self-check on the machine code, with the tiles that real layers get."""

import pytest
import torch

from tests.helpers.kernels.cases import each_backend, each_format
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.kernels.config import config_for
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.selfcheck.layers import check_layer
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.workloads import WORKLOADS

pytestmark = pytest.mark.usefixtures("emulator")
DTYPE, LARGEST_ERROR = torch.bfloat16, 0.006


def with_few_experts(shape):
    return shape._replace(experts=16) if isinstance(shape, MoEShape) else shape


@pytest.mark.parametrize(
    ("model", "name", "backend", "tokens"),
    [
        ("k2-tp8", "nvfp4", "w4a8", 1),
        ("k2-tp8", "int4", "w4a8", 8192),
        ("v4-tp8", "mxfp4", "w4a8", 8192),
        pytest.param("k2-mlp-gate-up-tp8", "nvfp4", "w4a8", 8192, marks=pytest.mark.slow),
        ("k2-mlp-gate-up-tp8", "nvfp4", "w4a16", 1),
    ],
)
def test_at_a_smaller_size(gpu, model, name, backend, tokens):
    layout, shape = Layout(FORMATS[name], backend, gpu.arch), WORKLOADS[model]
    config = config_for(default_schedule(gpu, layout, DTYPE, shape), tokens)
    # Decode tiles split K by its own factors, so they need all of it.
    if isinstance(shape, MoEShape):
        small = with_few_experts(shape)._replace(hidden=shape.hidden if tokens == 1 else 1024)
    else:
        small = LinearShape(512, shape.inputs if tokens == 1 else 1024)
    assert check_layer(layout, small, [config], DTYPE, "cpu") < LARGEST_ERROR


@pytest.mark.slow
@each_format
@each_backend
@pytest.mark.parametrize("model", ["k2-tp8", "k3-tp8", "v4-tp8", "k2-mlp-down-tp8"])
def test_every_config_at_the_real_size(gpu, number_format, backend, model):
    layout, shape = Layout(number_format, backend, gpu.arch), WORKLOADS[model]
    schedule = default_schedule(gpu, layout, DTYPE, shape)
    assert check_layer(layout, with_few_experts(shape), schedule, DTYPE, "cpu") < LARGEST_ERROR
