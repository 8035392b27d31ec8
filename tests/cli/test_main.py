import subprocess
import sys


def test_a_reader_that_leaves_gets_no_traceback(tiny):
    command = [sys.executable, "-m", "vllm_kimi_plugin.cli.main", "plan", tiny("int4").folder, "--gpu=h100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
