"""A 4-bit layer on a slow kernel of vLLM's is never silent, and reinforcement learning's flags do not put it there."""

import json

import pytest

from tests.helpers.rehearsal.configs import files_of, write
from tests.helpers.rehearsal.planted import experts, said
from tests.helpers.rehearsal.stage import on_stage, rehearse
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.rehearsal.process import rehearse_in_fork


def transfer(backend):
    return f"--weight-transfer-config={json.dumps({'backend': backend})}"


def _with_gauges(gpu, arguments):
    report = rehearse_in_fork(gpu, arguments)
    assert report.starts, report.traceback
    from vllm_kimi_plugin.integration.decisions import gauges

    return report, {
        one["kind"]: one["value"] for one in gauges()["fallback"] if one["format"] in ("int4", "nvfp4", "mxfp4")
    }


@pytest.mark.parametrize(
    ("name", "flags", "variables", "named"),
    [
        ("k2-nvfp4", [transfer("sparse_nccl")], {}, "nccl or ipc backend in --weight-transfer-config"),
        ("k3-mxfp4", [], {"VLLM_RELOAD_MODE": "direct"}, "Unset VLLM_RELOAD_MODE"),
        ("k2-int4", ["--load-format=sharded_state"], {}, "without --load-format=sharded_state"),
        (
            "k2-int4",
            ["--moe-backend=triton"],
            {},
            "Leave out --moe-backend=triton. Without --moe-backend=triton, `auto`",
        ),
        ("k2-nvfp4", [], {"VLLM_STRICT_QUANT_SCHEME": "1"}, "Unset VLLM_STRICT_QUANT_SCHEME"),
        ("k2-nvfp4", [], {"VLLM_NVFP4_GEMM_BACKEND": "emulation"}, "Unset VLLM_NVFP4_GEMM_BACKEND"),
    ],
)
def test_one_warning_names_the_cause_and_the_way_out(name, flags, variables, named, model):
    report, fallback = on_stage("mi300x", _with_gauges, "mi300x", [str(model(name)), "-tp=8", *flags], **variables)
    assert {backend for backend, _ in experts(report)} == {"stock"}
    [warning] = [line for line in report.warnings if "run on vLLM's slow" in line]
    assert named in warning
    assert set(fallback.values()) == {1}


def test_a_field_of_the_checkpoint_is_named(tmp_path):
    config = files_of("k2-int4")["config.json"]
    config["text_config"]["num_hidden_layers"] = 2
    config["text_config"]["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = 256
    report = rehearse("mi300x", write(tmp_path / "model", {"config.json": config}), "-tp=8")
    [warning] = said(report, "run on vLLM's slow generic kernel")
    assert "256" in warning


def test_asking_for_stock_is_no_downgrade(model):
    arguments = [str(model("k2-int4")), "-tp=8"]
    report, fallback = on_stage("mi300x", _with_gauges, "mi300x", arguments, VLLM_KIMI_BACKEND="stock")
    assert (report.warnings, fallback) == ([], {"MoE experts": 0})


def test_a_recipes_moe_backend_gets_one_line(model):
    report, fallback = on_stage("h200", _with_gauges, "h200", [str(model("k3-mxfp4")), "-tp=8", "--moe-backend=marlin"])
    line = "vllm-kimi: Without --moe-backend=marlin, `auto` would run the mxfp4 MoE experts on humming-fp8."
    assert (said(report, "would run"), report.warnings, fallback) == ([line], [], {"MoE experts": 0})


def _routes_can_be_captured(gpu, arguments):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    built, initialize = [], RoutedExperts.__init__
    RoutedExperts.__init__ = lambda layer, *others, **named: initialize(layer, *others, **named) or built.append(layer)
    return *_with_gauges(gpu, arguments), not any(layer.quant_method.is_monolithic for layer in built)


@pytest.mark.parametrize("name", ["k2-int4", "k2-nvfp4", "k3-mxfp4", "v4-mxfp4"])
@pytest.mark.parametrize("gpu", ["mi300x", *(pytest.param(one, marks=pytest.mark.slow) for one in ("h200", "mi355x"))])
def test_rollouts_keep_a_fast_kernel(gpu, name, model):
    arguments = [str(model(name)), "-tp=8", *["--kv-cache-dtype=fp8"] * name.startswith("v4")]
    flags = [transfer("nccl"), "--enable-sleep-mode", "--enable-return-routed-experts"]
    report, fallback, captures = on_stage(gpu, _routes_can_be_captured, gpu, [*arguments, *flags])
    expected = {("adaptive", "plugin")} if gpu == "mi300x" else experts(rehearse(gpu, *arguments))
    assert (experts(report), set(fallback.values()), captures) == (expected, {0}, True)


def _reloaded(arguments):
    from vllm.v1.worker.gpu_worker import Worker

    report = rehearse_in_fork("mi300x", arguments)
    with pytest.raises(PluginError) as refusal:
        Worker.reload_weights(None)
    return experts(report), str(refusal.value)


def test_v4_on_gfx942_leaves_aiter_for_updates_or_refuses_them(model):
    arguments = [str(model("v4-mxfp4")), "-tp=8", "--kv-cache-dtype=fp8"]
    built, refusal = on_stage("mi300x", _reloaded, arguments)
    assert built == {("stock", "AiterW4A16ExpertsMonolithic")}
    assert "--enable-sleep-mode or --weight-transfer-config" in refusal
    for flag in ("--enable-sleep-mode", transfer("nccl"), "--enable-return-routed-experts"):
        assert experts(rehearse("mi300x", *arguments, flag)) == {("adaptive", "plugin")}
