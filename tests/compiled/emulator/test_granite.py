"""One layer of a trained MoE, with the activations of a real prompt, through the gfx942 machine code."""

from functools import cache

import pytest
import torch

from benchmarks import granite
from tests.helpers.engine.granite import PROMPT, stacked
from tests.helpers.kernels.cases import MoECase
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.kernels.config import config_for
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.tuning.defaults import default_schedule

LAYER = 3


@cache
@torch.no_grad()
def real_layer():
    """Its experts' matrices, then its input, routes, router weights and output."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(granite.MODEL, dtype=torch.bfloat16, num_hidden_layers=LAYER + 1)
    experts, seen = model.model.layers[LAYER].block_sparse_moe.experts, []
    experts.register_forward_hook(lambda _module, inputs, output: seen.extend([*inputs, output]))
    model(**AutoTokenizer.from_pretrained(granite.MODEL)(PROMPT, return_tensors="pt"))
    return experts.gate_up_proj.detach(), experts.down_proj.detach(), *seen


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("gpu", ["gfx942"], indirect=True)
@pytest.mark.parametrize("name", ["int4", *(pytest.param(name, marks=pytest.mark.slow) for name in ("nvfp4", "mxfp4"))])
@pytest.mark.parametrize("backend", ["w4a8", pytest.param("w4a16", marks=pytest.mark.slow)])
def test_a_real_layer_with_real_activations(gpu, backend, name):
    gate_up, down, x, ids, weights, unquantized = real_layer()
    layout, shape = Layout(FORMATS[name], backend, gpu.arch), MoEShape(len(down), ids.shape[1], *down.shape[1:])
    case = MoECase(layout, x, stacked(gate_up, name), stacked(down, name), weights.float(), ids.int())
    result = case.run(config_for(default_schedule(gpu, layout, x.dtype, shape), len(x)))

    expected = case.expected()
    error, worst_token = relative_error(result, expected), max(map(relative_error, result, expected))
    print(f"{len(x)} tokens on {len(ids.unique())} experts: {error:.2%} off, and {worst_token:.2%} in the worst token")
    assert error < 0.005
    assert worst_token < 0.01
    assert relative_error(result, case.expected(exact=True)) < 0.075
    assert relative_error(result, unquantized) < 0.25
