"""Every command in the docs is run as it is written, or as far as it can be without a GPU."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.aiter_tables import HEADER, line
from tests.helpers.data import DATA, needs_data
from tests.helpers.pages import PAGES, ROOT, commands
from tests.helpers.profiles import GPU, MEASUREMENT, SHAPE
from tests.helpers.rehearsal.configs import OWN, checkpoint, write
from tests.helpers.rehearsal.stage import rehearse
from vllm_kimi_plugin.cli.main import _parser, main
from vllm_kimi_plugin.processes import started
from vllm_kimi_plugin.settings import LOOPBACK, data_folder
from vllm_kimi_plugin.tools.server import Server
from vllm_kimi_plugin.tuning.aiter_tables.table import BLOCK_SCALE
from vllm_kimi_plugin.tuning.profile import record_measurement

HUB = {"moonshotai/Kimi-K2.5": "k2-int4", "deepseek-ai/DeepSeek-V4-Flash": "v4-mxfp4"}
# The first that matches decides.
KINDS = {
    "covered": r"vllm-kimi demo($| --chat )",  # By tests/engine/cli/test_demo.py and test_demo_chat.py.
    "needs data": r"vllm-kimi tables predict",
    "long": r"vllm-kimi (demo|eval|bench --static)|.*rehearse --gpu (h200|mi300x)|for format|python3 -m benchmarks",
    "dry server": r"VLLM_KIMI_DRY_RUN=.* vllm serve",
    "client": r"curl |vllm-kimi check --server",
    "quick": r"vllm-kimi (plan|rehearse|check|profile|tables (coverage|import))",
    "needs a GPU": r"vllm-kimi (bench|tune|compare|tables tune)",
    "GPU server": r"vllm serve",
    # These install, run the tests, or need a GPU, its results or a container runtime. Other tests cover their parts.
    "not run": r"pip |uv |uvx |export |kubectl |(\S+ )?docker |benchmarks/on_gpu|\.ci/|(python -m )?pytest",
}
SHOWN = {re.sub(r"^uv run (?!--)", "", one): output for text in PAGES.values() for one, output in commands(text)}


def kind_of(command):
    return next((kind for kind, pattern in KINDS.items() if re.match(pattern, command)), None)


def of_kind(kind, *marks):
    return [pytest.param(command, marks=marks, id=command[:70]) for command in SHOWN if kind_of(command) == kind]


def cache_on_the_hub(cache, repository, config):
    folder, revision = cache / f"models--{repository.replace('/', '--')}", "0" * 40
    write(folder / "snapshots" / revision, {"config.json": config})
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text(revision)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A user's folder and variables, with all that the commands take for granted."""
    for name in ("TRITON_INTERPRET", "VLLM_TARGET_DEVICE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    record_measurement(data_folder(), GPU, "mxfp4", SHAPE, 4, MEASUREMENT)
    assert main(["profile", "export", "fleet.json"]) == 0
    (tmp_path / "FILE.csv").write_text(f"{HEADER}\n{line(4)}\n")
    configs = tmp_path / "AITER_CHECKOUT" / "aiter" / "configs"
    configs.mkdir(parents=True)
    (configs.parent / "__init__.py").touch()
    shutil.copy(tmp_path / "FILE.csv", configs / f"{BLOCK_SCALE.stem}.csv")
    (tmp_path / "FILE.txt").write_text(PAGES["README.md"])
    return tmp_path


def shell(command):
    script = f'set -eo pipefail; uv() {{ "${{@:2}}"; }}\n{command}'
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_command_is_of_a_known_kind():
    assert [command for command in SHOWN if kind_of(command) is None] == []
    assert {kind_of(command) for command in SHOWN} == set(KINDS)


@pytest.mark.parametrize(
    "command", [*of_kind("quick"), *of_kind("needs data", needs_data), *of_kind("long", pytest.mark.slow)]
)
def test_it_runs_and_prints_what_is_shown(command, desk, tiny, monkeypatch):
    if any(repository in command for repository in HUB):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("HF_HUB_CACHE", str(desk / "hub"))
        for repository, model in HUB.items():
            cache_on_the_hub(desk / "hub", repository, OWN[model])
    if "MODEL" in command:
        (desk / "MODEL").symlink_to(tiny("int4").folder)
    if "tables coverage" in command:
        monkeypatch.setenv("PYTHONPATH", str(desk / "AITER_CHECKOUT"), prepend=os.pathsep)
    if kind_of(command) == "needs data":
        shutil.copytree(DATA / "aiter", desk / "AITER_CHECKOUT" / "aiter", dirs_exist_ok=True)
    output = shell(command)
    assert json.loads(output) if "--json" in command else output.strip()
    assert [shown for shown in SHOWN[command] if shown not in output.splitlines()] == []


@pytest.mark.parametrize("command", of_kind("dry server", pytest.mark.slow))
def test_a_dry_run_serves_the_clients(command, desk, tiny):
    (desk / "MODEL").symlink_to(tiny("int4").folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with started(["bash", "-c", f"{command} --port {port}"], LOOPBACK, desk / "log") as process:
        server = Server(process, f"http://127.0.0.1:{port}", desk / "log")
        server.wait_until_ready(range(900))
        assert server.complete(prompt=[1, 2, 3], max_tokens=2)["finish_reason"]
        for client in (one for one in SHOWN if kind_of(one) == "client"):
            assert "w4a8" in shell(client.replace("127.0.0.1:8000", f"127.0.0.1:{port}"))


@pytest.mark.parametrize("command", of_kind("needs a GPU"))
def test_the_arguments_are_taken(command):
    words = shlex.split(command)
    assert _parser().parse_args(words[1:]).command == words[1]


@pytest.mark.parametrize("command", of_kind("GPU server"))
def test_the_server_builds(command, tmp_path):
    _, _, repository, *flags = shlex.split(command)
    report = rehearse("mi325x", checkpoint(HUB[repository], tmp_path), *flags)
    assert report.starts, report.error
