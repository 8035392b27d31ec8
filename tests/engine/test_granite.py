"""A trained model, whose weights and activations have outliers and dead rows."""

import pytest
import torch

from benchmarks import granite
from tests.engine.engines import backends, served
from tests.engine.rounding import as_weight
from tests.kernels.cases import MoECase
from vllm_kimi_plugin.demo.quantize import compress, scheme_for
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.hardware import GFX942, GFX950, SM90
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.reference import relative_error

PROMPT = "The capital of France is"


def stacked(matrices, number_format):
    weights = [as_weight(compress(matrix, scheme_for(number_format)), number_format) for matrix in matrices]
    parts = (torch.stack([getattr(weight, name) for weight in weights]) for name in ("codes", "scales", "row_scales"))
    return QuantizedWeight(FORMATS[number_format], *parts)


@torch.no_grad()
def test_a_real_layer_with_real_activations():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(granite.MODEL, dtype=torch.bfloat16, num_hidden_layers=4)
    experts, calls = model.model.layers[3].block_sparse_moe.experts, []
    experts.register_forward_hook(lambda _module, inputs, output: calls.append((*inputs, output)))
    model(**AutoTokenizer.from_pretrained(granite.MODEL)(PROMPT, return_tensors="pt"))
    x, ids, weights, unquantized = (tensor[-1:] for tensor in calls[0])
    used, ids = ids.unique(return_inverse=True)

    for number_format, arch in (("nvfp4", SM90), ("int4", GFX942), ("mxfp4", GFX950)):
        w13, w2 = (stacked(matrices[used], number_format) for matrices in (experts.gate_up_proj, experts.down_proj))
        case = MoECase(Layout(FORMATS[number_format], "w4a8", arch), x, w13, w2, weights.float(), ids.int())
        result = case.run()
        assert relative_error(result, case.expected()) < 0.005
        assert relative_error(result, case.expected(exact=True)) < 0.075
        assert relative_error(result, unquantized) < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_the_whole_model_answers(tmp_path, name):
    with served(granite.quantize(name, tmp_path), kernels="reference") as server:
        assert "Paris" in server.complete(prompt=PROMPT, max_tokens=2, temperature=0)["text"]
        assert backends(server.choices()) == {("MoE experts", name, "w4a8")}
