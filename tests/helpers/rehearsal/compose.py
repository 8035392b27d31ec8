"""The servers in docker/ as cells. tests/test_docker.py holds this reading of compose files to Docker Compose's."""

import re
from pathlib import Path

import yaml

from tests.helpers.models.configs import MODELS

FOLDER = Path(__file__).parents[3] / "docker"
FILES = sorted(path.name for path in FOLDER.glob("*-*x*.yaml"))
V4, KUBERNETES = "deepseek-v4-flash-1xmi300x.yaml", "kubernetes/kimi-k3-16xmi300x.yaml"
OWN_CONFIGS = {
    "deepseek-ai/DeepSeek-V4-Flash-0731": MODELS["v4-dspark"],
    "moonshotai/Kimi-K2.5": MODELS["k2-int4"],
    "moonshotai/Kimi-K3": MODELS["k3-mxfp4"],
    "nvidia/Kimi-K2.6-NVFP4": MODELS["k2-nvfp4"],
}
DSPARK = re.search(r"SPECULATIVE_CONFIG='(.*)'", (FOLDER.parent / "docs" / "containers.md").read_text())[1]


def gpu_of(name):
    return re.search(r"-\d+x(\w+)\.yaml", name)[1]


def command_of(name, **given):
    """The arguments of `vllm serve` and the file's own variables."""

    def fill(word):
        return re.sub(r"\$\{(\w+):-(.*?)\}", lambda match: given.get(match[1], match[2]), word)

    service = yaml.safe_load((FOLDER / name).read_text())["services"]["vllm"]
    return list(map(fill, service["command"])), service.get("environment", {})


def manifests():
    return list(yaml.safe_load_all((FOLDER / KUBERNETES).read_text()))


def pod(role):
    return manifests()[0]["spec"]["leaderWorkerTemplate"][f"{role}Template"]


def command_in_pod(role):
    [container] = pod(role)["spec"]["containers"]
    return [word.replace("$(LWS_LEADER_ADDRESS)", "127.0.0.1") for word in container["args"]], {}


SERVERS = {
    **{name: command_of(name) for name in FILES},
    f"{V4} dspark": command_of(V4, SPECULATIVE_CONFIG=DSPARK),
    **{f"{KUBERNETES} {role}": command_in_pod(role) for role in ("leader", "worker")},
}


def fewest_requests(name):
    """Of the longest kind, that its KV cache has to hold."""
    return 7.3 if name.startswith(V4) else 1


def real_config_of(name):
    # The only copy of that config is of a model with fewer experts.
    return "0xSero__DeepSeek-V4-Flash-0731-REAP" if name.startswith(V4) else SERVERS[name][0][0].replace("/", "__")
