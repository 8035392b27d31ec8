"""Faults planted in a checkpoint or in the loading of it. Each stops start-up and is named."""

import shutil

import pytest
import torch

from tests.engine.checkpoints import changed
from tests.engine.engines import engine
from vllm_kimi_plugin.errors import PluginError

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


@pytest.mark.parametrize("backend", ["w4a8", "fp8-compute"])
def test_a_loader_that_swaps_gate_and_up(tiny, monkeypatch, backend):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    def swapped(self, *, shard_id, load=RoutedExperts._load_w13, **others):
        load(self, shard_id="w3" if shard_id == "w1" else "w1", **others)

    monkeypatch.setattr(RoutedExperts, "_load_w13", swapped)
    folder, settings = tiny("int4").folder, {"backend": backend, "kernels": "reference"}
    with pytest.raises(PluginError, match="experts FAILED ITS SELF-CHECK"), engine(folder, **settings):
        pass
    if backend == "w4a8":
        with engine(folder, **settings, VLLM_KIMI_SELF_CHECK="off") as running:
            assert "matches its checkpoint" not in running.log()
