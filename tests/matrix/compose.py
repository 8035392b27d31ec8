"""The compose files in docker/ as cells. tests/test_docker.py holds this reading of them to Docker Compose's."""

import re
from pathlib import Path

import yaml

FOLDER = Path(__file__).parents[2] / "docker"
FILES = sorted(path.name for path in FOLDER.glob("*x*.yaml"))
OWN_MODELS = {
    "deepseek-ai/DeepSeek-V4-Flash": "v4-mxfp4",
    "moonshotai/Kimi-K2.5": "k2-int4",
    "moonshotai/Kimi-K3": "k3-mxfp4",
    "nvidia/Kimi-K2.6-NVFP4": "k2-nvfp4",
}


def gpu_of(name):
    return re.search(r"-\d+x(\w+)\.yaml", name)[1]


def command_of(name):
    """The arguments of `vllm serve` and the file's own variables, with every default."""
    text = re.sub(r"\$\{\w+:-(.*?)\}", r"\1", (FOLDER / name).read_text())
    service = yaml.safe_load(text)["services"]["vllm"]
    return service["command"], service.get("environment", {})
