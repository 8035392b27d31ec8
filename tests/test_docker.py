"""The compose files as Docker Compose resolves them. No image is built."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cli.test_plan import parse_with_vllm
from tests.matrix.compose import FILES, FOLDER, command_of

pytestmark = pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")


def resolve(name, **variables):
    command = ["docker-compose", "--file", FOLDER / name, "config", "--format=json"]
    return subprocess.run(command, env={"PATH": os.environ["PATH"], **variables}, capture_output=True, text=True)


def service(name, **variables):
    return json.loads(resolve(name, VLLM_API_KEY="key", **variables).stdout)["services"]["vllm"]


@pytest.mark.parametrize("name", FILES)
def test_compose_file(name):
    vllm = service(name)
    assert [port["host_ip"] for port in vllm["ports"]] == ["127.0.0.1"]
    assert vllm["environment"]["VLLM_API_KEY"] == "key"
    assert "/health" in vllm["healthcheck"]["test"][-1]
    assert "/root/.cache/vllm" in [volume["target"] for volume in vllm["volumes"]]
    assert Path(vllm["build"]["context"], vllm["build"]["dockerfile"]).is_file()
    command, variables = command_of(name)
    assert vllm["command"] == command
    assert vllm["environment"].items() >= variables.items()
    served = parse_with_vllm(shlex.join(["vllm", "serve", *vllm["command"]]))
    assert f"-{served.tensor_parallel_size}x" in name
    assert served.speculative_config is None
    assert "set VLLM_API_KEY" in resolve(name).stderr


def test_options():
    speculation = {"method": "mtp", "num_speculative_tokens": 1}
    vllm = service(
        FILES[0], SPECULATIVE_CONFIG=json.dumps(speculation), VLLM_PUBLISH_ADDRESS="0.0.0.0", CPU_KV_GIB="96"
    )
    served = parse_with_vllm(shlex.join(["vllm", "serve", *vllm["command"]]))
    assert (served.speculative_config, served.kv_offloading_size, vllm["ports"][0]["host_ip"]) == (
        speculation,
        96,
        "0.0.0.0",
    )
