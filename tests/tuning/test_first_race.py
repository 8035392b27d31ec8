"""The parts of a first start's race that need no engine, and compiling ahead."""

import os
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import triton

from tests.fakes.clock import FakeClock
from tests.fakes.hopper import HopperDriver
from tests.kernels.compiling import outside_the_interpreter
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import INT4
from vllm_kimi_plugin.hardware import SM90
from vllm_kimi_plugin.kernels.config import Tile
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.offline import linear_launches
from vllm_kimi_plugin.kernels.reference import Reference
from vllm_kimi_plugin.kernels.shapes import LinearShape
from vllm_kimi_plugin.storage import locked
from vllm_kimi_plugin.tuning.attempts import Attempt, read_attempt, write_attempt
from vllm_kimi_plugin.tuning.timing import first_race, precompile, search
from vllm_kimi_plugin.tuning.timing.clock import Clock
from vllm_kimi_plugin.tuning.timing.problem import Problem
from vllm_kimi_plugin.tuning.timing.race import Contender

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


def test_one_slow_sample_passes_and_two_show_a_busy_gpu(race):
    def clock_of(*rounds):
        clock, samples = FakeClock(), iter([time for time in rounds for _ in "ab"] * 2)
        clock.microseconds = lambda _calls: next(samples)
        return clock

    assert race(clock_of(90, 10, 11), humming=2)[0][2] == {"adaptive": 11, "humming": 11}
    with pytest.raises(first_race.BusyError, match="from 10 to 90"):
        race(clock_of(90, 10, 20), humming=2)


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
    threads, kernels, before, after = outside_the_interpreter(compile_then_launch, tmp_path)
    assert len(threads) == kernels > 2
    assert len(set(threads)) > 1
    assert before == after != set()
