"""What a measurement decides, and what precision allows. The times are made up."""

from dataclasses import replace

import pytest

from tests.helpers.fakes.quantization import CONFIGS
from tests.helpers.selection import DENSE, MOE, deployment, layer, raced
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.selection.backend import select_backend, unmeasured_choice
from vllm_kimi_plugin.selection.measured import measurements
from vllm_kimi_plugin.selection.precision import adds_rounding
from vllm_kimi_plugin.tuning.profile import Measurement, Profile

MACHINES = [("h100", False), ("mi300x", False), ("mi300x", True), ("mi355x", False), ("mi355x", True)]


def tuned(**times):
    return {("nvfp4", MOE): dict.fromkeys(TOKEN_BUCKETS, Measurement(None, times))}


def exact(*arguments, **options):
    usual = deployment(*arguments, **options)
    return replace(usual, settings=replace(usual.settings, precision="exact"))


@pytest.mark.parametrize(
    ("ours", "phase", "winner", "words"),
    [
        ((95, 95), None, "adaptive", "measured fastest on this GPU: 1.05 times as fast as humming"),
        ((96, 96), None, "humming", "not adaptive: it is only 1.04 times as fast as humming"),
        ((120, 120), None, "humming", "measured fastest on this GPU: 1.20 times as fast as adaptive"),
        ((121, 50), None, "adaptive", "1.17 times"),
        ((124, 50), None, "humming", "not adaptive: a model's layer is 11% slower than with humming at 16 tokens"),
        ((150, 50), "prefill", "adaptive", "for prefill: 2.00 times"),
        ((150, 50), "decode", "humming", "for decode: 1.50 times"),
        ((50, 150), "prefill", "humming", "for prefill: 1.50 times"),
        ((50, 150), "decode", "adaptive", "for decode: 2.00 times"),
    ],
)
def test_ours_needs_a_margin_over_a_vendors_kernel(ours, phase, winner, words):
    profile = raced("nvfp4", adaptive=ours, humming=(100, 100))
    chosen = select_backend(layer(), deployment("h200", profile=profile, phase=phase)).chosen
    assert (chosen.name, words in chosen.reason) == (winner, True), chosen.reason
    assert (chosen.speedup == 1) == (winner == "humming")


@pytest.mark.parametrize(
    ("at_one_token", "under_load", "winner"),
    [(16, 1.07, "adaptive"), (20, 1.08, "adaptive"), (30, 1.2, "humming"), (9, 1, "humming"), (6, 0.93, "humming")],
)
def test_a_few_microseconds_at_one_token_do_not_outweigh_the_speed_under_load(at_one_token, under_load, winner):
    rival = {1: 12, 16: 150, 128: 400, 1024: 550, 8192: 1500}
    times = {tokens: {"humming": us, "adaptive": us / under_load} for tokens, us in rival.items()}
    times[1]["adaptive"] = at_one_token
    profile = Profile(races={("nvfp4", MOE, "fp8"): times})
    assert select_backend(layer(), deployment("h200", profile=profile)).chosen.name == winner


@pytest.mark.parametrize(("rival", "winner"), [("triton", "adaptive"), ("flydsl", "flydsl")])
def test_the_generic_kernel_is_owed_no_margin(rival, winner):
    profile = raced("int4", adaptive=(99, 99), **{rival: (100, 100)})
    assert select_backend(layer("int4"), deployment("mi300x", True, profile=profile)).chosen.name == winner


@pytest.mark.parametrize(
    ("time", "share", "winner", "figures"),
    [
        (70, None, "fp8-compute", "1.43 times as fast as humming, with 25% less room"),
        (80, None, "humming", "1.25 times as fast as humming, with 25% less room"),
        (70, 0.6, "humming", "1.43 times as fast as humming, with 45% less room"),
        (1, 0.3, "humming", "with 100% less room"),
    ],
)
def test_fp8_compute_must_be_worth_its_cache(time, share, winner, figures):
    profile = raced("nvfp4", fp8_compute=(time, time), humming=(100, 100), adaptive=(99, 99))
    sizes = {"stored_bytes": 20, "expanded_bytes": 38, "memory_share": share}
    chosen = select_backend(layer(), deployment("h200", profile=profile, **sizes)).chosen
    assert (chosen.name, figures in chosen.reason) == (winner, True), chosen.reason


@pytest.mark.parametrize(
    ("times", "outdated", "winner", "is_known"),
    [
        ({"adaptive": 3, "humming": 2}, False, "humming", True),
        ({"adaptive": 3, "humming": 2, "marlin": 3}, True, "adaptive", False),
        ({"adaptive": 3}, False, "adaptive", False),
    ],
)
def test_tune_wins_over_a_first_start_if_it_compared_as_much(times, outdated, winner, is_known):
    profile = Profile(tuned(**times), {("nvfp4", MOE)} if outdated else set())
    assert (unmeasured_choice(layer(), deployment("h200", profile=profile)) == []) == is_known
    profile.races = raced("nvfp4", adaptive=(1, 1), humming=(2, 2)).races
    assert select_backend(layer(), deployment("h200", profile=profile)).chosen.name == winner
    assert unmeasured_choice(layer(), deployment("h200", profile=profile)) == []


def test_tuning_with_no_peer_leaves_the_race_to_a_first_start():
    profile = Profile({("int4", MOE): dict.fromkeys(TOKEN_BUCKETS, Measurement(None, {"adaptive": 1, "w4a8": 2}))})
    machine = deployment("mi300x", profile=profile)
    assert profile.ranking("int4", MOE) == []
    assert "measured" not in select_backend(layer("int4"), machine).chosen.reason
    assert unmeasured_choice(layer("int4"), machine) == ["adaptive", "triton"]


