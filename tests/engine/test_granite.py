"""A trained model, whose weights and activations have outliers and dead rows."""

import pytest
import torch

from benchmarks import granite
from tests.engine.engines import backends, served
from tests.engine.rounding import as_weight
from tests.fakes.hopper_sums import sum_as_hopper
from tests.kernels.cases import FUSED, MoECase, reference_for
from vllm_kimi_plugin.demo.quantize import compress, scheme_for
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.hardware import GFX942, GFX950, SM90
from vllm_kimi_plugin.kernels.layout import BACKENDS, Layout
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.shapes import Activation
from vllm_kimi_plugin.kernels.trial import Experts

PROMPT = "The capital of France is"


def stacked(matrices, number_format):
    weights = [as_weight(compress(matrix, scheme_for(number_format)), number_format) for matrix in matrices]
    parts = (torch.stack([getattr(weight, name) for weight in weights]) for name in ("codes", "scales", "row_scales"))
    return QuantizedWeight(FORMATS[number_format], *parts)


@pytest.fixture(scope="module")
def model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(granite.MODEL, dtype=torch.bfloat16, num_hidden_layers=4)


@pytest.mark.slow
@torch.no_grad()
def test_a_real_layer_with_real_activations(model):
    from transformers import AutoTokenizer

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


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("number_format", "arch"), [("nvfp4", SM90), ("int4", GFX942), ("mxfp4", GFX950)])
@torch.no_grad()
def test_dead_rows_pass_the_check_at_load(model, monkeypatch, number_format, arch, backend):
    experts = model.model.layers[0].block_sparse_moe.experts
    dead_rows = (experts.gate_up_proj.float().norm(dim=-1) < 1e-6).sum(1)
    assert dead_rows.any()
    deadest = dead_rows.argmax()[None]
    w13, w2 = (stacked(matrices[deadest], number_format) for matrices in (experts.gate_up_proj, experts.down_proj))
    layout = Layout(FORMATS[number_format], backend, arch)
    if arch == SM90 and layout.is_fp8:
        sum_as_hopper(monkeypatch)

    def run(x, weights, ids):
        return MoECase(layout, x, w13, w2, weights, ids).run(FUSED)

    sample, generator = Experts([0], w13, w2, Activation(), reference_for(layout)), torch.Generator().manual_seed(0)
    x, weights = sample.inputs(2, torch.bfloat16, generator), torch.rand(2, 8, generator=generator)
    assert sample.try_kernel(run, x, weights, torch.zeros(2, 8, dtype=torch.int32)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_the_whole_model_answers(tmp_path, name):
    with served(granite.quantize(name, tmp_path), kernels="reference") as server:
        assert "Paris" in server.complete(prompt=PROMPT, max_tokens=2, temperature=0)["text"]
        assert backends(server.choices()) == {("MoE experts", name, "w4a8")}
