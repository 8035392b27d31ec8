"""`plan`'s model of speed: against the published measurements, and in the command."""

import math
import re
import shlex

import pytest

from benchmarks import speed_fit
from tests.helpers.models.configs import MODELS
from tests.helpers.rehearsal.configs import write
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.tools.planner import speed

K2 = "k2-int4"
EACH, ALL = "estimated_tokens_per_second_per_user", "estimated_tokens_per_second"


def test_no_published_server_without_a_draft_beats_the_ceiling():
    points = [point for point in speed_fit.points() if point.row["kind"] != "draft"]
    assert len(points) == 44
    assert [point.row for point in points if point.seconds < speed.ceiling_seconds(point.floors)] == []


@pytest.mark.parametrize(("is_amd", "calibration"), [(True, speed.AMD), (False, speed.NVIDIA)], ids=["amd", "nvidia"])
def test_the_constants_and_their_errors_are_the_fits(is_amd, calibration):
    efficiency, errors = speed_fit.fit(is_amd)
    assert efficiency == pytest.approx(calibration.efficiency)
    assert (round(min(errors), 2), round(max(errors), 2)) == calibration.error
    assert not is_amd or 0.5 < min(errors) < max(errors) < 2
    rows = [point.row for point in speed_fit.points() if point.row["kind"] == "tuned"]
    rows = [row for row in rows if NAMED_GPUS[row["gpu"]].arch.is_amd == is_amd]
    assert {row["gpu"] for row in rows} == set(calibration.gpus)
    assert max(int(row["users"]) for row in rows) == calibration.most_users


@pytest.mark.parametrize(
    ("model", "options", "published"),
    [
        (K2, "--gpu=mi325x -tp 8 --input-len=10240 --output-len=512 --max-concurrency=40", 607),
        (K2, "--gpu=h200 -tp 8 --input-len=7373 --output-len=922 --max-concurrency=16 --backend=stock", 709),
        ("k3-mxfp4", "--gpu=mi355x -tp 8 --input-len=1024 --output-len=128 --max-concurrency=8", 295),
    ],
)
def test_the_command_comes_near_published_servers(plan, model, options, published):
    found = plan(model, options)["speed"]
    assert found[ALL] == pytest.approx(published, rel=0.25)
    assert (found["ceiling_tokens_per_second"] > 2 * published, found["extrapolates_to"]) == (True, [])


def test_one_users_ceiling_is_the_time_to_read_the_weights(plan):
    found = plan(K2, "--gpu=h200 -tp 8 --input-len=1 --output-len=64 --max-concurrency=1")["speed"]
    read = plan(K2, "--gpu=h200 -tp 8 --fp8-dense")["fp8_dense"]["read_bytes_per_token_without"]
    assert found["ceiling_tokens_per_second"] == pytest.approx(4.8e12 / read, rel=0.03)


@pytest.mark.parametrize("gpu", NAMED_GPUS)
@pytest.mark.parametrize("model", [K2, "k3-mxfp4", "v3.2", "v4-mxfp4"])
def test_more_load_slows_each_user_and_the_ceiling_stays_above(plan, model, gpu):
    layout = "--gpus=32" if model == "k3-mxfp4" else "--gpus=16"
    loads = "--max-concurrency=1", "--max-concurrency=64", "--max-concurrency=64 --cached-len=32K"
    alone, busy, long = speeds = [plan(model, f"--gpu={gpu} {layout} {load}")["speed"] for load in loads]
    assert alone[EACH] > busy[EACH] > long[EACH] > 0
    assert alone[ALL] < busy[ALL] == pytest.approx(64 * busy[EACH])
    for one in speeds:
        assert one["ceiling_tokens_per_second"] > one[ALL]
        assert one["estimated_seconds_to_first_token"] > one["ceiling_seconds_to_first_token"] > 0
    assert "a cached prefix" in long["extrapolates_to"]


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ("--gpu=mi325x -tp 8 --max-concurrency=1", "latency"),
        ("--gpu=mi325x -tp 4 --input-len=128 --output-len=1K --max-concurrency=128", "experts"),
        ("--gpu=mi325x -tp 8 --cached-len=200K --input-len=128 --max-concurrency=64", "attention"),
        ("--gpu=mi325x -tp 4 --input-len=4K --output-len=1 --max-concurrency=8", "dense weights"),
    ],
)
def test_what_limits_it(plan, options, limit):
    assert plan(K2, options)["speed"]["limited_by"] == limit


