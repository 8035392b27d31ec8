"""Every command in the docs is run as it is written, or as far as it can be without a GPU."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.aiter_tables import HEADER, line
from tests.helpers.commands import HUB, KINDS, SHOWN, kind_of, of_kind
from tests.helpers.data import DATA, needs_data
from tests.helpers.engine.checkpoints import changed
from tests.helpers.pages import PAGES, ROOT
from tests.helpers.profiles import GPU, MEASUREMENT, SHAPE
from tests.helpers.rehearsal.configs import OWN, write
from vllm_kimi_plugin.cli.main import _parser, main
from vllm_kimi_plugin.processes import started
from vllm_kimi_plugin.settings import LOOPBACK, data_folder
from vllm_kimi_plugin.tools.profiles import record_measurement
from vllm_kimi_plugin.tools.server import Server
from vllm_kimi_plugin.tuning.aiter_tables.table import BLOCK_SCALE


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
        changed(tiny("int4").folder, desk / "MODEL", lambda config, _: config.update(max_position_embeddings=4096))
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
            assert "adaptive" in shell(client.replace("127.0.0.1:8000", f"127.0.0.1:{port}"))


@pytest.mark.parametrize("command", of_kind("needs a GPU"))
def test_the_arguments_are_taken(command):
    words = shlex.split(command)
    assert _parser().parse_args(words[1:]).command == words[1]
