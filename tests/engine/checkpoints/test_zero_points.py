"""GPTQ, AWQ, AutoRound and zero points: what the tools wrote, and what is wrong with a checkpoint.

KIMI_GPTQ_PYTHON names an interpreter that has GPTQModel and AutoRound.
"""

from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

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


def test_experts_may_have_biases_of_zero_and_no_other(checkpoints, tmp_path):
    def with_bias(value):
        def plant(_config, tensors):
            tensors[f"{EXPERT}.bias"] = torch.full((256,), value)

        return changed(folder, tmp_path / str(value), plant)

    folder, model = checkpoints("gptq")
    with engine(with_bias(0.0), backend="w4a16", kernels="reference") as running:
        assert running.ask().gaps(model).max() < EXACT
    with pytest.raises(PluginError, match="bias of expert 5 is not zero"), engine(with_bias(1.0), kernels="reference"):
        pass


def test_a_quantized_head(checkpoints, tmp_path):
    folder, model = checkpoints("gptq-zp")
    head, model = (
        packed.sized(packed.load("gptq-zp")[1][0], 256, 256, torch.Generator().manual_seed(0)),
        deepcopy(model),
    )
    model.lm_head.weight.data = head.pop("value")

    def plant(config, tensors):
        config["quantization_config"]["lm_head"] = True
        del tensors["lm_head.weight"]
        tensors.update({f"lm_head.{name}": tensor for name, tensor in head.items()})

    with engine(changed(folder, tmp_path, plant), backend="w4a16", kernels="reference") as running:
        assert running.ask().gaps(model).max() < EXACT


def test_mla_decodes_with_exact_matrices_on_adaptive(tiny):
    checkpoint = tiny("int4", r"(_proj|_proj_with_mqa)\.weight$")
    with engine(checkpoint.folder, backend="adaptive", kernels="reference") as running:
        assert running.ask().gaps(checkpoint.model).max() < EXACT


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
    run_tool("gptq", Path(packed.__file__).with_name("gptq_tools.py"), source, out, folder=out)
    return out


@pytest.mark.slow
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


def test_gptq_experts_that_the_files_leave_in_16_bits_stay_with_vllm(dry_run):
    from vllm.model_executor.layers.quantization import get_quantization_config

    listed = {"modules_in_block_to_quantize": [EXPERT]}
    config = get_quantization_config("gptq").from_config(packed.load("gptq")[0] | listed)
    names = {f"ckpt_{part}_proj_name": f"{part}_proj" for part in ("gate", "up", "down")}
    layer = SimpleNamespace(global_num_experts=8, **names)
    schemes = [config.experts_scheme(layer, f"model.layers.{index}.mlp.experts") for index in (1, 2)]
    assert [scheme and scheme.name for scheme in schemes] == ["int4-fp16-g128", None]
