"""From a worker's records, through Prometheus's text, to `check --server`. tests/engine has a real server."""

import asyncio
import logging
import subprocess
import sys
from types import SimpleNamespace

import cloudpickle
import pytest
from prometheus_client import generate_latest

from tests.helpers.fakes.scripted_server import scripted
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.patches import gauges
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.tools import check

WHY = 'vLLM refused it: "a\\b"\n(c) ' + "x" * 3000


def start_client(engines):
    class Client:
        vllm_config = SimpleNamespace(model_config=SimpleNamespace(served_model_name="/private/model"))
        engine_ranks_managed = (2, 3)

        async def get_supported_tasks_async(self):
            return "tasks"

        async def call_utility_all_async(self, _method):
            return engines()

    gauges.add_to_client(SimpleNamespace(AsyncMPClient=Client))
    assert asyncio.run(Client().get_supported_tasks_async()) == "tasks"


def test_what_workers_record_reaches_a_bug_report(cli, monkeypatch):
    def worker(rank, error):
        monkeypatch.setattr(state, "gauges", {})
        decisions.announce("MoE experts", "int4", "w4a8", "plugin", WHY, fallback=rank == 1, speedup=1.25)
        for one in (error, error / 2):
            decisions.record_self_check("MoE experts", "int4", "w4a8", one)
        return rank, gauges.worker_gauges()

    start_client(lambda: [[worker(0, 0.001), worker(1, 0.004)], [worker(0, 0.002)]])
    monkeypatch.setattr(check, "_LAYERS", {})
    monkeypatch.setattr(check, "_in_vllm", lambda as_fnuz: ([], []))
    monkeypatch.setenv("VLLM_KIMI_DRY_RUN", "h100")
    with scripted(lambda route, _: (200, generate_latest().decode()) if route == "/metrics" else (404, "")) as url:
        report, text = cli("check", "--server", f" {url}/v1/ ")["server"], cli("check", "--server", url, as_json=False)
    values = {name: [(one["value"], one["workers"]) for one in samples] for name, samples in report.items()}
    assert values["measured_speedup"] == [(1.25, 3)]
    assert values["fallback"] == [(0, 2), (1, 1)]
    assert values["self_check_error"] == [(0.004, 3)]
    assert report["choice"][0]["why"] == WHY[:1000]
    assert "vllm_kimi_measured_speedup  1.25" in text
    assert "private" not in text + str(report)


def test_a_failure_to_collect_costs_one_warning(monkeypatch, caplog):
    def fail():
        raise Exception("Call to kimi_plugin_gauges method failed")

    monkeypatch.setattr(gauges, "logger", logging.getLogger(__name__))  # vLLM's does not reach caplog.
    start_client(fail)
    assert ["will lack the plugin's gauges" in line for line in caplog.messages] == [True]


def test_a_workers_error_does_not_reach_the_executor(monkeypatch):
    answers = []

    def collective_rpc(answer):
        answers.extend(answer(SimpleNamespace(rank=rank)) for rank in range(2))
        return answers

    monkeypatch.delattr(decisions, "gauges")
    with pytest.raises(PluginError, match="a worker could not tell: AttributeError"):
        gauges._ask_workers(SimpleNamespace(collective_rpc=collective_rpc))
    assert len(answers) == 2


def test_a_worker_without_the_plugin_answers():
    [(_, question)] = gauges._ask_workers(SimpleNamespace(collective_rpc=lambda one: [(0, cloudpickle.dumps(one))]))
    worker = """
import pickle, sys, types
sys.modules["vllm_kimi_plugin"] = None
assert pickle.load(sys.stdin.buffer)(types.SimpleNamespace(rank=3)) == (3, {})
"""
    subprocess.run([sys.executable, "-c", worker], input=question, check=True)


@pytest.mark.parametrize(
    ("status", "page", "cause"),
    [
        (404, "none", "answered 404"),
        (200, "<p>a page</p>", "not a page of Prometheus"),
        (200, "up 1\n", "has no vllm_kimi_"),
    ],
)
def test_a_server_without_gauges(status, page, cause):
    with scripted(lambda *_: (status, page)) as url, pytest.raises(PluginError, match=cause):
        check.server_report(url)


@pytest.mark.parametrize("address", ["", "http://", "ftp://127.0.0.1", "127.0.0.1:port", "http://me:hush@127.0.0.1"])
def test_what_is_no_address(address, monkeypatch):
    monkeypatch.delattr(check, "fetch")
    with pytest.raises(PluginError, match="takes an address"):
        check.server_report(address)
