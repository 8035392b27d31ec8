"""The engine asks vLLM for its kernel, logs what was built, and moves on from a choice that vLLM refuses."""

import sys
from dataclasses import replace
from functools import partial

import pytest

from tests.helpers.rehearsal.on_gpu_platforms import CASES, Builder
from tests.helpers.rehearsal.planted import break_flydsl, experts, rehearse_with, said
from tests.helpers.rehearsal.rules import log_faults, logged
from tests.helpers.rehearsal.stage import on_stage, rehearse
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.selection.request import AITER
from vllm_kimi_plugin.selection.stock import stock_kernel

SWITCHES = ({}, {"VLLM_BATCH_INVARIANT": "1"}, {"VLLM_STRICT_QUANT_SCHEME": "1"})


def _wrong_predictions(aiter_states):
    from vllm_kimi_plugin.integration import takeover

    builder, select, asked, wrong = Builder(), takeover.select_backend, [], []
    takeover.select_backend = lambda *arguments: asked.append(arguments[:2]) or select(*arguments)
    for variables in ({AITER: aiter, **switch} for aiter in aiter_states for switch in SWITCHES):
        for case in CASES:
            builder.outcome(*case, **variables)
            layer, deployment = asked[-1]
            if layer.stock and layer.stock != (predicted := stock_kernel(replace(layer, stock=None), deployment)):
                wrong.append(f"{case} {variables}: predicted {predicted}, vLLM picks {layer.stock}")
    return wrong, sum(bool(layer.stock) for layer, _ in asked)


@pytest.mark.parametrize("gpu", ["h200", "mi300x", "mi355x"])
def test_plan_predicts_what_vllm_answers(gpu):
    wrong, answers = on_stage(gpu, _wrong_predictions, "01" if NAMED_GPUS[gpu].arch.is_amd else "0")
    assert not wrong, "\n".join(wrong)
    assert answers > len(CASES)


def _without_humming():
    from vllm.utils import import_utils

    has_module = import_utils._has_module
    import_utils._has_module = lambda name: name != "humming" and has_module(name)


@pytest.mark.parametrize("name", ["k2-int4", "k3-mxfp4"])
def test_without_humming_the_log_names_what_vllm_builds(name, model):
    report = rehearse_with(_without_humming, "h200", model(name), "-tp", 8)
    assert not any("Humming" in kernel for _, kernel in experts(report))
    assert not list(log_faults(report))
    assert not any("humming" in choice["kernel"] for choice in logged(report))


def test_auto_replaces_the_emulation_that_a_switch_brings(model):
    stock, auto = (
        rehearse("h200", model("k2-nvfp4"), "-tp", 8, VLLM_BATCH_INVARIANT="1", VLLM_KIMI_BACKEND=backend)
        for backend in ("stock", "auto")
    )
    assert ("stock", "emulation") in {(choice["backend"], choice["kernel"]) for choice in logged(stock)}
    assert not [*log_faults(stock), *log_faults(auto)]
    assert "emulation" not in {choice["kernel"] for choice in logged(auto)}
    ours = [choice for choice in logged(auto) if choice["kernel"] == "plugin"]
    assert {(one["backend"], one["why"].rpartition("; ")[2]) for one in ours} == {
        ("adaptive", "exact at every batch size")
    }
    assert not [line for line in said(auto, "lowers precision") if "adaptive" in line]


def _log_fallbacks():
    from vllm_kimi_plugin.integration import decisions

    def announce(*arguments, real=decisions.announce, **named):
        real(*arguments, **named)
        marked = [sample["backend"] for sample in decisions.gauges()["fallback"] if sample["value"]]
        decisions.logger.info("vllm-kimi: fallbacks so far: %s", marked)

    decisions.announce = announce


@pytest.mark.parametrize("layout", ["-dp 2", "-dp 4 -ep"])
def test_only_the_layers_that_aiter_refuses_move_on(layout, model):
    """It takes no hash routing with data parallelism."""
    report = rehearse_with(_log_fallbacks, "mi300x", model("v4-mxfp4"), *layout.split())
    assert {backend for backend, _ in experts(report)} == {"adaptive", "stock"}
    assert said(report, "vLLM refused aiter")
    assert not list(log_faults(report))
    assert said(report, "fallbacks so far")[-1].endswith("['adaptive']")


@pytest.mark.parametrize("error", ["AssertionError", "ImportError", "AttributeError"])
def test_a_steered_choice_that_raises_moves_on(error, model):
    report = rehearse_with(partial(break_flydsl, error), "mi355x", model("k2-int4"), "-tp", 8)
    assert experts(report) == {("adaptive", "plugin")}
    assert said(report, f"vLLM refused flydsl: {error}: planted")


def test_a_named_kernel_that_raises_is_an_error(model):
    plant = partial(break_flydsl, "ValueError")
    report = rehearse_with(plant, "mi300x", model("k2-int4"), "-tp", 8, "--moe-backend=flydsl")
    assert "--moe-backend=flydsl cannot be met for the int4 MoE experts: ValueError: planted" in report.error


def _tools_that_a_worker_imports(folder):
    """The pretended GPU is itself a tool. So those are forgotten once it stands, and any later import shows."""
    from vllm_kimi_plugin.tools.rehearsal.run import rehearse_here

    def tools():
        return [name for name in sys.modules if name.startswith(("vllm_kimi_plugin.tools", "vllm_kimi_plugin.cli"))]

    kept = [sys.modules.pop(name) for name in tools()]
    report = rehearse_here("mi300x", [str(folder), "-tp=8"], folder)
    return experts(report), tools(), len(kept)


def test_a_worker_imports_no_tool(model):
    """tests/test_imports.py holds the import statements of the serving code to the same."""
    built, imported, forgotten = on_stage("mi300x", _tools_that_a_worker_imports, model("k2-int4"))
    assert (built, imported, forgotten > 0) == ({("adaptive", "plugin")}, [], True)
