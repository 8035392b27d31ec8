import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from vllm_kimi_plugin.tools.children import failure_of

COMMAND = [Path(sys.executable).with_name("vllm-kimi"), "demo", "--json"]


def test_demo_passes(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # It need not import vLLM again.
    result = subprocess.run(COMMAND, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["backend"], report["dry_run"], report["kernels"]) == ("w4a8", "mi300x", "emulator")
    assert 0 < report["gap"] < report["allowed_gap"]


def test_an_error_that_a_warning_quotes_is_no_cause():
    log = "WARNING errors like `OSError: [Errno 24] Too many open files`.\nERROR RuntimeError: no kernel\n"
    assert failure_of(log) == "RuntimeError: no kernel"


def test_hopper_has_no_emulator(cli, monkeypatch):
    monkeypatch.setenv("VLLM_KIMI_DRY_RUN", "h200")
    assert "only AMD machine code" in cli("demo", "--kernels=emulator", fails=True)


def test_ctrl_c_stops_the_server():
    def interruptible():  # A background job inherits an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(COMMAND, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as demo:
        servers = []
        while not servers and demo.poll() is None:
            time.sleep(0.5)
            servers = [child for child in psutil.Process(demo.pid).children() if "serve" in child.cmdline()]
        # On a busy machine the demo may still be within Popen, and then only Linux ends the server, a moment later.
        while psutil.Process(demo.pid).status() == psutil.STATUS_RUNNING:
            time.sleep(0.05)
        demo.send_signal(signal.SIGINT)
        assert demo.communicate()[1].endswith("vllm-kimi: interrupted\n")
    assert demo.returncode == 130
    assert not servers[0].is_running()
