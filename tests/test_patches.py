"""docs/dev/patches.md names everything of vLLM's that the plugin replaces, and every private symbol that it uses."""

import ast
import re
from pathlib import Path

import pytest

from vllm_kimi_plugin.integration.state import EngineState

ROOT = Path(__file__).parents[1]
SOURCES = [
    *(ROOT / "vllm_kimi_plugin" / "integration").rglob("*.py"),
    *(ROOT / "vllm_kimi_plugin").glob("tools/evaluation/scoring*.py"),
    *(ROOT / "overlays").glob("*.py"),
]
PAGE, TRITON = (ROOT / "docs" / "dev" / "patches.md").read_text().split("## Triton's internals")
ROWS = [
    [cell.strip() for cell in line.strip("|").split(" | ")]
    for line in PAGE.splitlines()
    if line.startswith("| ") and "`" in line
]
LISTED = {word for what, *_ in ROWS for code in re.findall(r"`([^`]+)`", what) for word in re.findall(r"[\w-]+", code)}

# Of the plugin's own objects, and of Python's named tuples.
NOT_VLLMS = {"is_due", "current", "k3_scheme", "_kimi_overlays", "_replace", "_asdict"}
NOT_VLLMS |= {"units", "left_out", "failure", "is_busy", "variables", "found_gaps", *vars(EngineState())}
# A function that changes something, and which of its arguments names that.
SETTERS = {
    "setattr": 1,
    "delattr": 1,
    "overridden": 1,
    "pinned_variable": 0,
    "assign": 1,
    "register_quantization_config": 0,
}
MUTATORS = {"insert", "append", "update", "setdefault", "pop"}
PRIVATE = re.compile(r"_(?:[a-z]\w+|[A-Z][A-Z_\d]+|C)")


def _is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def _name(node):
    """Of a constant, or of the variable that holds one."""
    return node.value if isinstance(node, ast.Constant) else getattr(node, "attr", None) or getattr(node, "id", None)


def _root(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def patches(tree):
    modules = {
        alias.asname or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    for node in ast.walk(tree):
        is_written = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if is_written and isinstance(node, ast.Attribute) and not _is_self(node.value):
            yield node.attr
        elif is_written and isinstance(node, ast.Subscript) and _root(node.value) in modules:
            yield _name(node.value)
        elif isinstance(node, ast.Call) and _name(node.func) in SETTERS:
            named = node.args[SETTERS[_name(node.func)]]
            # A lowercase variable is a helper's parameter, and the helper's callers are looked at.
            if isinstance(named, ast.Constant) or str(_name(named)).isupper():
                yield _name(named)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
            if _root(node.func) in modules:
                yield _name(node.func.value)
        elif isinstance(node, ast.Call) and _name(node.func) in ("Overlay", "reload"):
            yield next((word.value.value for word in node.keywords if word.arg == "name"), "reload")


def private_symbols(tree):
    ours = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    ours |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    ours |= {_name(node.target) for node in ast.walk(tree) if isinstance(node, ast.AnnAssign)}
    for node in ast.walk(tree):
        words = []
        if isinstance(node, ast.Attribute) and not (_is_self(node.value) and node.attr in ours):
            words = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            words = ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)]).split(".")
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            words = str(node.value).split(".")
        elif isinstance(node, ast.ClassDef) and node.bases:
            words = [_name(target) for line in node.body if isinstance(line, ast.Assign) for target in line.targets]
        yield from filter(PRIVATE.fullmatch, filter(None, words))


def found_in(source):
    tree = ast.parse(source)
    return {*patches(tree), *private_symbols(tree)} - NOT_VLLMS


def test_the_page_lacks_nothing():
    missing = [f"{path.relative_to(ROOT)}: {name}" for path in SOURCES for name in found_in(path.read_text()) - LISTED]
    assert not missing, "\n".join(sorted(missing))


def test_the_page_has_no_private_symbol_that_is_gone():
    assert set(filter(PRIVATE.fullmatch, LISTED)) <= set().union(*(found_in(path.read_text()) for path in SOURCES))


def test_the_page_has_tritons_private_names():
    folders = ("kernels", "tools/dryrun", "tools/emulator")
    sources = "".join(path.read_text() for one in folders for path in (ROOT / "vllm_kimi_plugin" / one).rglob("*.py"))
    used = set(re.findall(r"\b(?:triton|tl|core|knobs|kernel|compiled|driver|interpreter)\.(_[a-z]\w+)", sources))
    assert used == set(re.findall(r"\.(_\w+)`", TRITON))


def test_each_row_says_why_and_when_to_delete_it():
    assert ROWS
    assert [row for row in ROWS if len(row) != 3 or not all(row)] == []


@pytest.mark.parametrize(
    "source",
    [
        "module.Worker.novel = ours", "a.novel, b = 1, 2", "setattr(module, 'novel', 1)", "del module.novel",
        "with overridden(config, 'novel', 1): pass", "from vllm import envs\nenvs.novel['x'] = 1",
        "import sys\nsys.novel.insert(0, hook)", "@register_quantization_config('novel')\nclass Ours: pass",
        "Overlay(name='novel')", "layer._novel()", "self._novel()", "from vllm._novel import ops",
        "from vllm.x import _novel", "getattr(layer, '_novel')", "class Ours(Theirs): _novel = None",
    ],
)  # fmt: skip
def test_a_new_patch_would_be_found(source):
    assert {name.lstrip("_") for name in found_in(source)} == {"novel"}


def test_serving_imports_no_test_library():
    assert [
        path.name for path in SOURCES if re.search(r"^\s*(from|import) (unittest|mock)", path.read_text(), re.M)
    ] == []
