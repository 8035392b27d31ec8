"""vLLM's FP8 switch for attention and shared experts, as `plan --fp8-dense` gives it, beside the plugin's experts."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.engine.checkpoints import changed, with_media_token, wrap_as_k25
from tests.helpers.engine.engines import EXACT, backends, engine
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.tools.dryrun.rounding import round_activations
from vllm_kimi_plugin.tools.planner.command import fp8_option

SWITCH = {"quantization_config": json.loads(fp8_option(["self_attn", "shared_experts"]).partition("=")[2])}
ROUTED = r"\.experts\..*weight$"
# Each layer of the tiny model that the switch is for, and the checkpoint's matrices in it.
ATTENTION = {"fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"), "q_b_proj": (), "kv_b_proj": (), "o_proj": ()}
TARGETS = {
    **{f"model.layers.{i}.self_attn.{name}": parts for i in range(2) for name, parts in ATTENTION.items()},
    "model.layers.1.mlp.shared_experts.gate_up_proj": ("gate_proj", "up_proj"),
    "model.layers.1.mlp.shared_experts.down_proj": (),
}


def in_fp8(model):
    weights = {name: getattr(module, "weight", None) for name, module in model.named_modules()}
    return {name for name, weight in weights.items() if weight is not None and weight.dtype == torch.float8_e4m3fn}


def with_fp8_rounding(model):
    """One scale for each row of the weights, and one for each token."""

    def by_row(x):
        return round_activations(x, x.shape[-1])

    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and ("self_attn" in name or "shared_experts" in name):
            module.forward = lambda x, weight=module.weight: by_row(x) @ by_row(weight).T
    return model


def keep_the_rest(config, _tensors):
    config["quantization_config"]["ignore"] += ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj$"]


@pytest.mark.parametrize(
    ("backend", "gpu", "scheme"),
    [("adaptive", "mi300x", "int4"), ("w4a16", "mi355x", "mxfp4"), ("fp8-compute", "h200", "nvfp4")],
)
def test_it_serves_beside_each_backend(tiny, tmp_path, backend, gpu, scheme):
    checkpoint = tiny(scheme, ROUTED)
    folder = changed(checkpoint.folder, tmp_path, keep_the_rest)
    stored, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    with engine(folder, SWITCH, gpu=gpu, backend=backend, kernels="reference") as running:
        assert backends(running.choices()) == {("MoE experts", scheme, backend)}
        assert in_fp8(running.model) == TARGETS.keys()
        gaps = running.ask().gaps(with_fp8_rounding(checkpoint.model))
        # Not the largest: in decode, MLA folds kv_b_proj into the query and does not round its input.
        assert gaps.median() < (EXACT if backend == "w4a16" else 0.1)
        for name, parts in TARGETS.items():
            names = [f"{name.rpartition('.')[0]}.{part}" for part in parts] or [name]
            weight = torch.cat([stored[f"{one}.weight"] for one in names]).float()
            x = torch.randn(4, weight.shape[1], generator=generator)
            assert 0.02 < relative_error(running.model.get_submodule(name)(x)[0], x @ weight.T) < 0.05


@pytest.mark.slow
def test_it_serves_k3(checkpoints):
    answers, options = [], {"language_model_only": True, "enable_prefix_caching": False}
    for switch in ({}, SWITCH):
        with engine(checkpoints("k3")[0], options | switch, backend="w4a16", kernels="reference") as running:
            answers.append(running.ask(new_tokens=1))
            parents = {name.split(".")[-2] for name in in_fp8(running.model)}
    assert parents == {"self_attn", "shared_experts"}
    pairs = zip(*(answer.logprobs[:-1] for answer in answers), answers[0].tokens[1:-1], strict=True)
    assert 0 < torch.tensor([abs(plain[token] - fp8[token]) for plain, fp8, token in pairs]).median() < 0.15


def test_it_leaves_the_vision_tower_alone(checkpoints, tmp_path):
    """With ModelOpt's config, since K2.5 keeps that of compressed-tensors from its tower anyway."""

    def wrap(config, tensors):
        config["quantization_config"]["ignore"] += ["*shared_experts*", "*layers.0.*", "vision_tower*", "mm_projector*"]
        wrap_as_k25(config, tensors)

    folder = with_media_token(changed(checkpoints("modelopt-nvfp4")[0], tmp_path, wrap))
    with engine(folder, {"load_format": "dummy", **SWITCH}, kernels="reference") as running:
        assert running.model.vision_tower.encoder.blocks[0].wqkv.weight.dtype == torch.float32
        assert in_fp8(running.model) == {f"language_model.{name}" for name in TARGETS}


def test_a_named_backend_refuses_to_give_up_4_bit_shared_experts(tiny):
    with pytest.raises(PluginError, match="--quantization-config"), engine(tiny("int4").folder, SWITCH, backend="w4a8"):
        pass
