"""`bench` and `tune` with everything real but the clock."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.helpers.engine.engines import engine
from tests.helpers.fakes.clock import FakeClock
from vllm_kimi_plugin.formats import INT4, KERNEL_FORMATS, MXFP4, NVFP4
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.kernels.launch.offline import moe_launches
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.reference import Reference
from vllm_kimi_plugin.kernels.selfcheck.bounds import MismatchError
from vllm_kimi_plugin.kernels.shapes import Activation, LinearShape, MoEShape
from vllm_kimi_plugin.tools.bench import humming, workloads
from vllm_kimi_plugin.tools.bench import tile_search as search
from vllm_kimi_plugin.tools.bench.benchmark import OUT_OF_TIME
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.profile import Profile
from vllm_kimi_plugin.tuning.timing.clock import Clock
from vllm_kimi_plugin.tuning.timing.problem import Problem
from vllm_kimi_plugin.tuning.timing.race import Contender, Timing

SMALL = MoEShape(4, 2, 128, 128, Activation(limit=10.0), expert_parallel=2)


@pytest.fixture
def fake_gpu(dry_run, monkeypatch):
    monkeypatch.setattr("vllm_kimi_plugin.tuning.timing.clock.Clock", FakeClock)


def test_without_a_gpu(cli):
    assert "--static" in cli("bench", fails=True)


def test_bench_checks_each_peer_and_reports_those_that_cannot_run(cli, fake_gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(workloads.WORKLOADS, "v4-ep8", SMALL)
    monkeypatch.setitem(workloads.WORKLOADS, "k2-mlp-down-tp8", LinearShape(128, 256))
    path = tmp_path / "results.json"
    cli("bench", "--model", "v4-ep8", "k2-mlp-down-tp8", "--tokens", 1, 4, "--output", path, as_json=False)
    rows = json.loads(path.read_text())
    assert [(row["format"], row["routing"], row["tokens"]) for row in rows] == [
        *(("mxfp4", routing, tokens) for routing in ("uniform", "skewed") for tokens in (1, 4)),
        *(("nvfp4", "uniform", tokens) for tokens in (1, 4)),
    ]
    for row in rows:
        assert 0 < row["floor_us"] < row["us"]
        assert 0 < row["error"] < 0.09
        assert 0 < row["peers"]["fp8-compute"]["error"] < 0.09
        assert row["stock_us"] is None
        assert row["peers"][row["stock"]]["failure"]


def test_bench_times_the_other_backends_when_asked(cli, fake_gpu, monkeypatch):
    monkeypatch.setitem(workloads.WORKLOADS, "k2-mlp-down-tp8", LinearShape(128, 256))
    bench = "bench", "--model=k2-mlp-down-tp8", "--tokens", 16, 32, "--peers=none"
    rows = cli(*bench, "--backend", "w4a16", "adaptive")
    assert all(row["peers"]["w4a16"]["error"] < 0.005 < row["error"] for row in rows)
    assert [row["peers"]["adaptive"]["error"] < 0.005 for row in rows] == [True, False]
    assert rows[0]["stock"] not in ("w4a16", "adaptive")


def test_the_deadline_falls_between_peers_and_resume_finishes(cli, fake_gpu, monkeypatch, tmp_path):
    loaded = []

    def slow_peers(problem):
        def load(name):
            loaded.append(name)
            return lambda batch: Reference().linear(batch.x, problem.weights[0])

        return [Contender(name, partial(load, name)) for name in ("first", "second")]

    monkeypatch.setattr(humming, "humming_peers", slow_peers)
    monkeypatch.setattr("vllm_kimi_plugin.cli.bench.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr("vllm_kimi_plugin.tools.bench.sweep.time", SimpleNamespace(monotonic=lambda: 10 * len(loaded)))
    monkeypatch.setitem(workloads.WORKLOADS, "k2-mlp-down-tp8", LinearShape(128, 128))
    bench = "bench", "--model=k2-mlp-down-tp8", "--peers=humming", "--output", tmp_path / "rows.json", "--resume"

    (row,) = cli(*bench, "--tokens", 4, 1, "--seconds", 5)
    assert (loaded, row["stock_us"], row["peers"]["second"]["failure"]) == (["first"], 1000, OUT_OF_TIME)
    rows = cli(*bench, "--tokens", 4, 1)
    assert [(row["tokens"], row["peers"]["second"]["us"]) for row in rows] == [(4, 1000), (1, 1000)]
    loaded.clear()
    assert cli(*bench, "--tokens", 1) == rows == json.loads((tmp_path / "rows.json").read_text())
    assert not loaded


def test_resume_refuses_what_it_cannot_continue(cli, fake_gpu, tmp_path):
    assert "--resume needs --output" in cli("bench", "--resume", fails=True)
    path, row = tmp_path / "rows.json", dict.fromkeys(("model", "format", "routing", "tokens"), 1)
    for text, message in [
        ("{", "does not hold results"),
        (json.dumps([{**row, "gpu": "fake"}]), "does not hold results"),
        (json.dumps([{**row, "gpu": "another", "failure": None, "peers": {}}]), "results of another"),
    ]:
        path.write_text(text)
        assert message in cli("bench", "--resume", "--output", path, fails=True)
        assert path.read_text() == text


def test_bandwidth_is_not_measured_on_zeros():
    copies = []
    clock = SimpleNamespace(
        device="cpu", rotation_bytes=2048, microseconds=lambda calls: copies.append(calls[0]()) or 2
    )
    assert Clock.bytes_per_microsecond(clock) == copies[0].nbytes
    assert len(copies[0].unique()) > 200


def test_a_wrong_result_is_not_timed():
    problem = Problem(MXFP4, SMALL, "cpu")
    timing = Contender("echo", lambda: lambda batch: batch.x).time(
        FakeClock(), problem, problem.batches(4, "uniform", 1)
    )
    assert timing.us is None
    assert "off" in timing.failure


def test_routes_rotate_and_skew():
    problem = Problem(INT4, MoEShape(64, 2, 32, 32), "cpu")
    batches = problem.batches(1, "uniform", problem.stored_bytes // 4)
    assert len(batches) == 8
    assert len(torch.cat([batch.ids for batch in batches]).unique()) > 8
    busiest = [problem.batches(2048, routing, 1)[0].ids.flatten().bincount().max() for routing in ("uniform", "skewed")]
    assert busiest[1] > 5 * busiest[0]


def test_the_search_finds_the_clocks_favourite():
    problem = Problem(MXFP4, MoEShape(2, 1, 128, 128), "cpu")
    measurement = search.Tuner(FakeClock(), problem, []).measure(1, None)
    assert measurement.config.gate_up.num_stages == 5
    assert measurement.exact_config.gate_up.num_stages == 5


def test_a_winner_that_fails_the_start_up_check_is_not_saved(monkeypatch):
    checked = []

    def check(layout, _shape, configs, *_):
        checked.append((layout.backend, *configs))
        if configs[0].num_stages == 5:
            raise MismatchError("row 17 is 100% off")

    monkeypatch.setattr(search, "check_layer", check)
    measurement = search.Tuner(FakeClock(), Problem(MXFP4, LinearShape(128, 128), "cpu"), []).measure(1, None)
    assert {backend for backend, tile in checked if tile.num_stages == 5} == {"w4a8", "w4a16"}
    assert {("w4a8", measurement.config), ("w4a16", measurement.exact_config)} <= set(checked)
    assert 5 not in (measurement.config.num_stages, measurement.exact_config.num_stages)


@pytest.mark.parametrize(("fp8_wins_from", "last_exact"), [(1, 256), (1024, 512), (2048, 1536), (8192, 4096)])
def test_tune_moves_the_switch_but_never_below_256_tokens(monkeypatch, fp8_wins_from, last_exact):
    def best(self, batches, _previous):
        fp8_time = 90.0 if batches >= fp8_wins_from else 99.0
        return self.defaults[TOKEN_BUCKETS.index(batches)], Timing(fp8_time if self.layout.is_fp8 else 100.0)

    shape, buckets = workloads.WORKLOADS["k2-tp8"], {}
    monkeypatch.setattr(search._Search, "best", best)
    monkeypatch.setattr(search, "time_in_turns", lambda _clock, _contenders, _batches, first: first)
    problem = SimpleNamespace(format=INT4, shape=shape, batches=lambda tokens, *_: tokens)
    tuner, half = search.Tuner(FakeClock(), problem, []), search.Measurement(None, {})
    for tokens in TOKEN_BUCKETS:
        buckets[tokens] = half = tuner.measure(tokens, half.config, half.exact_config)
        assert half.microseconds["adaptive"] == (100 if tokens <= last_exact else 90)
    defaults = default_schedule(FakeClock.gpu, Layout(INT4, "adaptive", FakeClock.gpu.arch), torch.bfloat16, shape)
    assert Profile({("int4", shape): buckets}).schedule("int4", shape, defaults).exact_tokens == last_exact


def test_the_search_reaches_both_ways_of_each_choice(gpu):
    shape, layout = workloads.WORKLOADS["k2-tp8"], Layout(NVFP4, "w4a8", gpu.arch)
    schedule = default_schedule(gpu, layout, torch.bfloat16, shape)
    for tokens, default in zip(TOKEN_BUCKETS, schedule, strict=True):
        configs = [default, *search.neighbours(default, shape, tokens, gpu.arch.is_amd)]
        assert all(moe_launches(shape, layout, config, tokens) for config in configs)
        assert len({config.unsorted for config in configs}) == 1 + (tokens <= 16)
        assert len({config.gate_up.stream for config in configs}) == 1 + gpu.arch.is_amd
        if not default.unsorted:
            assert {config.fused_sum for config in configs} == {False, True}
            assert {config.down.holds(shape.intermediate) for config in configs} == {False, True}


def test_tune_resumes_and_auto_follows_it(cli, fake_gpu, tiny, monkeypatch):
    measured = []

    def measure(tuner, tokens, *_previous):
        measured.append(tokens)
        if len(measured) == 4:
            raise KeyboardInterrupt
        config = tuner.schedule[0]
        if isinstance(tuner.problem.shape, MoEShape):
            config = config._replace(down=config.down._replace(num_stages=6))
        return search.Measurement(config, {"adaptive": 1.0, "humming": 2.0, "marlin": 3.0})

    monkeypatch.setattr(search.Tuner, "measure", measure)
    folder = tiny("mxfp4").folder
    assert "interrupted" in cli("tune", folder, "--peers=none", fails=True)
    assert cli("plan", folder)["moe_backend"] == "stock"
    layers = cli("tune", folder, "--peers=none")["layers"]
    assert measured[:16] == [1, 2, 4, 8, *TOKEN_BUCKETS[3:]]
    assert len(measured) == len(layers) * len(TOKEN_BUCKETS) + 1

    with engine(folder, {"dtype": "bfloat16"}, gpu="h100") as running:
        assert {(choice["backend"], choice["why"][:16]) for choice in running.choices()} == {
            ("adaptive", "measured fastest")
        }
        schedule = running.model.model.layers[1].mlp.experts.routed_experts.quant_method.kernel.schedule
    assert {config.down.num_stages for config in schedule.fp8} == {6}


def test_tune_races_the_kernel_of_the_checkpoints_own_dialect(cli, fake_gpu, tiny, monkeypatch):
    """MXFP4 experts from compressed-tensors get Marlin, where K3's and V4's get Humming."""

    def measure(tuner, _tokens, *_previous):
        return search.Measurement(tuner.schedule[0], {"adaptive": 1.0} | {peer.name: 2.0 for peer in tuner.peers})

    monkeypatch.setattr(search.Tuner, "measure", measure)
    layers = cli("tune", tiny("mxfp4").folder)["layers"]
    assert layers[0]["default"] == "marlin"
    assert all(layer["decides"] for layer in layers)


@pytest.mark.parametrize("number_format", KERNEL_FORMATS.values(), ids=str)
def test_humming_takes_our_tensors(number_format):
    from humming.schema import BaseWeightSchema

    weight = Problem(number_format, SMALL, "cpu").weights[0]
    schema = BaseWeightSchema.from_config({"quant_method": "humming", **humming._WEIGHTS[number_format]})
    wanted = schema.get_tensors_attrs(weight.rows, weight.columns, torch.bfloat16, num_experts=2)
    given = humming.humming_tensors(weight)
    assert {name: (one.shape, one.dtype) for name, one in given.items()} == {
        name: (one["shape"], one["dtype"]) for name, one in wanted.items()
    }


@pytest.mark.parametrize("experts", [0, 384])
def test_humming_gets_the_config_that_its_table_holds(monkeypatch, experts):
    from humming import dtypes
    from humming.tune.sm90 import Sm90Heuristics

    monkeypatch.setattr(Sm90Heuristics, "get_config", lambda shape_m, **_: {"made_for": shape_m})
    for low, high, config in Sm90Heuristics.get_configs(SimpleNamespace(a_dtype=dtypes.bfloat16, num_experts=experts)):
        assert {humming._table_rows(rows, bool(experts)) for rows in (low + 1, high)} == {config["made_for"]}


def test_our_parts_around_humming():
    from humming.testing.data import generate_moe_tensors

    x, weights, ids = Problem(MXFP4, MoEShape(8, 2, 128, 128), "cpu").batches(37, "skewed", 1)[0]
    ours, theirs = humming.indexed_routing(ids, 8, 16), generate_moe_tensors(ids, 8, "indexed", 16)[2:]
    assert [one.flatten().tolist() for one in ours.values()] == [one.flatten().tolist() for one in theirs]
    assert torch.equal(humming.weighted_sum(x, torch.tensor([[3, -1], [1, 1]]), weights), torch.stack([x[3] / 2, x[1]]))
