"""Imports point down the list of layers, and only the top ones know vLLM."""

import ast
import re
import sys
import tomllib
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers.packaging import PACKAGE, SOURCE_FILES
from vllm_kimi_plugin import old_names

LAYERS = ["__init__", "api", "cli", "tools", "integration", "overlays", "selection", "tuning", "tuning_tables"]
LAYERS += [
    "models",
    "kernels",
    "formats",
    "settings",
    "processes",
    "storage",
    "schema",
    "hardware",
    "errors",
    "old_names",
]
NO_CODE = {"__pycache__", "py.typed"}
KNOW_VLLM = ("integration/", "overlays/", "tools/dryrun/", "tools/rehearsal/", "tools/analysis/stock_int4")
KNOW_VLLM += ("tools/evaluation/scoring", "tools/bench/other_peers")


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
            assert top not in ("vllm", "aiter") or str(path.relative_to(PACKAGE)).startswith(KNOW_VLLM), (
                f"{path} imports {module}"
            )
            assert top != "vllm_kimi_plugin" or rest[0] in below, f"{path} imports {module}"


def test_the_plugin_uses_no_old_path():
    for path in SOURCE_FILES:
        for module in re.findall(r"vllm_kimi_plugin\.([a-z_.0-9]*[a-z0-9])", path.read_text()):
            assert old_names._new_module(module) == module, f"{path} names {module}"


def test_nothing_imports_an_old_name():
    """Only tests/release does, which holds the released programs."""
    left = {f"{module}.{name}" for module, names in old_names._Finder().names.items() for name in names}
    tests = [path for path in Path(__file__).parent.rglob("*.py") if "release" not in path.parts[-3:]]
    for path in [*SOURCE_FILES, *tests, *(PACKAGE.parent / "benchmarks").glob("*.py")]:
        for name in imported_modules(path):
            module = name.removeprefix("vllm_kimi_plugin.")
            assert name not in left, f"{path} imports {name}"
            assert module == name or old_names._new_module(module) == module, f"{path} imports {name}"


def test_no_test_file_imports_another():
    for path in Path(__file__).parent.rglob("*.py"):
        names = [name for name in imported_modules(path) if not name.startswith("tests.helpers.cases.")]
        assert not [name for name in names if re.match(r"((tests|None)\.(\w+\.)*)?test_\w+(\.|$)", name)], path


def test_no_folder_has_over_20_files():
    paths = [*SOURCE_FILES, *(path for path in Path(__file__).parent.rglob("*.*") if path.suffix != ".pyc")]
    assert {folder: count for folder, count in Counter(path.parent for path in paths).items() if count > 20} == {}


def _lines_without_docstrings(path):
    text = path.read_text()
    values = [node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Expr)]
    docstrings = [one for one in values if isinstance(one, ast.Constant) and isinstance(one.value, str)]
    return text.count("\n") - sum(one.end_lineno - one.lineno + 1 for one in docstrings)


def test_the_serving_code_is_under_15000_lines_docstrings_aside():
    serving = [path for path in SOURCE_FILES if path.relative_to(PACKAGE).parts[0] not in ("api.py", "cli", "tools")]
    assert sum(map(_lines_without_docstrings, serving)) < 15000


def test_what_is_imported_is_declared_without_bounds():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    declared = [Requirement(line) for line in project["dependencies"]]
    assert [str(one) for one in declared if one.specifier] == []

    modules = {module.partition(".")[0] for path in SOURCE_FILES for module in imported_modules(path)}
    # pyproject.toml says why the last two are left out.
    modules -= {*sys.stdlib_module_names, "vllm_kimi_plugin", "triton", "humming"}
    distributions = metadata.packages_distributions()
    assert {canonicalize_name(distributions[module][0]) for module in modules} == {one.name for one in declared}
