"""A first start's measurement through the real engine. Its child process has a scripted clock."""

import json
import multiprocessing
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.helpers.engine.engines import engine, served
from tests.helpers.fakes.scripted_race import SCRIPT
from vllm_kimi_plugin.settings import DATA_DIR, data_folder

RACER = "tests.helpers.fakes.scripted_race"
VENDORS = {"humming": [120, 1200], "humming-fp8": [100, 1000], "fp8-compute": [300, 3000]}
WIN = {**VENDORS, "adaptive": [60, 600]}
RULED = {("MoE experts", "humming-fp8"), ("linear layers", "humming")}
OURS = {("MoE experts", "plugin"), ("linear layers", "plugin")}


class Script:
    def __init__(self, folder):
        self.folder = folder

    def write(self, **script):
        (self.folder / "script.json").write_text(json.dumps({"us": WIN, **script}))

    @property
    def children(self):
        path = self.folder / "children"
        return path.read_text().split() if path.exists() else []


@pytest.fixture
def script(dry_run, monkeypatch, tmp_path):
    monkeypatch.setattr("vllm_kimi_plugin.tools.dryrun.device.DryRunDevice.racer", RACER)
    monkeypatch.setenv(SCRIPT, str(tmp_path / "script.json"))
    return Script(tmp_path)


def warnings_in(log):
    return [line for line in log.splitlines() if line.startswith("WARNING") and "lowers precision" not in line]


def start(folder, options=None, gpu="h100", **variables):
    """The kernels that an engine chose, and its log. It has to answer."""
    with engine(folder, options, gpu=gpu, kernels="reference", **variables) as running:
        assert running.ask("a", 1).tokens
        return {(one["kind"], one["kernel"]) for one in running.choices()}, running.log()


@pytest.fixture
def configure(monkeypatch):
    """Only as far as the engine's config, which is where it measures. Returns the log."""
    from vllm import EngineArgs

    from vllm_kimi_plugin.integration.decisions import logger

    def run(folder, **options):
        lines = []
        with monkeypatch.context() as patch:
            patch.setattr(logger, "filters", [lambda one: lines.append(f"{one.levelname} {one.getMessage()}")])
            EngineArgs(str(folder), dtype="float32", max_model_len=128, **options).create_engine_config()
        return "\n".join(lines)

    return run


def _server(folder, scratch, name):
    from vllm_kimi_plugin.integration.measure import first_start

    locked = first_start.locked
    first_start.locked = lambda *arguments: (scratch / f"server-{name}").touch() or locked(*arguments)
    kernels, log = start(folder)
    (scratch / f"{name}.json").write_text(json.dumps([sorted(kernels), log]))


def test_two_servers_at_once_measure_once_and_follow_a_win(tiny, script, cli):
    folder, fork = tiny("int4").folder, multiprocessing.get_context("fork")
    script.write(servers=2)
    servers = [fork.Process(target=_server, args=(folder, script.folder, name)) for name in "ab"]
    for server in servers:
        server.start()
    for server in servers:
        server.join()
    assert [server.exitcode for server in servers] == [0, 0]
    reports = [json.loads((script.folder / f"{name}.json").read_text()) for name in "ab"]
    assert sorted("measuring kernels on this GPU" in log for _, log in reports) == [False, True]
    for kernels, log in reports:
        assert set(map(tuple, kernels)) == OURS
        assert "measured fastest on this GPU: 1.67 times as fast as humming-fp8, 2.00 times as fast as humming," in log
        assert not warnings_in(log)

    with engine(folder, gpu="h100", kernels="reference") as running:
        kernels, log = {(one["kind"], one["kernel"]) for one in running.choices()}, running.log()
        assert [one["value"] for one in running.gauges()["measured_speedup"]] == pytest.approx([2, 2])
    assert log.count("`auto` lowers precision") == 1
    assert (kernels, "measuring" in log, len(script.children)) == (OURS, False, 1)
    assert [cli("plan", folder, "--gpu", gpu)["moe_backend"] for gpu in ("h100", "h200")] == ["adaptive", "stock"]
    assert [(one["card"], one["raced"]) for one in cli("profile", "list")] == [("h100", 4)]


