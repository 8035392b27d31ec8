"""What the engine's layers get, and why."""

import json
import pickle
import shutil

import pytest
import torch

from tests.helpers.engine.engines import EXACT, backends, engine, quantized_layers
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.kernels.launch.steps import Call, submit
from vllm_kimi_plugin.kernels.moe import layer as moe


@pytest.mark.parametrize(("number_format", "gpu"), [("nvfp4", "mi300x"), ("int4", "h100"), ("mxfp4", "mi300x")])
def test_w4a16_is_exact_and_keeps_one_copy(tiny, number_format, gpu):
    checkpoint = tiny(number_format)
    with engine(checkpoint.folder, gpu=gpu, backend="w4a16") as running:
        assert running.ask().gaps(checkpoint.model).max() < EXACT
        layers = quantized_layers(running.model)
        config = pickle.loads(pickle.dumps(running.llm.llm_engine.vllm_config.quant_config))
    assert (type(config).__name__, config.get_name()) == ("KimiCompressedTensorsConfig", "compressed-tensors")
    assert len(layers) == 5
    held = sum(p.numel() * p.element_size() for layer in layers for p in layer.parameters() if p.dim() > 1)
    stored = sum(tensor.nbytes for parts in checkpoint.packed.values() for tensor in parts.values())
    # A scale for each row weighs more at these widths, and INT4's group scales are float32 here.
    assert stored < held < 1.17 * stored


def test_quantized_attention(tiny):
    checkpoint = tiny("nvfp4", r"_proj(_with_mqa)?\.weight$")
    with engine(checkpoint.folder, backend="w4a16", kernels="reference") as running:
        assert running.ask().gaps(checkpoint.model).max() < EXACT
        assert len(quantized_layers(running.model)) > 5


def test_the_nvfp4_variable_wins_and_keys_the_compile_cache(tiny):
    from vllm import envs

    factors = []
    for value, backend in (("w4a16", "w4a16"), ("marlin", "stock")):
        with engine(
            tiny("nvfp4").folder, backend="w4a8", kernels="reference", VLLM_NVFP4_GEMM_BACKEND=value
        ) as running:
            assert {choice["backend"] for choice in running.choices()} == {backend}
            factors.append(envs.compile_factors())
    for name in ("VLLM_NVFP4_GEMM_BACKEND", "VLLM_KIMI_RESOLVED"):
        assert factors[0][name] != factors[1][name]


def test_other_groups_are_an_error_if_our_backend_was_named(tiny, tmp_path):
    folder = shutil.copytree(tiny("int4").folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = 16
    (folder / "config.json").write_text(json.dumps(config))
    with (
        pytest.raises(PluginError, match=r"VLLM_KIMI_BACKEND=w4a8 cannot be met.*group_size=16"),
        engine(folder, backend="w4a8"),
    ):
        pass


@pytest.fixture
def break_experts(monkeypatch):
    """Plant a fault in the fast MoE kernels, or in both variants."""

    def plant(portable_too, fault):
        def faulty(out, *arguments, real=moe.moe):
            real(out, *arguments)
            if portable_too or not arguments[-2].portable:
                submit(Call(fault, (out,)))

        monkeypatch.setattr(moe, "moe", faulty)

    return plant


def does_not_compile(_out):
    raise RuntimeError("ptxas failed")


def fallbacks(running):
    return backends(sample for sample in running.gauges()["fallback"] if sample["value"])


def test_a_mismatch_moves_to_the_portable_variant(tiny, break_experts):
    break_experts(False, torch.Tensor.neg_)
    with engine(tiny("mxfp4").folder) as running:
        assert "WARNING vllm-kimi: the mxfp4/adaptive/gfx942/fast kernels for MoE experts FAILED" in running.log()
        layouts = [layer.quant_method.kernel.layout for layer in quantized_layers(running.model)]
        assert fallbacks(running) == {("MoE experts", "mxfp4", "adaptive")}
    assert sum(layout.portable for layout in layouts) == 1


def test_two_failures_move_to_stock(tiny, break_experts):
    break_experts(True, does_not_compile)
    with engine(tiny("mxfp4").folder) as running:
        assert running.log().count("ptxas failed") == 2
        assert backends(running.choices()) == {
            ("MoE experts", "mxfp4", "stock"),
            ("linear layers", "mxfp4", "adaptive"),
        }
        assert fallbacks(running) == {("MoE experts", "mxfp4", "stock")}
        assert backends(running.gauges()["self_check_error"]) == {("linear layers", "mxfp4", "adaptive")}


def test_a_failure_stops_start_up_if_the_backend_was_named(tiny, break_experts):
    break_experts(False, torch.Tensor.neg_)
    with pytest.raises(PluginError, match="FAILED THEIR SELF-CHECK"), engine(tiny("mxfp4").folder, backend="w4a8"):
        pass


def test_a_failure_stops_start_up_if_the_self_check_is_strict(tiny, break_experts):
    break_experts(False, torch.Tensor.neg_)
    with (
        pytest.raises(PluginError, match=r"strict allows no fallback.*FAILED THEIR SELF-CHECK"),
        engine(tiny("mxfp4").folder, VLLM_KIMI_SELF_CHECK="strict"),
    ):
        pass


def test_auto_is_exact_if_precision_says_so(tiny):
    checkpoint = tiny("nvfp4")
    with engine(checkpoint.folder, kernels="reference", VLLM_KIMI_PRECISION="exact") as running:
        assert running.ask("ab").gaps(checkpoint.model).max() < EXACT
        assert {choice["backend"] for choice in running.choices()} == {"w4a16"}
        assert "WARNING" not in running.log()
