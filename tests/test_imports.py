"""Imports point down the list of layers, and only the top ones know vLLM."""

import ast
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import vllm_kimi_plugin

PACKAGE = Path(vllm_kimi_plugin.__file__).parent
LAYERS = ["__init__", "api", "cli", "comparison", "evaluation", "demo", "dryrun", "integration", "overlays"]
LAYERS += ["selection", "tuning", "tuning_tables", "models", "kernels", "formats"]
LAYERS += ["settings", "storage", "schema", "hardware", "errors", "old_names"]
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


def test_what_is_imported_is_declared_without_bounds():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    declared = [Requirement(line) for line in project["dependencies"]]
    assert [str(one) for one in declared if one.specifier] == []

    paths = [*PACKAGE.rglob("*.py"), *(PACKAGE / "overlays").glob("*.py")]
    modules = {module.partition(".")[0] for path in paths for module in imported_modules(path)}
    # pyproject.toml says why the last two are left out.
    modules -= {*sys.stdlib_module_names, "vllm_kimi_plugin", "triton", "humming"}
    distributions = metadata.packages_distributions()
    assert {canonicalize_name(distributions[module][0]) for module in modules} == {one.name for one in declared}
