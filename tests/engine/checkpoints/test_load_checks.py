"""Faults planted in a checkpoint or in the loading of it. Each stops start-up and is named."""

import re
import shutil
from functools import partial

import pytest
import torch

from tests.helpers.engine.checkpoints import changed
from tests.helpers.engine.engines import engine, quantized_layers
from tests.helpers.kernels.cases import after
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.kernels import linear
from vllm_kimi_plugin.kernels.moe import layer as moe

EXPERT, DENSE = "model.layers.1.mlp.experts.5.up_proj", "model.layers.0.mlp.up_proj"
WHERE = r"layers\.1\.mlp\.experts: \w+ of expert 5's up projection \(w3\)"


def with_nan(tensor):
    tensor.view(torch.uint8)[-1, -1] = 0x7F
    return tensor


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{EXPERT}.weight_scale", None, f"{WHERE} is missing"),
        (f"{EXPERT}.weight_scale", with_nan, f"{WHERE} holds a scale that is not finite"),
        (f"{EXPERT}.weight_global_scale", torch.zeros_like, f"{WHERE} holds a scale that is not finite"),
        (f"{EXPERT}.weight_packed", torch.Tensor.float, f"{WHERE} has dtype torch.float32"),
        (f"{EXPERT}.weight_packed", lambda tensor: tensor[:64], rf"{WHERE} has shape \(64, 128\).*needs \(128, 128\)"),
        (
            f"{DENSE}.weight_global_scale",
            None,
            "gate_up_proj: weight_global_scale is missing from the checkpoint for 1 of its 2",
        ),
        (f"{DENSE}.weight_scale", with_nan, "gate_up_proj: weight_scale holds a scale that is not finite"),
    ],
    ids=["missing", "nan", "zero-divisor", "dtype", "shape", "dense-missing", "dense-nan"],
)
def test_a_bad_tensor(tiny, tmp_path, name, change, message):
    def plant(_config, tensors):
        tensor = tensors.pop(name)
        tensors.update({name: change(tensor)} if change else {})

    with (
        pytest.raises(PluginError, match=message),
        engine(changed(tiny("nvfp4").folder, tmp_path, plant), kernels="reference"),
    ):
        pass


def test_a_truncated_shard(tiny, tmp_path):
    shard = shutil.copytree(tiny("nvfp4").folder, tmp_path / "model") / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"), engine(shard.parent):
        pass


@pytest.mark.parametrize("backend", ["adaptive", "fp8-compute"])
def test_a_loader_that_swaps_gate_and_up(tiny, monkeypatch, backend):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    def swapped(self, *, shard_id, load=RoutedExperts._load_w13, **others):
        load(self, shard_id="w3" if shard_id == "w1" else "w1", **others)

    monkeypatch.setattr(RoutedExperts, "_load_w13", swapped)
    folder, settings = tiny("int4").folder, {"backend": backend, "kernels": "reference"}
    with pytest.raises(PluginError, match="experts FAILED ITS SELF-CHECK"), engine(folder, **settings):
        pass
    if backend == "adaptive":
        with engine(folder, **settings, VLLM_KIMI_SELF_CHECK="off") as running:
            assert "matches its checkpoint" not in running.log()


def rewritten(tiny, tmp_path, scheme, pattern, byte):
    def plant(_config, tensors):
        names = [name for name in tensors if re.search(pattern, name)]
        assert names
        for name in names:
            tensors[name].view(torch.uint8).fill_(byte)

    return changed(tiny(scheme).folder, tmp_path, plant)


CODES_AND_SCALES = r"weight_(packed|scale)$"


