"""What a first start would race on vLLM's GPU platforms, and what precision and strictness do to real layers."""

import os
from functools import partial

import pytest

from tests.helpers.engine.engines import engine_config
from tests.helpers.rehearsal.planted import break_flydsl, experts, new_abstract_method, rehearse_with, said
from tests.helpers.rehearsal.stage import on_stage, rehearse
from vllm_kimi_plugin.selection.aiter import SITU_ACTIVATIONS
from vllm_kimi_plugin.selection.request import AITER
from vllm_kimi_plugin.settings import MEASURE, PRECISION, SELF_CHECK, data_folder
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS


def _configure(folder, *flags, units=None, starts=1):
    """The races of each child, the last one's variables, and the fusion. Later contenders are twice as fast."""
    from vllm.v1.executor import Executor, ray_utils

    from vllm_kimi_plugin.integration.measure import race_process

    # Ray is not installed, and making a config only looks for it.
    ray_utils.assert_ray_available, Executor.get_class = lambda: None, lambda _config: Executor
    asked, environments = [], [{}]

    def race_apart(_module, races, environment, _log):
        asked.append([(race.shape, *race.names) for race in races])
        environments.append(dict(environment))
        times = {race: {1: {name: 2.0**-place for place, name in enumerate(race.names)}} for race in races}
        return race_process.Outcome(units, times)

    race_process.race_apart = race_apart
    for _ in range(starts):
        config = engine_config(folder, *flags)
    return asked, environments[-1], config.compilation_config.pass_config.fuse_allreduce_rms


def first_start(gpu, folder, *flags, units=None, starts=1, **variables):
    return on_stage(
        gpu, partial(_configure, units=units, starts=starts), folder, *flags, **{MEASURE: "on"}, **variables
    )


def test_the_workers_follow_what_the_config_measured(model):
    folder = model("k3-mxfp4")
    asked, _, _ = first_start("h200", folder, "-tp", 8, starts=2)
    assert [[race[:3] for race in races] for races in asked] == [[(WORKLOADS["k3-tp8"], "humming-fp8", "humming")]]
    assert experts(rehearse("h200", folder, "-tp", 8)) == {("adaptive", "plugin")}
    assert ("adaptive", "plugin") not in experts(rehearse("h100", folder, "-tp", 8))


def test_a_card_with_other_units_than_its_name_says_is_measured_once(model):
    assert len(first_start("h100", model("k2-int4"), "-tp", 8, units=114, starts=3)[0]) == 1
    assert [path.name.partition("-r")[0] for path in data_folder().glob("profiles/*.json")] == ["sm90-114-h100"]


def test_the_child_gets_the_servers_gpu_and_switches_and_the_fusion_follows_the_winner(model):
    flags = "-tp", 2, "--device-ids=5,6"
    asked, environment, is_fused = first_start("mi355x", model("k2-int4"), *flags, VLLM_DP_RANK="0")
    assert (asked[0][0][1], asked[0][0][-1], is_fused) == ("flydsl", "adaptive", True)
    assert [environment.get(name) for name in ("CUDA_VISIBLE_DEVICES", AITER, "VLLM_DP_RANK")] == ["5", "1", None]


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-backend=marlin", "--distributed-executor-backend=ray",
        "-dp 2 -ep --all2all-backend=deepep_low_latency", "--load-format=sharded_state",
    ],
)  # fmt: skip
def test_what_no_measurement_would_decide_is_not_measured(flags, model):
    assert first_start("h200", model("k2-int4"), *flags.split())[0] == []


def test_lora_is_not_measured(tiny):
    """vLLM has no LoRA for Kimi K2.5's wrapper."""
    assert [len(first_start("h200", tiny("int4").folder, *flags)[0]) for flags in (["--enable-lora"], [])] == [0, 1]


def _measure_by_exiting():
    from vllm_kimi_plugin.integration.measure import race_process

    race_process.race_apart = lambda *_: os._exit(1)


def test_a_rehearsal_does_not_measure(model):
    assert rehearse_with(_measure_by_exiting, "h200", model("k2-int4"), "-tp", 8).starts
    assert not data_folder().exists()


@pytest.mark.parametrize(
    ("gpu", "name", "usual", "exact"),
    [
        ("h200", "k2-int4", "humming-fp8", "kernel=humming "),
        ("h200", "k2-nvfp4", "fp8-compute", "kernel=humming "),
        ("mi355x", "k2-nvfp4", "adaptive", "backend=w4a16"),
        ("mi355x", "k3-mxfp4", "aiter", "kernel=aiter "),
        ("h200", "v4-mxfp4", None, "kernel=humming-fp8 "),
    ],
)
def test_one_warning_unless_precision_is_exact(gpu, name, usual, exact, model):
    warnings = [line for line in rehearse(gpu, model(name), "-tp", 8).warnings if "lowers precision" in line]
    assert [f"on {usual}. {PRECISION}=exact keeps" in line for line in warnings] == [True] * bool(usual)
    report = rehearse(gpu, model(name), "-tp", 8, **{PRECISION: "exact"})
    assert exact in said(report, "MoE experts: ")[0]
    assert not said(report, "lowers precision")


def test_no_warning_if_the_user_keeps_aiter_at_16_bits(model):
    report = rehearse("mi355x", model("k3-mxfp4"), "-tp", 8, **{SITU_ACTIVATIONS: "a16w4"})
    assert said(report, "kernel=aiter")
    assert not said(report, "lowers precision")


def _strictly(plant):
    """A rehearsal turns the self-check off, so this overrules it."""
    from vllm_kimi_plugin import settings

    read = settings.read_variable
    settings.read_variable = lambda name, environ: "strict" if name == SELF_CHECK else read(name, environ)
    plant()


@pytest.mark.parametrize(
    ("gpu", "plant", "cause"),
    [
        ("mi355x", partial(break_flydsl, "ImportError"), "vLLM refused flydsl"),
        ("mi300x", new_abstract_method, "run on vLLM's slow generic kernel (triton), because KimiExperts must now"),
    ],
)
def test_strict_allows_no_fallback(gpu, plant, cause, model):
    report = rehearse_with(partial(_strictly, plant), gpu, model("k2-int4"), "-tp", 8)
    assert f"{SELF_CHECK}=strict allows no fallback" in report.error
    assert cause in report.error
