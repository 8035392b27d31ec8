"""`plan`'s commands start in vLLM's GPU classes, and its capacity is that of vLLM's KV planner.

A test has many cases, because a process pays for importing vLLM once for each architecture.
"""

import itertools
import re
import shlex
from contextlib import nullcontext

import pytest

from tests.helpers.data import real_configs
from tests.helpers.models.configs import checkpoint
from tests.helpers.plans import faults_of, rehearse_command
from tests.helpers.rehearsal.rules import built_kernels
from tests.helpers.rehearsal.stage import rehearse
from vllm_kimi_plugin.tools.planner import sources

TP, DP, DCP = (f"--{name}-parallel-size" for name in ("tensor", "data", "decode-context"))
EP, LENGTH, BATCH, FP8 = (
    "--enable-expert-parallel",
    "--max-model-len",
    "--max-num-batched-tokens",
    "--kv-cache-dtype=fp8",
)

CASES = {
    "h200": [
        ("k2-int4", f"--users=1000 {LENGTH}=256K"),
        ("k3-mxfp4", f"{TP}=8 {DP}=4 {EP} {LENGTH}=32K --speculative"),
        ("v3.2", f"--gpus=8 {DCP}=4 {FP8} --speculative"),
        ("v4-mxfp4", f"--gpus=4 {TP}=2 {LENGTH}=1M --speculative"),
    ],
    "mi325x": [
        ("k2-nvfp4", f"--gpus=4 {LENGTH}=100k"),
        ("k3-mxfp4", f"--gpus=8 {DCP}=8 {FP8} {LENGTH}=256K --fp8-dense"),
        ("v4-mxfp4", "--gpus=1 --gpu-memory-utilization=0.64"),
        ("v4-dspark", f"--users=100 {LENGTH}=256K --speculative"),
    ],
}
SLOW_CASES = {
    "h200": [
        ("k2-int4", f"--gpus=8 {DCP}=8 --speculative --fp8-dense"),
        ("k3-mxfp4", f"{LENGTH}=128K --gpu-memory-utilization=0.8"),
        ("v4-nvfp4", f"{TP}=2 {DP}=4 {EP} {LENGTH}=4096 --max-num-seqs=64"),
    ],
    "mi325x": [("k3-mxfp4", f"--gpus=8 {LENGTH}=8K --speculative"), ("v3.2", f"--users=200 {LENGTH}=64K")],
    "mi350x": [("v4-mxfp4", f"--gpus=1 {LENGTH}=256K"), ("k3-mxfp4", f"--gpus=8 {LENGTH}=4K")],
}


@pytest.fixture
def plan(cli, tmp_path):
    def run(gpu, model, options="", short=False, **how):
        return cli("plan", checkpoint(model, tmp_path, short), f"--gpu={gpu}", *options.split(), **how)

    return run


@pytest.fixture
def quick_rehearsals(monkeypatch):
    """In forks of the tests' own stage, in place of a new process. Lists the commands that were tried."""
    tried = []

    def rehearsals(gpu, variables):
        return nullcontext(lambda arguments: tried.append(arguments) or rehearse(gpu, *arguments, **variables))

    monkeypatch.setattr(sources, "rehearsals", rehearsals)
    return tried


@pytest.mark.parametrize(
    ("gpu", "cases"), [*CASES.items(), *(pytest.param(*pair, marks=pytest.mark.slow) for pair in SLOW_CASES.items())]
)
def test_capacity_is_vllms(plan, tmp_path, gpu, cases):
    faults = [fault for model, options in cases for fault in faults_of(plan(gpu, model, options), tmp_path)]
    assert not faults, "\n".join(faults)


def test_the_comparison_catches_planted_faults(plan, tmp_path):
    good = plan("h200", "v4-mxfp4", f"--gpus=16 {DP}=2 {EP} {LENGTH}=64K", short=True)
    assert len(good["commands"]) == 2
    assert faults_of(good, tmp_path, nodes=slice(None)) == []
    assert len(faults_of({**good, "kv_cache_tokens": good["kv_cache_tokens"] * 1.03, "block_size": 16}, tmp_path)) == 2
    one_node = [good["command"].replace("--nnodes=2", "")]
    assert "16 GPUs on one node" in faults_of({**good, "commands": one_node}, tmp_path)[0]


@pytest.mark.parametrize(
    ("gpu", "model", "options", "flags"),
    [
        ("h200", "v4-mxfp4", f"--gpus=2 {DCP}=2", f"{TP}=2 {DCP}=2"),
        ("mi325x", "v3.2", f"--gpus=2 {DCP}=2", f"{TP}=2 {DCP}=2"),
        ("mi325x", "v4-dspark", f"--gpus=2 {TP}=1 {DP}=1 --speculative", "-pp 2 --spec-method dspark --spec-tokens 7"),
    ],
)
def test_vllm_refuses_what_gets_no_command(plan, tmp_path, gpu, model, options, flags):
    refused = plan(gpu, model, options, short=True)
    assert (refused["is_refused"], refused["command"]) == (True, None)
    assert re.search("DCP|pipeline parallelism", rehearse(gpu, tmp_path / model, *flags.split()).error)


@pytest.mark.parametrize("gpu", ["mi325x", "mi355x"])
def test_on_rocm_k3s_draft_needs_more_than_two_ranks(plan, tmp_path, gpu):
    narrow, wide = (
        plan(gpu, "k3-mxfp4", f"{TP}={tp} {DP}=8 {EP} {LENGTH}=32K --speculative", short=True) for tp in (2, 4)
    )
    assert (narrow["is_refused"], narrow["command"]) == (True, None)
    command = wide["commands"][0].replace(f"{TP}=4 {DP}=8", f"{TP}=2 {DP}=16")
    assert command.startswith("VLLM_ENGINE_READY_TIMEOUT_S=3600 vllm serve")
    # Otherwise the plugin would refuse it first.
    refused = rehearse_command(gpu, f"VLLM_KIMI_BACKEND=stock VLLM_ROCM_USE_AITER=1 {command}", tmp_path)
    assert "page size is not divisible" in refused.error


