"""Tell an error that shows a changed vLLM from a bug of the plugin's."""

import re
import sys
import traceback
from collections.abc import Iterator
from types import FunctionType, ModuleType

_VLLM, _PLUGIN = "vllm", "vllm_kimi_plugin"
# Python names the function, and no more, when a call does not suit its signature.
_BAD_CALL = re.compile(r"(\S+)\(\) (?:missing \d|takes |got )")
_ABSTRACT = "Can't instantiate abstract class"


class ChangedError(Exception):
    """A probe found vLLM to differ from what the plugin relies on."""


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _raised_in(error: BaseException) -> str:
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return _package(frame.f_globals.get("__name__"))


def is_raised_by_plugin(error: BaseException) -> bool:
    return _raised_in(error) == _PLUGIN


def _functions(package: str) -> Iterator[FunctionType]:
    """Those that its loaded modules and their classes hold, but for any that the other package defines."""
    other = _VLLM if package == _PLUGIN else _PLUGIN
    modules = [module for name, module in list(sys.modules.items()) if module and _package(name) == package]
    # `isinstance` would wake vLLM's lazy modules and proxies.
    for value in (value for module in modules for value in list(vars(module).values())):
        if issubclass(type(value), type):
            members = vars(value).values() if _package(value.__module__) == package else ()
        else:
            members = (value,)
        for member in members:
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if type(function) is FunctionType and _package(function.__module__) != other:
                yield function


def _defines(package: str, qualified_name: str) -> bool:
    return any(function.__qualname__ == qualified_name for function in _functions(package))


def _is_vllms(thing: object) -> bool:
    """The plugin's configs count: they look their private parts up in vLLM's, which they extend."""
    if isinstance(thing, ModuleType):
        return _package(thing.__name__) == _VLLM
    classes = (thing if isinstance(thing, type) else type(thing)).__mro__
    if _package(classes[0].__module__) == _PLUGIN and not classes[0].__module__.startswith(
        f"{_PLUGIN}.integration.configs"
    ):
        return False
    return any(_package(cls.__module__) == _VLLM for cls in classes)


def shows_a_change(error: BaseException, is_tested_version: bool) -> bool:
    """Whether vLLM lacks a name that the plugin used, or the two disagree about a signature."""
    if isinstance(error, ChangedError):
        return True
    if isinstance(error, ImportError):
        return _package(error.name) == _VLLM or _raised_in(error) == _VLLM
    if isinstance(error, AttributeError) and _is_vllms(error.obj):
        return True
    if isinstance(error, TypeError) and str(error).startswith(_ABSTRACT):
        return True
    if isinstance(error, TypeError) and (call := _BAD_CALL.match(str(error))):
        if _defines(_PLUGIN, call[1]):
            return _raised_in(error) == _VLLM
        if _defines(_VLLM, call[1]):
            return True
    # The tested version is known to take what the plugin hands it.
    return isinstance(error, AttributeError | TypeError) and not is_tested_version and _raised_in(error) == _VLLM
