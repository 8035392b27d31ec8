"""The parts of a first start's race that need no engine, and compiling ahead."""

import os
import threading
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from tests.helpers.fakes.clock import FakeClock
from tests.helpers.fakes.hopper import HopperDriver
from tests.helpers.forks import in_compiling_process
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import INT4
from vllm_kimi_plugin.hardware import SM90
from vllm_kimi_plugin.kernels.config import Tile
from vllm_kimi_plugin.kernels.launch.offline import linear_launches
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.reference import Reference
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape
from vllm_kimi_plugin.storage import locked
from vllm_kimi_plugin.tools.bench import tile_search as search
from vllm_kimi_plugin.tuning.attempts import Attempt, read_attempt, write_attempt
from vllm_kimi_plugin.tuning.timing import first_race, precompile
from vllm_kimi_plugin.tuning.timing.clock import Clock
from vllm_kimi_plugin.tuning.timing.problem import Problem
from vllm_kimi_plugin.tuning.timing.race import Contender
from vllm_kimi_plugin.tuning.timing.turns import NoisyError

SHAPE = LinearShape(128, 128)


@pytest.fixture
def race(monkeypatch):
    """`peers` has the most tokens that each can take."""
    monkeypatch.setattr(first_race, "TOKEN_COUNTS", (1, 2))
    problem = Problem(INT4, SHAPE, "cpu")

    def run(most, batch):
        assert len(batch.x) <= most, "too many"
        return Reference().linear(batch.x, problem.weights[0])

    def start(clock, backend="adaptive", **peers):
        contenders = [Contender(name, partial(partial, run, most)) for name, most in peers.items()]
        return first_race.race(clock, problem, backend, contenders, "humming")

    return start


@pytest.mark.parametrize("backend", ["adaptive", "w4a16"])
def test_a_peer_that_fails_late_has_no_times_at_all(race, backend):
    times, left_out = race(FakeClock(), backend, humming=2, marlin=1)
    assert [list(one) for one in times.values()] == [[backend, "humming"]] * 2
    assert left_out["marlin"].startswith("marlin failed at 2 tokens: AssertionError: too many")


@pytest.mark.parametrize("peers", [{"humming": 1, "marlin": 2}, {"marlin": 1}])
def test_a_race_that_would_decide_nothing_fails(race, peers):
    with pytest.raises(PluginError, match="failed at 2 tokens"):
        race(FakeClock(), **peers)


def scripted_clock(rounds):
    """Each round has a time for both contenders, and each token count starts afresh."""
    clock, samples = FakeClock(), iter([time for times in rounds for time in times] * 2)
    clock.microseconds = lambda _calls: next(samples)
    return clock


@pytest.mark.parametrize(
    ("rounds", "settled"),
    [
        ([(90, 90), (10, 10), (11, 11)], (11, 11)),
        ([(1000, 900), (1300, 1200), (1300, 1200)], (1300, 1200)),
        ([(1000, 900), (1000, 900), (1000, 1200), (1300, 1200), (1310, 1200)], (1300, 1200)),
    ],
    ids=["cold", "capped", "capped-between-two-contenders"],
)
def test_a_gpu_that_throttles_is_sampled_in_turns_until_it_settles(race, rounds, settled):
    times, _ = race(scripted_clock(rounds), humming=2)
    assert [(one["adaptive"], one["humming"]) for one in times.values()] == [settled] * 2


def test_times_that_never_settle_decide_nothing(race):
    with pytest.raises(NoisyError, match="humming took from 10 to 20 microseconds at 1 tokens"):
        race(scripted_clock([(10, 10), (10, 20)] * 6), humming=2)


def test_a_jittery_rival_that_is_far_behind_voids_nothing(race):
    times, _ = race(scripted_clock([(10, 20), (10, 40)] * 6), humming=2)
    assert list(times.values()) == [{"adaptive": 10, "humming": 40}] * 2


def test_a_peer_that_fails_in_a_later_round_is_left_out(race):
    clock = FakeClock()
    clock.microseconds = mock.Mock(side_effect=[10] * 5 + [MemoryError("no room for a graph")] + [10] * 8)
    times, left_out = race(clock, humming=2, marlin=2)
    assert list(times.values()) == [{"adaptive": 10, "humming": 10}] * 2
    assert left_out == {"marlin": "marlin failed at 1 tokens: MemoryError: no room for a graph"}


@pytest.mark.parametrize("shape", [SHAPE, MoEShape(2, 1, 128, 128)], ids=["dense", "experts"])
def test_rivals_get_int4_weights_without_the_code_minus_eight(shape):
    for weight in Problem(INT4, shape, "cpu").weights:
        assert set(torch.cat((weight.codes & 15, weight.codes >> 4)).unique().tolist()) == set(range(1, 16))
        assert (weight.row_scales == 1).all()


def test_our_own_tensors_do_not_make_the_gpu_busy(monkeypatch):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (50, 100))
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda: 45)
    assert Clock.share_held_by_others(SimpleNamespace()) == 0.05


def test_a_lock_is_not_waited_for_without_end(tmp_path):
    with locked(tmp_path / "file"), pytest.raises(PluginError, match="has held"), locked(tmp_path / "file", 0):
        pass


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "units": "many"}'])
def test_a_damaged_record_stands_for_no_attempt(tmp_path, text):
    write_attempt(path := tmp_path / "attempt.json", Attempt(114, "it crashed"))
    assert read_attempt(path) == Attempt(114, "it crashed")
    path.write_text(text)
    assert read_attempt(path) == Attempt()


def test_the_search_compiles_each_config_before_it_runs_it(monkeypatch):
    compiled, ran = set(), []
    monkeypatch.setattr(search, "precompile", lambda _shape, _layout, cases: compiled.update(cases))
    tuner = search.Tuner(FakeClock(), Problem(INT4, SHAPE, "cpu"), [])
    tuner.ours.free_scratch = lambda: ran.append((tuner.schedule[0], 1) in compiled)
    tuner.measure(1, None)
    assert len(ran) > 5
    assert all(ran)


def compile_then_launch(cache):
    """The threads that compiled, and Triton's cache after that and after the launches."""
    os.environ["TRITON_CACHE_DIR"], os.sched_getaffinity = str(cache), lambda _: range(4)
    layout, threads, compile_launch = Layout(INT4, "w4a8", SM90), [], precompile.compile_launch
    precompile.compile_launch = lambda *one: threads.append(threading.get_ident()) or compile_launch(*one)
    tiles = [Tile(16, 64, 4, 2), Tile(16, 128, 4, 2)]
    precompile.precompile(SHAPE, layout, [(tile, 1) for tile in (*tiles, *tiles, Tile(16, 256, 4, 2))])
    before = set(cache.glob("*/*.cubin"))
    triton.runtime.driver.set_active(HopperDriver())
    launches = [launch for tile in tiles for launch in linear_launches(SHAPE, layout, tile, 1)]
    return threads, len({launch.compiled().hash for launch in launches}), before, set(cache.glob("*/*.cubin"))


def test_launches_find_what_was_compiled_in_parallel(tmp_path):
    threads, kernels, before, after = in_compiling_process(compile_then_launch, tmp_path)
    assert len(threads) == kernels > 2
    assert len(set(threads)) > 1
    assert before == after != set()