def test_fp8_dense_saves_what_vllm_saves(plan, tmp_path):
    plans = [plan("h200", "k3-mxfp4", f"--gpus=8 {flag}", short=True) for flag in ("", "--fp8-dense")]
    before, after = (rehearse_command("h200", one["command"], tmp_path) for one in plans)
    saved = plans[1]["fp8_dense"]["saved_bytes_per_gpu"]
    assert saved == plans[0]["weight_bytes_per_gpu"] - plans[1]["weight_bytes_per_gpu"]
    assert saved == pytest.approx(before.weight_bytes_per_gpu - after.weight_bytes_per_gpu, rel=0.01)
    assert plans[0]["fp8_dense"] is None


def test_an_unknown_family_is_rehearsed(plan, tmp_path, quick_rehearsals):
    found = plan("mi325x", "mixtral", f"--users=100 {LENGTH}=64K --gpu-memory-utilization=0.5")
    assert (found["sized_by"], found["layout"], found["replicas"]) == ("rehearsal", "TP 2", 1)
    parameters = 6 * 8192 * (8 * 3 * 65536 + 2 * 8192 + 2 * 1024) + 2 * 32000 * 8192
    assert found["weight_bytes"] == pytest.approx(2 * parameters, rel=1e-3)
    assert (found["users_per_replica"] >= 100, found["speed"]) == (True, None)
    assert faults_of(found, tmp_path) == []
    assert len(set(map(shlex.join, quick_rehearsals))) == len(quick_rehearsals)


def test_a_model_that_vllm_cannot_build(cli, tmp_path, quick_rehearsals):
    (tmp_path / "config.json").write_text('{"model_type": "no_such_model"}')
    assert "vLLM cannot build this model on h200" in cli("plan", tmp_path, "--gpu=h200", fails=True)
    assert len(quick_rehearsals) == 1


LAYOUTS = ("--gpus=8", f"--gpus=8 {DCP}=8", f"{TP}=2 {DP}=8 {EP}", f"--gpus=16 {TP}=8", f"{DP}=32 {EP}")
LOADS = (
    f"{LENGTH}=4K {BATCH}=2048",
    f"{LENGTH}=128K {FP8}",
    f"{LENGTH}=32K {BATCH}=32K --speculative",
    "--gpu-memory-utilization=0.85 --max-num-seqs=32",
)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["k2-int4", "k3-mxfp4", "v3.2", "v4-mxfp4"])
@pytest.mark.parametrize("gpu", ["h200", "mi355x"])
def test_every_layout_and_load(plan, tmp_path, gpu, model):
    # Each GPU takes every other pair, like the squares of one colour on a chessboard.
    pairs = itertools.product(enumerate(LAYOUTS), enumerate(LOADS))
    plans = [plan(gpu, model, f"{layout} {load}") for (i, layout), (j, load) in pairs if (i + j) % 2 == (gpu == "h200")]
    fitting = [one for one in plans if one["fits"]]
    faults = [fault for one in fitting for fault in faults_of(one, tmp_path, tolerance=0.05)]
    assert not faults, "\n".join(faults)
    assert len(fitting) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("model", [*real_configs(), "v4.1", "k3.1"])
def test_published_checkpoints(plan, tmp_path, quick_rehearsals, model):
    gpu = "h200" if len(model) % 2 else "mi355x"
    found = plan(gpu, model)
    if "deepseek_ref" in str(found["why_not"]):
        assert "deepseek_ref" in rehearse(gpu, tmp_path / model).error
    else:
        assert faults_of(found, tmp_path, tolerance=0.05) == []


@pytest.mark.slow
def test_rehearsing_in_a_process_of_its_own(plan):
    text = plan("h20", "mixtral", as_json=False)
    assert "mixtral fits on 2 x h20 (TP 2)" in text
    assert f"{TP}=2" in text


@pytest.mark.parametrize(
    ("gpu", "model", "experts"),
    [("mi355x", "k2-int4", "flydsl"), ("h200", "k3-mxfp4", "marlin"), ("mi325x", "v4-mxfp4", "triton")],
)
def test_stock_is_what_the_recipes_command_builds(plan, tmp_path, gpu, model, experts):
    ours, stock = (plan(gpu, model, f"-tp 8 {flag}", short=True) for flag in ("", "--backend=stock"))
    report = rehearse_command(gpu, stock["command"], tmp_path)
    assert built_kernels(report, "MoE experts") == {("stock", experts)}, report.error
    assert ours["layers"][0]["stock"] == stock["moe_kernel"] == experts
    assert ours["attention"]["stock"] == stock["attention_backend"] in {layer["kernel"] for layer in report.layers}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["k2-int4", "k3-mxfp4", "v4-mxfp4"])
@pytest.mark.parametrize("gpu", ["h200", "mi325x", "mi355x"])
def test_each_switch_starts(plan, tmp_path, gpu, model):
    found = plan(gpu, model, f"--gpus={16 if (gpu, model) == ('h200', 'k3-mxfp4') else 8} {LENGTH}=64K")
    for switch in found["switches"]:
        words = found["command"], switch["add"]
        report = rehearse_command(gpu, " ".join(words[:: -1 if switch["add"][0].isalpha() else 1]), tmp_path)
        assert report.starts, f"{switch['add']}: {report.error}"
