"""INT4 in groups of 64 and 128, as llm-compressor's presets have it.

KIMI_LLMCOMPRESSOR_PYTHON names an interpreter that has that tool.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.formats import packed
from tests.helpers.engine.checkpoints import changed
from tests.helpers.engine.engines import EXACT, PROMPT, backends, engine, served
from tests.helpers.quantizers import run_tool
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.demo.checkpoint import random_tensors, reference_model
from vllm_kimi_plugin.tools.demo.compare import ask

EXPERT, DENSE = "model.layers.1.mlp.experts.5.down_proj", "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("module", [EXPERT, pytest.param(DENSE, marks=pytest.mark.slow)], ids=["expert", "dense"])
@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("weight_g_idx", lambda scales: torch.zeros(128 * scales.shape[1]).int(), "weight_g_idx"),
        # What vLLM's CUTLASS kernel makes of the scales.
        ("weight_chan_scale", lambda scales: scales[:, :1].float(), "weight_chan_scale"),
        ("weight_scale", lambda scales: scales.to(torch.float8_e4m3fn), "has dtype torch.float8_e4m3fn"),
        ("weight_scale", lambda scales: scales.repeat(1, 4), r"has shape \(256, [48]\).*needs \(256, [12]\)"),
    ],
    ids=["activation-order", "channel-scales", "fp8-scales", "groups-of-32"],
)
def test_tensors_that_the_config_does_not_tell_of_stop_start_up(checkpoints, tmp_path, module, name, make, message):
    def plant(_config, tensors):
        tensors[f"{module}.{name}"] = make(tensors[f"{module}.weight_scale"])

    folder = changed(checkpoints("llmc-w4afp8-packed")[0], tmp_path, plant)
    with pytest.raises((KeyError, PluginError), match=message), engine(folder, kernels="reference"):
        pass


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """By the tool itself, with the attention quantized too."""
    source, out = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("written")
    tensors = random_tensors(source)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    run_tool("llmcompressor", Path(packed.__file__).with_name("llm_compressor.py"), source, out, folder=out)

    def checkpoint(recipe):
        values = {f"{name}.weight": value for name, value in load_file(out / f"{recipe}.safetensors").items()}
        assert values.keys() == {name for name in tensors if "_proj" in name}
        return out / recipe, reference_model(tensors | values)

    return checkpoint


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [name.removeprefix("llmc-") for name in packed.LLM_COMPRESSOR])
def test_what_the_tool_wrote(written, recipe):
    folder, model = written(recipe)
    with engine(folder, backend="w4a16", kernels="reference") as running:
        assert running.ask().gaps(model).max() < EXACT
        name = "int4-zp-g128" if recipe.endswith("asym") else "int4"
        assert backends(running.choices()) == {("MoE experts", name, "w4a16"), ("linear layers", name, "w4a16")}


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "gpu"), [("w4a16", "mi300x"), ("w4afp8", "h100")])
def test_two_ranks_serve_it_with_half_a_group_each(written, recipe, gpu):
    """vLLM gets MLA's weights back by multiplying an identity matrix, which takes the interpreter many minutes."""
    folder, model = written(recipe)
    with served(folder, "--tensor-parallel-size=2", gpu=gpu, backend="w4a16", kernels="reference") as server:
        assert ask(server, PROMPT, new_tokens=2).gaps(model).max() < EXACT
        assert {choice["kernel"] for choice in server.choices()} == {"plugin"}