def test_a_race_counts_only_at_its_precision():
    profile = raced("nvfp4", "exact", w4a16=(1, 1), humming=(2, 2))
    assert select_backend(layer(), exact("h200", profile=profile)).chosen.name == "w4a16"
    assert select_backend(layer(), deployment("h200", profile=profile)).chosen.name == "humming"
    profile = Profile(tuned(adaptive=1, humming=2), races=raced("nvfp4", adaptive=(1, 1), humming=(2, 2)).races)
    assert select_backend(layer(), exact("h200", profile=profile)).chosen.name == "humming"
    assert unmeasured_choice(layer(), exact("h200", profile=profile)) == ["humming", "w4a16"]


@pytest.mark.parametrize(
    ("dialect", "shape", "races"),
    [
        # On each of MACHINES, the rules' choice first.
        ("nvfp4", "k2-tp8", "humming,adaptive - - - -"),
        (
            "int4",
            "k2-tp8",
            "humming-fp8,humming,adaptive adaptive,triton adaptive,triton,flydsl adaptive,triton "
            "flydsl,triton,adaptive",
        ),
        ("k3", "k3-tp8", "humming-fp8,humming,adaptive - - - aiter,adaptive"),
        ("v4", "v4-tp1", "humming-fp8,adaptive adaptive,triton aiter,triton,adaptive adaptive,triton aiter,adaptive"),
        ("mxfp8", "k2-tp8", "- - - - -"),
        ("fp8-block", "k2-tp8", "- - - - -"),
    ],
)
def test_what_is_a_real_choice(dialect, shape, races):
    one = layer(dialect, shape)
    assert [",".join(unmeasured_choice(one, deployment(*machine))) or "-" for machine in MACHINES] == races.split()
    for options in ({"backend": "stock"}, {"backend": "adaptive"}, {"repeatable": True}, {"strict_precision": True}):
        assert not any(unmeasured_choice(one, deployment(*machine, **options)) for machine in MACHINES)


@pytest.mark.parametrize(
    ("dialect", "shape", "names"),
    [
        ("nvfp4", "k2-tp8", "humming w4a16 w4a16 w4a16 w4a16"),
        ("nvfp4-a16", DENSE, "humming w4a16 w4a16 w4a16 w4a16"),
        ("int4", "k2-tp8", "humming w4a16 w4a16 w4a16 flydsl"),
        ("k3", "k3-tp8", "humming w4a16 w4a16 w4a16 aiter"),
        ("k3", "k2-tp8", "humming w4a16 w4a16 w4a16 w4a16"),  # Without SiTU, AITER rounds activations.
        ("v4", "v4-tp1", "humming-fp8 w4a16 aiter w4a16 aiter"),  # Its config asks for FP8 activations.
        ("mxfp8", "k2-tp8", "humming emulation aiter triton aiter"),
    ],
)
def test_exact(dialect, shape, names):
    chosen = [select_backend(layer(dialect, shape), exact(*one, expanded_bytes=1)).chosen for one in MACHINES]
    assert [one.name for one in chosen] == names.split()


@pytest.mark.parametrize("dialect", [*(name for name in CONFIGS if "v4" not in name), "k3", "v4"])
def test_no_measurement_makes_exact_round(dialect):
    names = "adaptive", "w4a8", "fp8-compute", "humming-fp8", "aiter", "flydsl", "humming", "marlin", "triton", "w4a16"
    times = {name: (2**place, 2**place) for place, name in enumerate(names)}
    for one in (layer(dialect, shape) for shape in ("k2-tp8", "k3-tp8", DENSE)):
        profile = raced(one.format, "exact", one.shape, **times)
        for machine in (exact(*machine, expanded_bytes=1, profile=profile) for machine in MACHINES):
            chosen = select_backend(one, machine).chosen
            assert chosen.name not in ("adaptive", "w4a8", "fp8-compute")
            assert not adds_rounding(chosen.name, one, machine), chosen


def test_only_autos_own_choice_counts_as_lowering():
    assert select_backend(layer(), deployment()).chosen.lowers_precision
    assert select_backend(layer("int4"), deployment("h100")).chosen.lowers_precision
    assert not select_backend(layer(), deployment("h100")).chosen.lowers_precision
    named = select_backend(layer(), exact(backend="w4a8")).chosen
    assert (named.name, named.lowers_precision) == ("w4a8", False)


@pytest.mark.parametrize(("phase", "counts"), [("decode", [1, 256]), ("prefill", [512]), (None, [1, 256, 512])])
def test_256_tokens_are_a_decode(phase, counts):
    race = {tokens: {"adaptive": 1.0, "humming": 2.0} for tokens in (1, 256, 512)}
    [times] = measurements(
        layer(), deployment("h100", phase=phase, profile=Profile(races={("nvfp4", MOE, "fp8"): race}))
    )
    assert list(times) == counts


def test_exact_does_not_follow_the_times_of_tune():
    """`tune` lets its contenders round."""
    profile = Profile(tuned(humming=2.0, marlin=1.0))
    assert measurements(layer(), deployment("h100", profile=profile))
    assert measurements(layer(), exact("h100", profile=profile)) == []


@pytest.mark.parametrize(("dispatch", "winner"), [("deepep_v2", "adaptive"), ("deepep_low_latency", "humming")])
def test_no_measurement_is_of_the_batched_format(dispatch, winner):
    profile = raced("nvfp4", adaptive=(50, 50), humming=(100, 100))
    assert select_backend(layer(padded_dispatch=dispatch), deployment("h100", profile=profile)).chosen.name == winner


def test_adaptive_rounds_nothing_when_it_is_batch_invariant():
    assert [adds_rounding("adaptive", layer(), deployment(repeatable=one)) for one in (False, True)] == [True, False]
