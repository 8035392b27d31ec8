"""Imports point down the list of layers, and only the top ones know vLLM."""

import ast
from pathlib import Path

import pytest

import vllm_kimi_plugin

PACKAGE = Path(vllm_kimi_plugin.__file__).parent
LAYERS = ["__init__", "api", "cli", "comparison", "evaluation", "demo", "dryrun", "integration", "overlays"]
LAYERS += ["selection", "tuning", "tuning_tables", "models", "kernels", "formats"]
LAYERS += ["settings", "storage", "schema", "hardware", "errors"]
NO_CODE = {"__pycache__", "py.typed"}
KNOW_VLLM = {"dryrun", "integration", "overlays"}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", sorted(path.name for path in PACKAGE.iterdir() if path.name not in NO_CODE))
def test_layering(layer):
    paths = [PACKAGE / layer] if layer.endswith(".py") else (PACKAGE / layer).rglob("*.py")
    below = {*LAYERS[LAYERS.index(layer.removesuffix(".py")) :], "__version__", "register"}
    for path in paths:
        for module in imported_modules(path):
            top, *rest = module.split(".")
            assert top not in ("vllm", "aiter") or layer in KNOW_VLLM, f"{path} imports {module}"
            assert top != "vllm_kimi_plugin" or rest[0] in below, f"{path} imports {module}"