def test_a_loss_keeps_the_vendors_kernel_but_on_a_server_that_only_prefills(tiny, script):
    script.write(us={**VENDORS, "adaptive": [166, 400]})
    kernels, log = start(tiny("int4").folder)
    assert (kernels, warnings_in(log)) == (RULED, [])
    assert "not adaptive: a model's layer is 30% slower than with humming-fp8 at " in log

    from vllm.config import KVTransferConfig

    storage = {"shared_storage_path": str(script.folder / "kv")}
    producer = KVTransferConfig("ExampleConnector", kv_role="kv_producer", kv_connector_extra_config=storage)
    with engine(tiny("int4").folder, {"kv_transfer_config": producer}, gpu="h100", kernels="reference") as running:
        assert {one["why"].partition(":")[0] for one in running.choices()} == {
            "measured fastest on this GPU for prefill"
        }
        assert {one["backend"] for one in running.choices()} == {"adaptive"}
    assert len(script.children) == 1


@pytest.mark.slow
def test_vllms_own_layers_race_and_fp8_compute_is_logged_with_its_cost(tiny, script):
    """Humming cannot be built on a CPU. It is not the rules' choice here, so the race goes on without it."""
    script.write(us={"fp8-compute": [50, 500], "adaptive": [100, 1000]}, vllms_peers=True)
    _, log = start(tiny("nvfp4").folder)
    assert not warnings_in(log)
    assert "left out of the measurement: humming failed" in log
    assert "fastest on this GPU: 2.00 times as fast as adaptive, with 0% less room for the KV cache" in log


def test_a_crash_costs_the_measurement_until_something_changes(tiny, script, configure, monkeypatch):
    folder = tiny("int4").folder
    script.write(fault="crash")
    kernels, log = start(folder)
    [warning] = warnings_in(log)
    assert (kernels, "its process died of Killed" in warning) == (RULED, True)
    log = configure(folder)
    assert (warnings_in(log), "an earlier start could not" in log, len(script.children)) == ([], True, 1)

    script.write(fault="wrong")
    monkeypatch.setattr("vllm_kimi_plugin.tuning.attempts.__version__", "later")
    [warning] = warnings_in(configure(folder))
    assert "adaptive failed at 1 tokens: its result is" in warning
    assert not list(data_folder().glob("profiles/*.json"))


