"""A trained model, whose weights and activations have outliers and dead rows."""

from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import granite
from tests.helpers.engine.engines import backends, served
from tests.helpers.engine.granite import PROMPT, stacked
from tests.helpers.fakes.hopper_sums import sum_as_hopper
from tests.helpers.kernels.cases import FUSED, MoECase, reference_for
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import GFX942, GFX950, SM90
from vllm_kimi_plugin.kernels.layout import BACKENDS, Layout
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.scales import raised_groups
from vllm_kimi_plugin.kernels.selfcheck.trial import ExpertSample
from vllm_kimi_plugin.kernels.shapes import Activation
from vllm_kimi_plugin.tools.demo.quantize import decompress, scheme_for

PROJECTIONS = "gate", "up", "down"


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

    sample, generator = (
        ExpertSample([0], w13, w2, Activation(), reference_for(layout)),
        torch.Generator().manual_seed(0),
    )
    x, weights = sample.inputs(2, torch.bfloat16, generator), torch.rand(2, 8, generator=generator)
    assert sample.try_kernel(run, x, weights, torch.zeros(2, 8, dtype=torch.int32)) < 0.01


@pytest.mark.parametrize("name", FORMATS)
def test_dead_rows_keep_no_layer_exact(model, name):
    experts, layout = model.model.layers[0].block_sparse_moe.experts, Layout(FORMATS[name], "adaptive", GFX942)
    deadest = (experts.gate_up_proj.float().norm(dim=-1) < 1e-6).sum(1).topk(2).indices
    for matrices in (experts.gate_up_proj, experts.down_proj):
        assert raised_groups(stacked(matrices.detach()[deadest], name), layout) == 0


def dequantized_model(folder, name):
    """In transformers and float32, with the values that compressed-tensors reads from the checkpoint."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(granite.MODEL, dtype=torch.float32).requires_grad_(False)
    modules = defaultdict(dict)
    for key, tensor in load_file(folder / "model.safetensors").items():
        module, _, part = key.rpartition(".")
        modules[module][part] = tensor
    for index, layer in enumerate(model.model.layers):
        experts = layer.block_sparse_moe.experts
        for expert in range(len(experts.down_proj)):
            prefix = f"model.layers.{index}.block_sparse_moe.experts.{expert}"
            gate, up, down = (decompress(modules[f"{prefix}.{one}_proj"], scheme_for(name)) for one in PROJECTIONS)
            experts.gate_up_proj[expert], experts.down_proj[expert] = torch.cat([gate, up]), down
    return model


@pytest.mark.slow
def test_the_whole_model_on_the_machine_code_continues_as_transformers_does(granites, tmp_path):
    """In bfloat16, because a float32 model would take the readers' slow way."""
    folder, options = granites("int4"), ["--dtype=bfloat16", "--max-num-batched-tokens=128"]
    settings = {"kernels": "emulator", "VLLM_KIMI_SELF_CHECK": "off", "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    with served(folder, *options, "--max-num-seqs=1", **settings) as server:
        request = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "return_token_ids": True}
        choices = [event["choices"][0] for event in server.stream("/v1/completions", **request)]
        assert backends(server.choices()) == {("MoE experts", "int4", "adaptive")}
    assert any("v_pk_fma_f16" in path.read_text() for path in tmp_path.glob("triton/*/*gate_up*.amdgcn"))
    prompt, answer = choices[0]["prompt_token_ids"], [token for one in choices for token in one["token_ids"]]
    expected = dequantized_model(folder, "int4").generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)
    assert prompt + answer == expected[0].tolist()
    assert "Paris" in choices[0]["text"] + choices[1]["text"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FORMATS, "int4-zp-g128"])
def test_the_whole_model_answers(granites, name):
    with served(granites(name), kernels="reference") as server:
        assert "Paris" in server.complete(prompt=PROMPT, max_tokens=2, temperature=0)["text"]
        assert backends(server.choices()) == {("MoE experts", name, "adaptive")}
        assert "exact_layers" not in server.gauges()