@pytest.mark.parametrize(
    ("scheme", "pattern", "byte", "message"),
    [
        ("nvfp4", rf"\.experts\..*{CODES_AND_SCALES}", 0, r"layers\.1\.mlp\.experts: .* is all zeros \(8 of this"),
        # Zero bytes stand for -8 here, and for 2**-127 next.
        ("int4", f"{EXPERT}.weight_packed", 0, rf"{WHERE} is all zeros \(1 of this rank's 8"),
        ("mxfp4", f"{EXPERT}.weight_scale", 0, f"{WHERE} is all zeros"),
        (
            "int4",
            r"experts\.7\.down_proj\.weight_scale",
            0,
            r"weight_scale of expert 7's down projection \(w2\) is all",
        ),
        (
            "int4",
            r"\.experts\..*down_proj\.weight_packed",
            0x88,
            r"experts: the down projection \(w2\) of every expert",
        ),
        (
            "mxfp4",
            r"\.experts\..*gate_proj\.weight_packed",
            0x80,
            r"experts: the gate projection \(w1\) of every expert",
        ),
        ("mxfp4", f"{DENSE}.weight_packed", 0, "gate_up_proj: weight_packed of part 1 is all zeros"),
    ],
    ids=["layer", "int4-codes", "mxfp4-scales", "int4-scales", "int4-zero", "minus-zero", "dense"],
)
def test_zeros(tiny, tmp_path, scheme, pattern, byte, message):
    folder = rewritten(tiny, tmp_path, scheme, pattern, byte)
    with pytest.raises(PluginError, match=message), engine(folder, kernels="reference"):
        pass


def test_experts_that_a_quantizer_wrote_as_zeros_only_warn(tiny, tmp_path):
    folder = rewritten(tiny, tmp_path, "int4", r"experts\.[57]\.up_proj\.weight_packed", 0x88)
    with engine(folder, kernels="reference") as running:
        assert "WARNING vllm-kimi: model.layers.1.mlp.experts: experts [5, 7] have a matrix of zeros" in running.log()
        assert "matches its checkpoint" in running.log()


@pytest.fixture
def variants(dry_run, monkeypatch):
    """The dry run finds a GPU's token counts, and runs 3 in their place."""
    from vllm_kimi_plugin.integration.device import Device
    from vllm_kimi_plugin.tools.dryrun.device import DryRunDevice

    asked = []

    def three(device, kernel, shape, *others):
        asked.append((shape, Device.variant_token_counts(device, kernel, shape, *others)))
        return (3,)

    monkeypatch.setattr(DryRunDevice, "variant_token_counts", three)
    return asked


def test_variants_run_once_for_each_shape(tiny, variants):
    with engine(tiny("int4").folder) as running:
        layers = quantized_layers(running.model)
        largest = running.llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens
    shapes = [shape for shape, _ in variants]
    # The dense layer's down projection has the shape of the shared expert's gate and up.
    assert len(shapes) == len(set(shapes)) == len(layers) - 1
    assert all({1, largest} < set(counts) for _, counts in variants)


@pytest.mark.parametrize(
    ("module", "name", "layer"), [(moe, "moe", "experts"), (linear, "linear", "gate_up_proj")], ids=["moe", "linear"]
)
def test_a_fault_in_one_variant(tiny, variants, monkeypatch, module, name, layer):
    after(monkeypatch, module, name, lambda out: out.mul_(1.03 if len(out) == 3 else 1))
    with pytest.raises(PluginError, match=f"{layer} FAILED ITS SELF-CHECK.* for 3 tokens"), engine(tiny("int4").folder):
        pass


FAULTS_AT_LOAD = {
    "none": None,
    "router weights": lambda run, x, weights, ids: run(x, weights[:1].expand_as(weights).contiguous(), ids),
    "routes": lambda run, x, weights, ids: run(x, weights, ids[:1].expand_as(ids).contiguous()),
    "columns": lambda run, *batch: run(*batch).index_fill(1, torch.arange(252, 256), 0),
    "gain": lambda run, *batch: run(*batch) * 1.03,
}


@pytest.mark.parametrize("backend", ["w4a8", "fp8-compute"])
@pytest.mark.parametrize("fault", FAULTS_AT_LOAD.values(), ids=FAULTS_AT_LOAD)
def test_a_fault_at_load(tiny, dry_run, monkeypatch, backend, fault):
    """With a GPU's number of tokens, which the reference kernels can afford."""
    from vllm_kimi_plugin.integration.loading.spot_check import SpotCheck
    from vllm_kimi_plugin.tools.dryrun.device import DryRunDevice

    monkeypatch.setattr(DryRunDevice, "checked_token_counts", (512,))
    starting = engine(tiny("int4").folder, backend=backend, kernels="reference")
    if fault is None:
        with starting as running:
            assert "matches its checkpoint" in running.log()
        return
    real = SpotCheck._run
    monkeypatch.setattr(SpotCheck, "_run", lambda check, *batch: fault(partial(real, check), *batch))
    with pytest.raises(PluginError, match="experts FAILED ITS SELF-CHECK"), starting:
        pass
