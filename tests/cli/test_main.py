"""Whatever the machine does to a command, it ends with a cause and no traceback."""

import json
import subprocess
import sys

import pytest

from tests.helpers.rehearsal.configs import OWN, write

GIB = 2**30


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model", {"config.json": OWN["v4-mxfp4"]})


def command(*arguments):
    return [sys.executable, "-m", "vllm_kimi_plugin.cli.main", *arguments]


def in_little_memory(*arguments):
    limited = ["sh", "-c", f'ulimit -v {GIB // 1024}; exec "$@"', "sh"]
    return subprocess.run([*limited, *command(*arguments)], capture_output=True, text=True)


def test_a_reader_that_leaves_gets_no_traceback(model):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command("plan", model, "--gpu=h100"), **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_full_disk_under_standard_output(model, options):
    with open("/dev/full", "w") as full:
        done = subprocess.run(command("plan", model, "--gpu=h100", *options), stdout=full, stderr=subprocess.PIPE)
    [line] = done.stderr.splitlines()
    assert (done.returncode, b"No space left on device" in line) == (1, True)


def test_only_the_header_of_a_shard_is_read(model):
    header = json.dumps({"w": {"dtype": "U8", "shape": [16 * GIB], "data_offsets": [0, 16 * GIB]}}).encode()
    with (model / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + 16 * GIB)
    assert json.loads(in_little_memory("plan", model, "--gpu=h100", "--json").stdout)["stored_bytes"] == 16 * GIB


@pytest.mark.parametrize("words", ["tables import", "profile import", "plan --gpu=h100"])
def test_a_huge_file_meets_a_limit(tmp_path, words):
    with (path := tmp_path / "huge").open("wb") as file:
        file.truncate(16 * GIB)
    [line] = in_little_memory(*words.split(), path).stderr.splitlines()
    assert f"{path} is larger than the limit of" in line


def test_a_dangling_link_to_modelopts_file(cli, tmp_path):
    write(tmp_path, {"config.json": {**OWN["v4-mxfp4"], "quantization_config": None, "text_config": None}})
    assert cli("plan", tmp_path, "--gpu=h200")["layers"] == []
    (tmp_path / "hf_quant_config.json").symlink_to("../blobs/gone")
    error = cli("plan", tmp_path, "--gpu=h200", fails=True)
    assert "hf_quant_config.json: No such file or directory; it is a link to ../blobs/gone" in error


@pytest.mark.parametrize(("path", "cause"), [("~no-such-user/x", "no home folder"), ("x" * 300, "name too long")])
def test_a_path_that_cannot_be(cli, path, cause):
    assert cause in cli("plan", path, "--gpu=h200", fails=True)
