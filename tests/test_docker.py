"""docker/, as far as it goes without building an image. tests/engine/matrix rehearses every server's command."""

import http.client
import http.server
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import threading
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.helpers.packaging import SOURCES
from tests.helpers.plans import parse_with_vllm
from tests.helpers.rehearsal.compose import (
    DSPARK,
    FILES,
    FOLDER,
    KUBERNETES,
    V4,
    command_in_pod,
    command_of,
    manifests,
    pod,
)
from vllm_kimi_plugin import settings

DOCKERFILES = ("Dockerfile.cuda", "Dockerfile.rocm")
needs_compose = pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")


def resolve(*names, **variables):
    command = ["docker-compose", *(f"--file={FOLDER / name}" for name in names), "config", "--format=json"]
    return subprocess.run(command, env={"PATH": os.environ["PATH"], **variables}, capture_output=True, text=True)


def services(*names, **variables):
    result = resolve(*names, VLLM_API_KEY="key", **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def parse(arguments):
    return parse_with_vllm(shlex.join(["vllm", "serve", *arguments]))


def sources(service):
    return {volume["target"]: volume["source"] for volume in service["volumes"]}


def test_every_file_has_a_test():
    found = {str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*") if path.is_file()}
    assert found == {*FILES, *DOCKERFILES, KUBERNETES, "common.yaml", "proxy.yaml", "Caddyfile"}


@pytest.mark.parametrize("name", DOCKERFILES)
def test_dockerfile(name):
    """test_wheel.py builds from these sources."""
    text = (FOLDER / name).read_text()
    copied = {source for line in re.findall("^COPY (.*)", text, re.MULTILINE) for source in line.split()[:-1]}
    assert copied == {*SOURCES, "pyproject.toml", "README.md", "LICENSE"}
    assert re.search("VLLM_IMAGE=.*:v(.*)", text)[1] == version("vllm")


@needs_compose
@pytest.mark.parametrize("name", FILES)
def test_compose_file(name):
    vllm = services(name)["vllm"]
    assert [port["host_ip"] for port in vllm["ports"]] == ["127.0.0.1"]
    assert vllm["environment"]["VLLM_API_KEY"] == "key"
    assert "/health" in vllm["healthcheck"]["test"][-1]
    assert (vllm["init"], vllm["ulimits"], vllm["stop_grace_period"]) == (True, {"memlock": -1}, "2m0s")
    vendors = "/root/.humming" if "cuda" in vllm["image"] else "/root/.aiter"
    assert sources(vllm).keys() >= {"/root/.cache/vllm", "/root/.local/share/vllm-kimi", vendors}
    assert Path(vllm["build"]["context"], vllm["build"]["dockerfile"]).is_file()
    command, variables = command_of(name)
    assert vllm["command"] == command
    assert vllm["environment"].items() >= variables.items()
    served = parse(command)
    assert f"-{served.tensor_parallel_size}x" in name
    assert served.speculative_config is None
    assert "set VLLM_API_KEY" in resolve(name).stderr


@needs_compose
@pytest.mark.parametrize("name", FILES)
def test_every_setting_passes_through(name):
    given = {variable: f"/my {variable}" for variable in settings.VARIABLES}
    vllm = services(name, **given)["vllm"]
    assert {variable: vllm["environment"].get(variable) for variable in given} == given
    assert sources(vllm)[given[settings.DATA_DIR]] == given[settings.DATA_DIR]
    assert not any(map(services(name)["vllm"]["environment"].get, given))


@needs_compose
def test_options():
    given = {"SPECULATIVE_CONFIG": DSPARK, "CPU_KV_GIB": "32", "V4_MODEL": "my/model", "V4_REVISION": "main"}
    vllm = services(V4, VLLM_PUBLISH_ADDRESS="0.0.0.0", **given)["vllm"]
    assert (vllm["command"], vllm["ports"][0]["host_ip"]) == (command_of(V4, **given)[0], "0.0.0.0")
    served = parse(vllm["command"])
    assert (served.speculative_config, served.kv_offloading_size) == (json.loads(DSPARK), 32)
    assert (served.model_tag, served.revision) == ("my/model", "main")


@needs_compose
@pytest.mark.parametrize("name", FILES)
def test_only_the_proxy_is_public(name):
    both = services(name, "proxy.yaml", PROXY_HOST="llm.example")
    ports = {(key, port.get("host_ip"), port["published"]) for key, one in both.items() for port in one["ports"]}
    assert ports == {("vllm", "127.0.0.1", "8000"), ("proxy", None, "443")}
    assert sources(both["proxy"])["/etc/caddy/Caddyfile"] == str(FOLDER / "Caddyfile")
    assert "set PROXY_HOST" in resolve(name, "proxy.yaml", VLLM_API_KEY="key").stderr


class Upstream(http.server.BaseHTTPRequestHandler):
    """Stands in for vLLM. It streams the key that it got, and ends its answer only once the client has read that."""

    has_read = threading.Semaphore(0)

    def do_POST(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"{self.headers['Authorization']}\n".encode())
        self.has_read.acquire()


@pytest.fixture
def proxy_port(tmp_path):
    """Caddy with our file, but on loopback and without TLS."""
    folders = dict.fromkeys(("XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(tmp_path))
    environment = {"PATH": os.environ["PATH"], "PROXY_HOST": "http://127.0.0.1", **folders}
    adapted = subprocess.check_output(["caddy", "adapt", "--config", FOLDER / "Caddyfile"], env=environment, text=True)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Upstream) as upstream,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        config = json.loads(adapted.replace("vllm:8000", f"127.0.0.1:{upstream.server_port}"))
        [server] = config["apps"]["http"]["servers"].values()
        server |= {"listen": [f"fd/{listener.fileno()}"], "automatic_https": {"disable": True}}
        (tmp_path / "caddy.json").write_text(json.dumps(config))
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        command = ["caddy", "run", "--config", tmp_path / "caddy.json"]
        with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()]) as caddy:
            yield listener.getsockname()[1]
            caddy.kill()
        upstream.shutdown()


@pytest.mark.skipif(not shutil.which("caddy"), reason="needs caddy")
def test_the_proxy_streams_the_api_and_nothing_else(proxy_port):
    from vllm.entrypoints.serve.middleware.authenticate import GUARDED_PREFIX

    def post(path):
        connection = http.client.HTTPConnection("127.0.0.1", proxy_port, timeout=60)
        connection.request("POST", path, headers={"Authorization": "Bearer key"})
        return connection.getresponse()

    allowed = re.search("@api path (.*)", (FOLDER / "Caddyfile").read_text())[1].split()
    assert "/v1/chat/completions" in allowed
    for path in allowed:
        assert path.startswith(GUARDED_PREFIX)
        assert post(path).readline() == b"Bearer key\n"
        Upstream.has_read.release()
    others = ("/", "/invocations", "/metrics", "/tokenize", "/v1/load_lora_adapter", "/v1/models/../../invocations")
    assert {post(path).status for path in others} == {404}


def test_the_two_nodes_make_one_engine():
    leader, worker = (vars(parse(command_in_pod(role)[0])) for role in ("leader", "worker"))
    api_only = {"tool_call_parser", "reasoning_parser", "enable_auto_tool_choice"}
    assert {name for name in leader if leader[name] != worker[name]} == {"node_rank", "headless", *api_only}
    assert (leader["node_rank"], leader["headless"], worker["node_rank"]) == (0, False, 1)

    group, service, *claims = manifests()
    assert group["spec"]["leaderWorkerTemplate"]["size"] == leader["nnodes"] == leader["pipeline_parallel_size"]
    assert service["spec"]["selector"] == pod("leader")["metadata"]["labels"]
    assert "metadata" not in pod("worker")
    shared = {claim["metadata"]["name"] for claim in claims if claim["spec"]["accessModes"] == ["ReadWriteMany"]}
    for role in ("worker", "leader"):
        [container], volumes = (
            pod(role)["spec"]["containers"],
            {one["name"]: one for one in pod(role)["spec"]["volumes"]},
        )
        assert container["resources"]["limits"] == {"amd.com/gpu": leader["tensor_parallel_size"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        folder = settings.data_folder({one["name"]: one.get("value", "") for one in container["env"]})
        assert mounted[str(folder)]["persistentVolumeClaim"]["claimName"] in shared
    [port] = container["ports"]
    assert port["containerPort"] == leader["port"]
    for probe in ("startup", "readiness", "liveness"):
        assert container[f"{probe}Probe"]["httpGet"] == {"path": "/health", "port": port["name"]}
