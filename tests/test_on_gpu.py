"""benchmarks/on_gpu.sh with the real pytest and xdist, around stand-ins for all that needs a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BENCH = """
import sys
print("bench", *sys.argv[2:])
sys.exit("--fail" in sys.argv)
"""
# It ends the run as the time limit does: with a signal to the whole process group.
KILLED_TESTS = """
import os, pathlib, signal, time

def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_is_killed(request):
    results = pathlib.Path(os.environ["RESULTS"], "tests.jsonl")
    while not results.exists() or results.read_text().count("\\n") < 2:
        time.sleep(0.05)
    os.killpg(0, signal.SIGKILL)
"""


@pytest.fixture
def on_gpu(tmp_path):
    tree, results = tmp_path / "tree", tmp_path / "the results"

    def run(tests, *options, machine="print('a GPU')", bench=BENCH, limit="300"):
        files = {
            "benchmarks/machine.py": machine,
            "vllm_kimi_plugin/__init__.py": "",
            "vllm_kimi_plugin/cli/main.py": bench,
            "tests/__init__.py": "",
            "tests/gpu/test_stand_in.py": tests,
        }
        for name, text in files.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(text)
        for name in ("benchmarks/on_gpu.sh", "tests/gpu/results.py"):
            shutil.copy(ROOT / name, tree / name)
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTEST_XDIST_AUTO_NUM_WORKERS": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "-p xdist.plugin",
            "RESULTS": str(results),
            "TIME_LIMIT": limit,
        }
        command = [tree / "benchmarks/on_gpu.sh", results, *options]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, start_new_session=True)
        return ended, {path.name: path.read_text() for path in results.glob("*")}

    return run


def test_k2_comes_first_and_a_failure_stops_nothing(on_gpu):
    ended, files = on_gpu("def test_passes(): pass", "--peers", "none")
    assert ended.returncode == 0, ended.stdout
    first, rest = files["bench.log"].splitlines()
    assert first.endswith("--model k2-tp8 --tokens 8192 16 --backend w4a8 adaptive --peers none")
    assert "--resume" in rest
    assert "1 passed" in files["tests.log"]

    ended, files = on_gpu("def test_passes(): pass", "--fail")
    assert ended.returncode == 1
    outcomes = [line.split(": ")[1].split(",")[0] for line in files["summary.txt"].splitlines()[1:]]
    assert outcomes == ["status 1", "status 0", "status 1"]
    assert len(files["tests.jsonl"].splitlines()) == 1


def test_killed_tests_leave_their_results(on_gpu):
    ended, files = on_gpu(KILLED_TESTS)
    results = {one["test"].split("::")[1]: one for one in map(json.loads, files["tests.jsonl"].splitlines())}
    assert {name: one["outcome"] for name, one in results.items()} == {"test_passes": "passed", "test_fails": "failed"}
    assert "assert (1 + 1) == 3" in results["test_fails"]["details"]
    assert ended.returncode == 1
    assert "The other cases: status 0" in files["summary.txt"]


def test_steps_that_hang_are_ended(on_gpu):
    hangs = "import signal; signal.pause()"
    ended, files = on_gpu(hangs, bench=hangs, limit="3")
    assert ended.returncode == 1
    assert files["summary.txt"].count("out of time") == 3


def test_nothing_starts_without_a_gpu_or_with_a_wrong_limit(on_gpu):
    for options, message in [({"machine": "exit('no GPU')"}, "no GPU"), ({"limit": "9m"}, "TIME_LIMIT")]:
        ended, files = on_gpu("", **options)
        assert ended.returncode
        assert message in ended.stderr
        assert not files
