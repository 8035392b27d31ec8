"""Find out whether vLLM is built as the plugin expects, and tell a changed vLLM from a bug of the plugin's."""

import inspect
import json
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from vllm_kimi_plugin.integration.patches.names import NAMES, ONLY_WHERE, SUBCLASSES
from vllm_kimi_plugin.selection.features import SERVING, Feature, Gaps

_VLLM, _PLUGIN = "vllm", "vllm_kimi_plugin"
_ENTRY = re.compile(r"([\w.]+)(\([^)]*\))?")

found_gaps: dict[Feature, str] = {}
"""What a patch ran into as it was applied, before any probe."""


class ChangedError(Exception):
    """A probe found vLLM to differ from what the plugin relies on."""


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _raised_in(error: BaseException) -> str:
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return _package(frame.f_globals.get("__name__"))


def is_raised_by_plugin(error: BaseException) -> bool:
    """Say whether the innermost frame of the error's traceback is the plugin's."""
    return _raised_in(error) == _PLUGIN


def _is_vllms(thing: object) -> bool:
    """The plugin's configs count: they look their private parts up in vLLM's, which they extend."""
    if isinstance(thing, ModuleType):
        return _package(thing.__name__) == _VLLM
    classes = (thing if isinstance(thing, type) else type(thing)).__mro__
    is_ours = _package(module := classes[0].__module__) == _PLUGIN and ".integration.configs." not in module
    return not is_ours and any(_package(cls.__module__) == _VLLM for cls in classes)


def _probe_call(function: Any, *arguments: Any, **named: Any) -> None:
    try:
        inspect.signature(function).bind(*arguments, **named)
    except TypeError as error:
        raise ChangedError(f"vLLM's {function.__qualname__} has other parameters: {error}") from error


def call_if_it_fits(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Call a function of vLLM's, or raise `ChangedError` if it no longer takes these arguments."""
    _probe_call(function, *arguments, **named)
    return function(*arguments, **named)


def entries(feature: Feature) -> Iterator[tuple[str, str, str]]:
    """Yield the module, the name and the bracketed arguments of all that a feature needs on this platform."""
    from vllm.platforms import current_platform

    for module, text in NAMES[feature].items():
        if module not in ONLY_WHERE or getattr(current_platform, ONLY_WHERE[module])():
            yield from ((module, name, call) for name, call in _ENTRY.findall(text))


def _instances_have(cls: Any, name: str) -> bool:
    """Say whether it is a field, or a constructor names it. One that another plugin has replaced cannot be read."""
    if hasattr(cls, "__dataclass_fields__"):
        return name in cls.__dataclass_fields__
    own = (vars(one).get("__init__") for one in getattr(cls, "__mro__", ()) if _package(one.__module__) == _VLLM)
    constructors = [inspect.unwrap(one) for one in own if inspect.isfunction(one)]
    return any(name in one.__code__.co_names or _package(one.__module__) != _VLLM for one in constructors)


def _probe_name(module: str, path: str, call: str) -> None:
    *parents, name = path.split(".")
    try:
        owner = import_module(module)
        for parent in parents:
            owner = getattr(owner, parent)
        found = None if not call and _instances_have(owner, name) else getattr(owner, name)
    except AttributeError as error:
        raise ChangedError(f"vLLM lacks {module}.{path}") from error
    except Exception as error:  # A module that cannot be imported raises many kinds.
        raise ChangedError(f"vLLM lacks {module}.{path} ({type(error).__name__}: {error})") from error
    if call:
        words = re.findall(r"\w+", call)
        _probe_call(found, *[None] * words.count("_"), **dict.fromkeys(word for word in words if word != "_"))


def probed_platform() -> Any:
    """Return vLLM's platform, for hooks that run before `gap` can. It answers None for a method that it lacks."""
    for path in NAMES[Feature.PLUGIN]["vllm.platforms"].split():
        _probe_name("vllm.platforms", path, "")
    return import_module("vllm.platforms").current_platform


@cache
def _probe(feature: Feature) -> str | None:
    try:
        for entry in entries(feature):
            _probe_name(*entry)
        for name in SUBCLASSES.get(feature, "").split():
            subclass = pkgutil.resolve_name(f"{_PLUGIN}.integration.methods.{name}")
            if missing := subclass.__abstractmethods__:
                raise ChangedError(f"{subclass.__name__} must now implement {', '.join(sorted(missing))}")
    except ChangedError as error:
        return str(error)
    return None


def gap(feature: Feature) -> str | None:
    """Say what this vLLM lacks for a feature. It imports the feature's modules, and changes nothing in them."""
    return (_probe(Feature.PLUGIN) if feature in SERVING else None) or found_gaps.get(feature) or _probe(feature)


def gaps(features: Iterable[Feature] = SERVING) -> Gaps:
    """Return those of the features that this vLLM cannot give. Without `Feature.PLUGIN`, it gives none."""
    return {feature: cause for feature in features if (cause := gap(feature))}


def probe_layers() -> None:
    """Raise if vLLM lacks something without which the plugin cannot even describe a layer."""
    if cause := gap(Feature.PLUGIN):
        raise ChangedError(cause)


def shows_a_change(error: BaseException, is_tested_version: bool) -> bool:
    """Say whether a probe failed, or vLLM lacks a name that the plugin used."""
    if isinstance(error, ImportError):
        return _package(error.name) == _VLLM or _raised_in(error) == _VLLM
    if isinstance(error, ChangedError) or (isinstance(error, AttributeError) and _is_vllms(error.obj)):
        return True
    # The tested version is known to take what the plugin hands it.
    return isinstance(error, AttributeError | TypeError) and not is_tested_version and _raised_in(error) == _VLLM


if __name__ == "__main__":
    # For `plan`, which imports no vLLM itself. vLLM logs to standard output.
    with open(sys.argv[1], "w") as answer:
        json.dump({feature.name: cause for feature, cause in gaps().items()}, answer)
