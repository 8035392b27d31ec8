"""Every public name of the package that is imported, with its arguments, and every flag of its commands."""

import argparse
import ast
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

PUBLIC = ("formats", "kernels", "models", "selection", "tuning", "hardware", "settings", "errors")


def _is_for_triton(value):
    """Only another kernel can call these."""
    return type(value).__module__.startswith("triton.")


def parameters(value):
    """As in a `def`, with "name=" for an optional one. None for what cannot be called or has no signature."""
    if not inspect.isfunction(inspect.unwrap(value)) and not inspect.ismethod(value) and not inspect.isclass(value):
        return None
    if inspect.isclass(value) and issubclass(value, Exception | int):
        return None
    signature = inspect.signature(value)
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "")


def _defined(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from ((name.id, node) for name in ast.walk(target) if isinstance(name, ast.Name))


def _decorators(node):
    return "".join(map(ast.unparse, getattr(node, "decorator_list", ())))


def _names(owner, body, prefix):
    for name, node in _defined(body):
        value = getattr(owner, name, None)
        if (name.startswith("_") and name not in ("__call__", "__getitem__", "__add__")) or _is_for_triton(value):
            continue
        yield prefix + name, parameters(value) if isinstance(node, ast.FunctionDef | ast.ClassDef) else None
        if isinstance(node, ast.ClassDef):
            yield from _names(value, node.body, f"{prefix}{name}.")


def names():
    """By "module:name", the parameters."""
    package = import_module("vllm_kimi_plugin")
    found = {}
    for info in pkgutil.walk_packages(package.__path__, "vllm_kimi_plugin."):
        if info.name.split(".")[1] in PUBLIC:
            module = import_module(info.name)
            found |= _names(module, ast.parse(inspect.getsource(module)).body, info.name.partition(".")[2] + ":")
    return found


def modules():
    """Every module, with the public names that it defines. They are read from the source, which needs no GPU."""
    root, found = Path(import_module("vllm_kimi_plugin").__file__).parent, {}
    # These two folders are links, which a search does not follow.
    for path in sorted({*root.rglob("*.py"), *root.glob("overlays/*.py"), *root.glob("tuning_tables/*.py")}):
        body = [node for node in ast.parse(path.read_text()).body if "triton.jit" not in _decorators(node)]
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        found[name] = [one for one, _ in _defined(body) if not one.startswith("_")]
    return found


def flags(parser, command="vllm-kimi"):
    """By command and flag, what it takes. A positional argument goes by its place."""
    found, place = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found |= flags(inner, f"{command} {name}")
        elif not isinstance(action, argparse._HelpAction):
            place += not action.option_strings
            for flag in action.option_strings or [f"#{place}"]:
                found[f"{command} {flag}"] = [action.nargs, action.required, list(action.choices or [])]
    return found
