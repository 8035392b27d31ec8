"""`api.load_moe` and `api.load_linear`, on the checkpoints that the server is tested with."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from tests.helpers.engine import handmade
from tests.helpers.engine.checkpoints import changed
from tests.helpers.engine.dialects import DIALECTS
from vllm_kimi_plugin import api

EXPERT, DENSE = "model.layers.1.mlp.experts.5.down_proj", "model.layers.0.mlp.down_proj"
EXACT = {"backend": "w4a16", "dtype": torch.float32}
WEIGHTS, IDS = torch.tensor([[0.25, 0.75]]), torch.tensor([[3, 0]])
FOUR_BIT = [name for name, (number_format, _) in DIALECTS.items() if "4" in number_format]


def token(width):
    return torch.randn(1, width, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dialect", [name for name in FOUR_BIT if not name.startswith(("k3", "v4"))])
@torch.no_grad()
def test_layers_equal_those_of_transformers(checkpoints, dialect):
    folder, model = checkpoints(dialect)
    experts, x = model.model.layers[1].mlp.experts, token(model.config.hidden_size)
    assert api.relative_error(api.load_moe(folder, 1, **EXACT)(x, WEIGHTS, IDS), experts(x, IDS, WEIGHTS)) < 1e-5
    if dialect != "modelopt-mixed":
        x = token(model.config.intermediate_size)
        assert api.relative_error(api.load_linear(folder, DENSE, **EXACT)(x), model.get_submodule(DENSE)(x)) < 1e-5


@pytest.mark.parametrize("dialect", ["k3", "fp8", "v4-nvfp4"])
def test_experts_of_k3_and_v4_get_their_models_activation(tmp_path, dialect):
    values = handmade.kimi_k3(tmp_path) if dialect == "k3" else handmade.deepseek_v4(tmp_path, dialect).values
    gate, up, down = (values[1, 2, name] for name in ("w1", "w3", "w2"))
    x = token(gate.shape[1]) * (1 if dialect == "k3" else 8 / gate.norm(dim=1).mean())
    gate, up = x @ gate.T, x @ up.T
    if dialect == "k3":
        inner = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
    else:
        inner = torch.nn.functional.silu(gate.clamp(max=10)) * up.clamp(-10, 10)
    routes = torch.ones(1, 3), torch.tensor([[2, -1, -1]])
    assert api.relative_error(api.load_moe(tmp_path, 1, **EXACT)(x, *routes), inner @ down.T) < 1e-5


def test_neither_needs_vllm(checkpoints):
    script = f"""import sys; sys.modules.update(vllm=None, compressed_tensors=None, transformers=None)
from vllm_kimi_plugin import api
print(type(api.load_moe(sys.argv[1], 1)).__name__, type(api.load_linear(sys.argv[1], {DENSE!r})).__name__)"""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-c", script, checkpoints("awq")[0]]
    assert subprocess.check_output(command, env=environment) == b"MoE Linear\n"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qzeros", None, "is missing"),
        ("qzeros", lambda one: one[1:].clone(), "has shape"),
        ("qweight", torch.Tensor.float, "has dtype"),
        ("scales", lambda one: one / 0, "holds a scale that is not finite"),
        ("g_idx", lambda one: one.flip(0), "reorders the columns"),
    ],
)
def test_a_bad_tensor_is_named(checkpoints, tmp_path, name, change, cause):
    def plant(_config, tensors):
        for key in (f"{EXPERT}.{name}", f"{DENSE}.{name}"):
            tensor = tensors.pop(key)
            tensors.update({key: change(tensor)} if change else {})

    folder = changed(checkpoints("gptq-zp")[0], tmp_path, plant)
    for load, argument, module in ((api.load_moe, 1, EXPERT), (api.load_linear, DENSE, DENSE)):
        with pytest.raises(api.PluginError, match=re.escape(f"{module}.{name} {cause}")):
            load(folder, argument)


def test_a_bias_is_not_dropped(checkpoints, tmp_path):
    folder = changed(checkpoints("awq")[0], tmp_path, lambda _, tensors: tensors.update({f"{DENSE}.bias": token(256)}))
    with pytest.raises(api.PluginError, match="bias is not zero"):
        api.load_linear(folder, DENSE)


def test_settings_may_be_in_a_file_of_their_own(checkpoints, tmp_path):
    def move(config, _tensors):
        (tmp_path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))

    source, x = checkpoints("gptq-zp")[0], token(128)
    layers = [api.load_linear(one, EXPERT, **EXACT) for one in (source, changed(source, tmp_path, move))]
    assert layers[0](x).equal(layers[1](x))


@pytest.mark.parametrize(
    ("dialect", "load", "argument", "cause"),
    [
        ("awq", api.load_moe, 0, "layer 0 has no experts"),
        ("awq", api.load_moe, 2, "layer must be a whole number from 0 to 1"),
        ("awq", api.load_linear, "model.layers.0.self_attn.o_proj", "not 4-bit"),
        ("awq", api.load_linear, "model.layers.0.mlp.dwon_proj", "dwon_proj.qweight is missing"),
        ("modelopt-mxfp8", api.load_moe, 1, "not 4-bit"),
    ],
)
def test_what_cannot_be_loaded_says_why(checkpoints, dialect, load, argument, cause):
    with pytest.raises(api.PluginError, match=cause):
        load(checkpoints(dialect)[0], argument)
