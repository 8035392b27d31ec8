"""`adaptive` in the real engine: exact in small batches, and rounded as `w4a8` is in large ones."""

import json

import pytest
from safetensors.torch import load_file

from tests.helpers.engine.checkpoints import changed
from tests.helpers.engine.engines import EXACT, backends, engine
from tests.helpers.engine.rounding import with_w4a8_rounding
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration.state import state

KINDS = "MoE experts", "linear layers"
# The tiny model has a token for each byte, and an expert gets a quarter of the tokens.
LONG_PROMPT = "Keep it 4-bit, and multiply in FP8. " * 4
PLANTED = {"MoE experts": "model.layers.1.mlp.experts", "linear layers": "model.layers.0.mlp.down_proj"}
ROOMY = {"max_model_len": 256}


def switches(running):
    return {one["kind"]: one["value"] for one in running.gauges().get("fp8_from_tokens", [])}


@pytest.mark.parametrize(
    ("number_format", "gpu", "backend"),
    [("int4", "mi300x", ""), ("nvfp4", "h100", "adaptive"), ("mxfp4", "mi355x", "adaptive")],
)
def test_small_batches_equal_transformers(tiny, tmp_path, number_format, gpu, backend):
    checkpoint, receipt = tiny(number_format), tmp_path / "receipt.json"
    with engine(checkpoint.folder, gpu=gpu, backend=backend, VLLM_KIMI_RECEIPT=str(receipt)) as running:
        assert running.ask().gaps(checkpoint.model).max() < EXACT
        assert backends(running.choices()) == {(kind, number_format, "adaptive") for kind in KINDS}
        rows = 32 if number_format == "int4" else 16
        expected = {"MoE experts": 4 * rows + 1, "linear layers": rows + 1}
        assert switches(running) == expected
        assert all(f"FP8 from {first} tokens, exact below" in running.log() for first in expected.values())
    conversions = json.loads(receipt.read_text())["conversions"]
    assert {one["kind"]: one["fp8_from_tokens"] for one in conversions} == expected


@pytest.mark.parametrize("kernels", ["reference", pytest.param("interpreter", marks=pytest.mark.slow)])
def test_a_long_prompt_is_rounded_as_on_w4a8(tiny, kernels):
    checkpoint = tiny("int4")
    with engine(checkpoint.folder, ROOMY, kernels=kernels) as running:
        answer = running.ask(LONG_PROMPT, new_tokens=1)
        assert "multiplies large batches in FP8" in running.log()
    gaps = answer.gaps(with_w4a8_rounding(checkpoint, "int4", fnuz=True))
    assert answer.gaps(checkpoint.model).median() > 5 * gaps.median()


def plant(_config, tensors):
    for matrix in (f"{PLANTED['MoE experts']}.5.up_proj", PLANTED["linear layers"]):
        tensors[f"{matrix}.weight_scale"][:3, 1] *= 2.0**-14


def test_only_the_layers_that_fp8_would_distort_stay_exact(tiny, tmp_path):
    folder, receipt = changed(tiny("int4").folder, tmp_path, plant), tmp_path / "receipt.json"
    with engine(folder, VLLM_KIMI_RECEIPT=str(receipt)) as running:
        warnings = [line for line in running.log().splitlines() if "stays exact" in line]
        assert {one["kind"]: one["value"] for one in running.gauges()["exact_layers"]} == dict.fromkeys(KINDS, 1)
        dense, experts = (layer.mlp for layer in running.model.model.layers)
        layers = experts.experts.routed_experts, dense.down_proj, dense.gate_up_proj
        assert [layer.quant_method.kernel.exact_tokens for layer in layers] == [None, None, 32]
    assert len(warnings) == 2
    assert all(any(name in line and "distort 3 of" in line for line in warnings) for name in PLANTED.values())
    conversions = json.loads(receipt.read_text())["conversions"]
    assert {one["kind"]: one["exact_layers"] for one in conversions} == {kind: [PLANTED[kind]] for kind in KINDS}


def test_a_reload_may_make_a_layer_stay_exact_only_without_graphs(tiny, tmp_path, monkeypatch):

    tensors = load_file(changed(tiny("int4").folder, tmp_path, plant) / "model.safetensors")

    def reload(running):
        running.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors.items()})

    with engine(tiny("int4").folder, kernels="reference") as running:
        reload(running)
        assert running.log().count("stays exact") == 2
    with engine(tiny("int4").folder, kernels="reference") as running:
        # The dry run is always eager.
        monkeypatch.setattr(state.takeovers.exact_layers, "is_eager", False)
        with pytest.raises(PluginError, match="must stay exact after this reload"):
            reload(running)


def test_a_layer_that_stays_exact_has_its_further_kernels_checked(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_kimi_plugin.integration.loading.exact_layers.check_kernels", lambda *_: "row 3 is off")
    monkeypatch.setattr("vllm_kimi_plugin.integration.verified.check_layer", lambda *_: 0.0)
    with pytest.raises(PluginError, match="row 3 is off"), engine(changed(tiny("int4").folder, tmp_path, plant)):
        pass