def test_a_hang_is_ended_and_keeps_the_races_that_were_finished(tiny, script, monkeypatch):
    from vllm_kimi_plugin.integration.measure import race_process

    class ReturnsOnceItHangs(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            while RACER in command and self.poll() is None and not (script.folder / "hanging").exists():
                time.sleep(0.05)

    monkeypatch.setattr(subprocess, "Popen", ReturnsOnceItHangs)
    monkeypatch.setattr(race_process, "SECONDS", 0)
    monkeypatch.setattr(race_process, "_GRACE_SECONDS", 1)
    script.write(fault="hang", at=1)
    kernels, log = start(tiny("int4").folder)
    [warning] = warnings_in(log)
    assert "not done within 0 seconds" in warning
    assert kernels == {("MoE experts", "plugin"), ("linear layers", "humming")}
    left = filter(psutil.pid_exists, map(int, (script.folder / "hanging").read_text().split()))
    assert [pid for pid in left if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE] == []


def test_noise_costs_one_layer_and_is_not_remembered(tiny, script, configure):
    script.write(fault="noisy")
    log = configure(tiny("int4").folder)
    [warning] = warnings_in(log)
    assert "does not settle" in warning
    assert ("measured int4 experts" in log, "measured int4 linear" in log) == (False, True)
    script.write()
    log = configure(tiny("int4").folder)
    assert ("measured int4 experts" in log, "measured int4 linear" in log, warnings_in(log)) == (True, False, [])


def test_a_win_does_not_pass_to_the_portable_variant(tiny, script, configure, monkeypatch):
    from vllm_kimi_plugin.integration import verified

    script.write()
    configure(folder := tiny("int4").folder)
    monkeypatch.setattr(verified, "check_kernels", lambda _shape, layout, *_: 0.0 if layout.portable else "planted")
    with engine(folder, gpu="h100") as running:
        assert {(one["kind"], one["kernel"]) for one in running.choices()} == RULED
        assert all("cannot run as they were timed" in one["why"] for one in running.choices())


def test_a_busy_gpu_is_not_tried_again_but_another_is(tiny, script, configure, monkeypatch):
    from vllm_kimi_plugin.integration.device import Device

    script.write(fault="busy")
    [warning] = warnings_in(configure(tiny("int4").folder))
    assert "other processes hold 60% of its memory" in warning
    assert not warnings_in(configure(tiny("int4").folder))
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    monkeypatch.setattr("vllm_kimi_plugin.tools.dryrun.device.DryRunDevice.racer", Device.racer)
    assert "timing needs an sm90" in warnings_in(configure(tiny("int4").folder))[0]


@pytest.mark.parametrize(
    ("error", "tries"), [(KeyboardInterrupt(), 2), (KeyboardInterrupt("terminated"), 1), (SystemExit(), 1)]
)
def test_ctrl_c_leaves_it_open_and_a_kill_does_not(tiny, script, configure, monkeypatch, error, tries):
    """The last two are what vLLM's launchers make of a SIGTERM."""
    calls = []

    def stopped(*_arguments):
        calls.append(1)
        raise error

    monkeypatch.setattr("vllm_kimi_plugin.integration.measure.race_process.race_apart", stopped)
    for _ in range(tries):
        with pytest.raises(type(error)):
            configure(tiny("int4").folder)
    if tries == 1:
        assert "the server was stopped while it measured" in configure(tiny("int4").folder)
    assert len(calls) == tries


@pytest.mark.parametrize("broken", ["_child_variables", "attempt_path", "locked", "race_process.race_apart"])
def test_an_unforeseen_error_costs_only_the_measurement(tiny, script, configure, monkeypatch, broken):
    def fail(*_arguments):
        raise NotImplementedError("no flock here")

    monkeypatch.setattr(f"vllm_kimi_plugin.integration.measure.first_start.{broken}", fail)
    [warning] = warnings_in(configure(tiny("int4").folder))
    assert "NotImplementedError: no flock here" in warning


def test_it_serves_without_a_writable_folder(tiny, script):
    (script.folder / "file").touch()
    kernels, log = start(tiny("int4").folder, **{DATA_DIR: str(script.folder / "file" / "data")})
    [warning] = warnings_in(log)
    assert (kernels, "cannot write in" in warning, script.children) == (RULED, True, [])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_KIMI_MEASURE", "Off"), ("VLLM_KIMI_BACKEND", "stock"), ("VLLM_KIMI_BACKEND", "w4a8"),
        ("VLLM_STRICT_QUANT_SCHEME", "1"),
    ],
)  # fmt: skip
def test_what_leaves_no_choice_is_not_measured(tiny, script, configure, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert "measur" not in configure(tiny("int4").folder)
    assert not data_folder().exists()


def test_the_dry_run_does_not_measure(tiny, dry_run, configure):
    assert "measur" not in configure(tiny("int4").folder)
    assert not data_folder().exists()


@pytest.mark.slow
def test_two_of_vllm_serve(tiny, script):
    (script.folder / "sitecustomize.py").write_text(
        "from vllm_kimi_plugin.integration.patches.after_import import after_import\n"
        f"after_import('vllm_kimi_plugin.tools.dryrun.device',"
        f" lambda one: setattr(one.DryRunDevice, 'racer', {RACER!r}))\n"
    )
    script.write()
    folder, path = tiny("int4").folder, os.pathsep.join((str(script.folder), os.environ["PYTHONPATH"]))

    def choices(_):
        with served(folder, gpu="h100", kernels="reference", PYTHONPATH=path) as server:
            return {(one["kind"], one["kernel"]) for one in server.choices()}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(choices, "ab")) == [OURS, OURS]
    assert len(script.children) == 1
