"""GPTQ, AWQ, AutoRound and zero points: what the tools wrote, and what is wrong with a checkpoint.

KIMI_GPTQ_PYTHON names an interpreter that has GPTQModel and AutoRound.
"""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.formats import packed
from tests.helpers.engine.checkpoints import changed
from tests.helpers.engine.engines import EXACT, PROMPT, backends, engine, served
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.demo.checkpoint import random_tensors, reference_model
from vllm_kimi_plugin.tools.demo.compare import ask

EXPERT, DENSE = "model.layers.1.mlp.experts.5.down_proj", "model.layers.0.mlp.down_proj"
PYTHON = os.environ.get("KIMI_GPTQ_PYTHON")


def _with_nan(tensor):
    return tensor.index_fill(0, torch.tensor([0]), torch.nan)


@pytest.mark.parametrize("module", [EXPERT, pytest.param(DENSE, marks=pytest.mark.slow)], ids=["expert", "dense"])
@pytest.mark.parametrize(
    ("dialect", "name", "change", "message"),
    [
        ("awq", "qzeros", None, "qzeros.* is missing"),
        ("llmc-w4a16-asym", "weight_zero_point", lambda one: one[1:].clone(), r"weight_zero_point.* has shape \(31, "),
        ("gptq-zp", "qzeros", lambda one: _with_nan(one.float()), "qzeros.* has dtype torch.float32"),
        ("gptq-zp", "scales", _with_nan, "scales.* not finite"),
        ("auto-round", "qzeros", lambda one: one ^ 0x30, "qzeros.* zero points other than 8"),
    ],
    ids=["missing", "misshapen", "floats", "nan", "not-symmetric"],
)
def test_a_bad_tensor_stops_start_up_and_is_named(checkpoints, tmp_path, module, dialect, name, change, message):
    def plant(_config, tensors):
        tensor = tensors.pop(f"{module}.{name}")
        tensors.update({f"{module}.{name}": change(tensor)} if change else {})

    layer = module.partition(".5.")[0]
    with (
        pytest.raises(PluginError, match=f"{layer}.*{message}"),
        engine(changed(checkpoints(dialect)[0], tmp_path, plant), kernels="reference"),
    ):
        pass


def test_float16_scales_stay_exact_in_a_bfloat16_model(checkpoints):
    folder = checkpoints("gptq")[0]
    with engine(folder, {"dtype": "bfloat16"}, backend="w4a16", kernels="reference") as running:
        loaded = running.model.model.layers[1].mlp.experts.routed_experts.w2_scales[5]
        assert torch.equal(loaded.T, load_file(folder / "model.safetensors")[f"{EXPERT}.scales"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dialect", "gpu", "flags", "formats"),
    [
        ("awq", "mi300x", ["-tp=2"], {"int4-zp-g64", "int4-zp-g128"}),
        ("gptq", "h100", ["-tp=2"], {"int4-fp16-g64", "int4-fp16-g128"}),
        ("llmc-w4a16-asym", "mi355x", ["-tp=2", "-ep"], {"int4-zp-g64", "int4-zp-g128"}),
    ],
)
def test_two_ranks_on_the_kernels(checkpoints, dialect, gpu, flags, formats):
    """Half of a width of 128 is half of a group, so those layers take groups of 64."""
    folder, model = checkpoints(dialect)
    with served(folder, *flags, gpu=gpu, backend="w4a16") as server:
        assert ask(server, PROMPT, new_tokens=2).gaps(model).max() < EXACT
        assert {name for _, name, _ in backends(server.choices())} == formats


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """By the tools themselves, with the attention quantized too, and with overrides for some modules."""
    source, out = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("written")
    save_file(random_tensors(source), source / "model.safetensors", {"format": "pt"})
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(packed.__file__).with_name("gptq_tools.py")
    subprocess.run([PYTHON, script, source, out], env=environment, cwd=out, check=True)
    return out


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="set KIMI_GPTQ_PYTHON")
@pytest.mark.parametrize("recipe", packed.QWEIGHT)
def test_what_the_tools_wrote(written, recipe):
    values = {f"{name}.weight": value for name, value in load_file(written / f"{recipe}.safetensors").items()}
    stored = load_file(written / recipe / "model.safetensors")
    model = reference_model({name: one for name, one in stored.items() if name.endswith((".weight", "bias"))} | values)
    with engine(written / recipe, backend="w4a16", kernels="reference") as running:
        assert running.ask().gaps(model).max() < EXACT
        assert {(kind, name) for kind, _, name in backends(running.choices())} == {
            ("MoE experts", "w4a16"),
            ("linear layers", "w4a16"),
        }