def test_a_cached_prefix_is_not_computed_and_is_stored_once(plan):
    loads = "--cached-len=60K --input-len=4K", "--input-len=64K"
    cached, fresh = (plan(K2, f"--gpu=mi325x -tp 8 --max-concurrency=200 {load}") for load in loads)
    assert cached["speed"]["estimated_seconds_to_first_token"] < fresh["speed"]["estimated_seconds_to_first_token"] / 5
    assert (cached["speed"]["running_requests"], cached["warnings"][1:]) == (200, [])
    running = fresh["speed"]["running_requests"]
    assert running == fresh["kv_cache_tokens"] // (64 * 1024 + 256)
    assert f"{200 - running} wait in a queue" in fresh["warnings"][-1]


def test_engines_and_stages_share_out_the_users(plan):
    one = plan(K2, "--gpu=mi325x -tp 8 --max-concurrency=32")["speed"][ALL]
    assert plan(K2, "--gpu=mi325x -tp 8 -pp 2 --max-concurrency=64")["speed"][ALL] == pytest.approx(2 * one)
    shared = plan(K2, "--gpu=mi325x -tp 8 -dp 2 -ep --max-concurrency=64")["speed"]
    assert 1.5 * one < shared[ALL] < 3 * one
    assert {"data parallelism", "several nodes"} < set(shared["extrapolates_to"])


def test_a_fleet_that_is_too_slow_is_warned_of_at_the_top(plan):
    options = "--gpu=mi325x --users=1000 --max-model-len=8K"
    found, lines = plan(K2, options), plan(K2, options, as_json=False).splitlines()
    assert (found["total_gpus"], found["speed"]) == (4, found["fleets"][0]["speed"])
    assert found["speed"][EACH] < 2
    assert lines[1].startswith("WARNING: TOO SLOW TO USE")
    assert "This is a model" in "\n".join(lines)
    assert plan(K2, "--gpu=mi325x --users=10 --max-model-len=8K")["warnings"] == []


@pytest.mark.parametrize(
    ("model", "gpu"), [(K2, "mi325x"), ("k3-mxfp4", "h200"), ("k3-mxfp4", "mi325x"), ("v4-mxfp4", "mi300x")]
)
def test_the_fewest_gpus_that_reach_a_speed(plan, model, gpu):
    load = f"--gpu={gpu} --input-len=2K --output-len=512"
    found = plan(model, f"{load} --users=1000 --min-tokens-per-second=20")
    assert (found["max_model_len"], found["expert_parallel"]) == (2560, False)
    assert found["warnings"] == [
        "This server refuses requests of over 2,560 tokens. Give --max-model-len for your longest."
    ]
    assert all(fleet["speed"][EACH] >= 20 and fleet["total_gpus"] >= found["total_gpus"] for fleet in found["fleets"])
    # Speed alone is no reason for an option that rounds, or for another layout.
    assert not re.search("kv-cache-dtype|batched-tokens|decode-context", found["command"])
    crowded = math.ceil(1000 / (found["replicas"] - 1))
    assert plan(model, f"{load} --gpus={found['gpus']} --max-concurrency={crowded}")["speed"][EACH] < 20
    assert plan(model, f"{load} --users=1000")["total_gpus"] < found["total_gpus"]


