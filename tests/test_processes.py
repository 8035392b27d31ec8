import os
import sys
from select import select
from subprocess import PIPE

import psutil
import pytest

from vllm_kimi_plugin.processes import python, started
from vllm_kimi_plugin.tools.children import in_workers

BUILD = """
import os, subprocess, sys
subprocess.run([sys.executable, sys.argv[1]], env={**os.environ, "PYTHONPATH": ""}, check=True)
"""
INSPECT = """
import sys, vllm_kimi_plugin
vllm_kimi_plugin.register()
from vllm.model_executor.models import registry
assert registry._run_in_subprocess(lambda: sys.flags.safe_path)
"""
POOL = """
import os, time
from vllm_kimi_plugin.tools.children import worker_pool
pool = worker_pool(1, {!r})
print(pool.submit(os.getpid).result(), flush=True)
pool.submit(time.sleep, 600).result()
"""
TRAP = "open('imported', 'w')"


def test_no_child_imports_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONSAFEPATH", "")
    for name in ("platform", "multiprocessing"):
        (tmp_path / f"{name}.py").write_text(TRAP)
    with started(python("platform"), {}, tmp_path / "log") as child:
        assert child.wait() == 0
    assert list(in_workers(1, pow, [(2, 3), (3, 2)])) == [8, 9]
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_nor_does_the_python_in_which_vllm_inspects_a_model(tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text(INSPECT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with started(python("child"), {}, None) as child:
        assert child.wait() == 0


def test_a_script_that_a_child_runs_imports_the_files_beside_it(tmp_path, monkeypatch):
    """AITER builds its kernels with such scripts."""
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    (tmp_path / "beside.py").touch()
    (tmp_path / "generate.py").write_text("import beside")
    (tmp_path / "child.py").write_text(BUILD)
    with started(python("child", tmp_path / "generate.py"), {"PYTHONPATH": str(tmp_path)}, None) as child:
        assert child.wait() == 0


def test_variables_are_added_and_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("KEPT", "1")
    monkeypatch.setenv("GONE", "1")
    with started(["env"], {"GONE": None, "NEW": "a b"}, tmp_path / "log") as child:
        child.wait()
    found = {line for line in (tmp_path / "log").read_text().splitlines() if line.startswith(("KEPT", "GONE", "NEW="))}
    assert found == {"KEPT=1", "NEW=a b"}


def test_a_grandchild_that_ignores_sigterm_is_ended_too(tmp_path):
    reader, writer = os.pipe()
    with started(["sh", "-c", "trap '' TERM; sleep 600 & echo $!; wait"], {}, None, 0.1, stdout=writer):
        os.close(writer)
        pid = int(os.read(reader, 20))
        assert psutil.pid_exists(pid)
    # The pipe ends only once no process holds it.
    assert os.read(reader, 1) == b""
    os.close(reader)


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_a_worker_does_not_outlive_a_killed_parent(start_method):
    with started([sys.executable, "-c", POOL.format(start_method)], {}, None, stdout=PIPE) as parent, parent.stdout:
        assert psutil.Process(int(parent.stdout.readline())).ppid() == parent.pid
        parent.kill()
        # The pipe ends only once no process holds it.
        assert select([parent.stdout], [], [], 60)[0]
