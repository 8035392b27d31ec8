"""The load check, `bench` and `tune` reach Humming's and FlyDSL's compiled ops, and pass none that fails there."""

import pytest
import torch

from tests.helpers.rehearsal.stage import on_stage
from tests.helpers.rehearsal.vendor_ops import (
    aiter_activations_when_timing_k3,
    first_start_on_hopper,
    survey,
    updated_on_aiter,
)
from vllm_kimi_plugin.formats import INT4_FP16, INT4_ZP
from vllm_kimi_plugin.settings import DATA_DIR

# The peers, and what `auto` runs without a measurement.
CASES = {
    ("h100", "k2-int4"): (["humming", "humming-fp8"], "humming-fp8"),
    ("h100", "k3-mxfp4"): (["humming", "humming-fp8"], "humming-fp8"),
    ("mi300x", "k2-int4"): (["flydsl"], "adaptive"),
    ("mi355x", "k2-int4"): (["flydsl"], "flydsl"),
}


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, tmp_path_factory):
    (gpu_name, model), folder = request.param, tmp_path_factory.mktemp("vendor")
    found = on_stage(gpu_name, survey, gpu_name, model, folder / "model", **{DATA_DIR: str(folder)})
    return found, *CASES[request.param]


def test_the_load_check(case):
    found, peers, _ = case
    right, coarse, wrong, broken = (found["load", gain] for gain in (1, 1.2, 2, None))
    assert set(right.calls) == {torch.bfloat16 if peers == ["flydsl"] else torch.float8_e4m3fn}
    assert f"kernel={peers[-1]} " in right.log
    assert "model.experts matches its checkpoint (0." in right.log
    assert ("activations to 4 bits" in right.log, "activations to 4 bits" in coarse.log) == (False, True)
    assert "model.experts FAILED ITS SELF-CHECK" in wrong.error
    assert "matches" not in wrong.log + broken.log
    assert broken.log.splitlines()[-1].startswith("vllm-kimi: model.experts on ")
    assert broken.log.endswith("could not be checked against its checkpoint: RuntimeError('no kernel image')")


def test_an_update_is_converted_and_checked_as_the_first_load_was(case):
    updated = case[0]["update"]
    # No kernel reads these, and the test sends none.
    assert updated.changed <= {"w13_weight_shape", "w2_weight_shape"}
    assert updated.log.count("model.experts matches its checkpoint (0.") == 2
    assert set(updated.calls) == set(case[0]["load", 1].calls)


@pytest.mark.parametrize("name", ["k3-mxfp4", "v4-mxfp4"])
def test_so_is_an_update_on_aiters_mxfp4_kernels(name):
    updated = on_stage("mi355x", updated_on_aiter, name)
    assert "kernel=aiter " in updated.log
    assert updated.log.count("model.experts matches its checkpoint (0.") == 2
    assert updated.changed == set()


def test_bench(case):
    found, peers, _ = case
    [row] = found["bench", 1].out
    assert {name: peer["failure"] for name, peer in row["peers"].items()} == dict.fromkeys(peers)
    assert all(peer["us"] and peer["error"] < 0.01 for peer in row["peers"].values())
    assert len(set(found["bench", 1].calls)) == len(peers)
    for gain, failure in ((2, "% off"), (None, "no kernel image")):
        [row] = found["bench", gain].out
        assert row["speedup"] is None
        assert [name for name, peer in row["peers"].items() if not peer["us"] and failure in peer["failure"]] == peers
    assert all(f"{name} did not run" in found["bench", "text"].out for name in peers)


def test_tune(case):
    found, peers, default = case
    timed = found["tune", 1]
    [layer] = timed.out["layers"]
    assert layer["ranking"] == ["adaptive", "w4a8", *peers]
    assert (timed.status, layer["untimed"], layer["decides"]) == (0, [], True)
    assert len(set(timed.calls)) == len(peers)

    broken, resumed = found["tune", None], found["tune", "resumed"]
    [layer] = broken.out["layers"]
    assert (layer["ranking"], layer["untimed"], layer["default"], layer["decides"]) == ([], peers, default, False)
    assert all(f"{name} is out of the race at 1 tokens: RuntimeError" in broken.log for name in peers)
    assert f"Not timed: {', '.join(peers)}." in resumed.out
    assert f"`auto` stays with {default}." in resumed.out
    for run in (broken, resumed):
        assert run.status == (default in peers) == (f"{default}, which `auto` runs, could not be timed" in run.error)


def test_a_first_start(case):
    found, peers, _ = case
    right, wrong = found["first", 1], found["first", 2]
    assert right.failure is None
    assert [sorted(one) for one in right.times.values()] == [sorted([*peers, "adaptive"])] * 5
    assert len(set(right.calls)) == len(peers)
    assert wrong.times is None
    assert f"{peers[0]} failed at 1 tokens: its result is" in wrong.failure


@pytest.mark.parametrize("number_format", [INT4_ZP[64], pytest.param(INT4_FP16[128], marks=pytest.mark.slow)], ids=str)
def test_a_first_start_races_humming_on_the_checkpoints_own_format(number_format):
    seen = on_stage("h100", first_start_on_hopper, number_format)
    assert seen.failure is None
    assert [sorted(one) for one in seen.times.values()] == [["adaptive", "humming"]] * 5


@pytest.mark.parametrize(("users", "timed"), [({}, "a8w4"), ({"VLLM_ROCM_USE_AITER_MOE_SITUV2": "a4w4"}, "a4w4")])
def test_aiter_is_timed_with_the_activations_that_it_would_serve_with(users, timed):
    assert on_stage("mi355x", aiter_activations_when_timing_k3, **users) == timed