def test_a_speed_without_users_is_for_the_concurrency_which_otherwise_limits_a_replica(plan):
    found = plan(K2, "--gpu=mi325x --max-concurrency=300 --min-tokens-per-second=30")
    assert (found["users"], found["speed"][EACH] >= 30, found["replicas"] > 1) == (300, True, True)
    assert plan(K2, "--gpu=mi325x --users=300 --min-tokens-per-second=30")["speed"] == found["speed"]
    assert plan(K2, "--gpu=mi325x --users=300 --max-concurrency=100 --input-len=1K")["replicas"] == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--min-tokens-per-second=500", "no fleet is estimated to give each user 500 tokens a second. Alone on TP 8"),
        ("--max-model-len=4K --input-len=4K", "4096 input and 256 output tokens is longer than --max-model-len 4096"),
        ("--min-tokens-per-second=20 --backend=stock", "the estimate is for tuned ones"),
        ("--min-tokens-per-second=20 --backend=stock", "cannot be used on TP 8: the experts would run on vLLM's"),
        ("--cached-len=1M", "longer than this model's"),
    ],
)
def test_a_demand_that_cannot_be_met(plan, options, cause):
    assert cause in plan(K2, f"--gpu=mi325x {options}", fails=True)


def test_a_layout_on_a_generic_kernel_costs_only_itself(plan):
    found = plan(K2, "--gpu=mi355x --backend=stock --users=1000 --input-len=2K --min-tokens-per-second=20")
    assert (found["moe_kernel"], found["speed"][EACH] >= 20) == ("flydsl", True)


def test_a_model_that_does_not_fit_has_no_speed(plan):
    assert plan("k3-mxfp4", "--gpu=h200 --gpus=8")["speed"] is None


def test_it_says_where_the_estimate_does_not_hold(plan):
    assert "TOO HIGH: the experts would run on vLLM's triton" in plan(K2, "--gpu=mi325x --backend=stock")["warnings"][0]
    assert "a draft" in plan(K2, "--gpu=mi325x --speculative")["speed"]["extrapolates_to"][0]


@pytest.mark.parametrize(
    ("model", "options", "offered"),
    [
        (K2, "--gpu=mi325x -tp 8", "decode-context kv-cache-dtype QUICK offloading speculative"),
        (K2, "--gpu=h200 -tp 8 --kv-cache-dtype=auto -dcp 8 --speculative", "offloading"),
        (K2, "--gpu=h100 -tp 8 -pp 2", "decode-context kv-cache-dtype offloading"),
        ("k3-mxfp4", "--gpu=h200", "decode-context offloading speculative"),
        ("v4-mxfp4", "--gpu=mi300x -tp 1 --max-model-len=128K", "batched-tokens offloading speculative"),
        # The draft's weights would leave no room for such a request.
        ("v4-mxfp4", "--gpu=mi300x -tp 1 --max-model-len=128K --gpu-memory-utilization=0.86", "batched offloading"),
    ],
)
def test_switches_are_offered_where_their_own_plan_holds(plan, model, options, offered):
    switches = plan(model, options)["switches"]
    assert [word in one["add"] for word, one in zip(offered.split(), switches, strict=True)] == [True] * len(switches)
    for one in switches:
        assert one["accuracy_cost"]
        assert one["published_effect"] or "offloading" in one["add"]
        if "times the KV cache" in one["purpose"]:
            ratio = plan(model, f"{options} {one['add']}")["kv_cache_tokens"] / plan(model, options)["kv_cache_tokens"]
            assert one["purpose"].startswith(f"{ratio:.1f} times")


def test_the_model_has_the_name_that_the_user_gave(cli, tmp_path):
    path = write(tmp_path, {"my k2.5.json": MODELS[K2]}) / "my k2.5.json"
    found = cli("plan", path, "--gpu=h200")
    assert (found["name"], shlex.split(found["command"])[2]) == (str(path), str(path))
    assert "is only a config" in found["notes"][0]
    assert cli("plan", path, "--gpu=h200", as_json=False).startswith(f"{path} fits")
