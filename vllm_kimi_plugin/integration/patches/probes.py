"""Find out whether vLLM is built as the plugin expects, and tell a changed vLLM from a bug of the plugin's."""

import inspect
import pkgutil
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

_VLLM, _PLUGIN = "vllm", "vllm_kimi_plugin"
_MOE = "vllm.model_executor.layers.fused_moe"
_CALLS = {
    "vllm.model_inspection:collect_layer_backends": "_",
    f"{_MOE}:FusedMoEMethodBase.__init__": "_ _",
    f"{_MOE}:FusedMoEMethodBase.maybe_roundup_sizes": "_ _ _ _ _",
    f"{_MOE}:RoutedExperts._expert_routing_tables": "_",
    f"{_MOE}.oracle.base:make_moe_kernel": "_ _ _ _ prepare_finalize_kwargs experts_kwargs",
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.__init__": "_ _ _",
    f"{_MOE}.modular_kernel:FusedMoEKernel.apply": "_ _ _ _ _ _ activation global_num_experts expert_map "
    "apply_router_weight_on_input shared_experts shared_experts_input",
}
"""What every layer of the plugin's calls, and with which arguments. An underscore stands for a positional one."""
_SUBCLASSES = (
    "experts:KimiExperts", "experts:KimiBatchedExperts", "moe:KimiMoEMethod", "linear:KimiLinearMethod",
    "fp8_moe:KimiFp8MoEMethod", "fp8_linear:KimiFp8LinearMethod",
)  # fmt: skip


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


def _probe_call(function: Callable[..., Any], *arguments: Any, **named: Any) -> None:
    try:
        inspect.signature(function).bind(*arguments, **named)
    except TypeError as error:
        raise ChangedError(f"{function.__qualname__} has other parameters: {error}") from error


def call_if_it_fits(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Call a function of vLLM's, or raise `ChangedError` if it no longer takes these arguments."""
    _probe_call(function, *arguments, **named)
    return function(*arguments, **named)


def probe_layers() -> None:
    """Raise now for any difference that would otherwise show only while a layer is built, loaded or run."""
    for name, arguments in _CALLS.items():
        named = dict.fromkeys(word for word in arguments.split() if word != "_")
        _probe_call(pkgutil.resolve_name(name), *[None] * arguments.split().count("_"), **named)
    for name in _SUBCLASSES:
        subclass = pkgutil.resolve_name(f"{_PLUGIN}.integration.methods.{name}")
        if missing := subclass.__abstractmethods__:
            raise ChangedError(f"{subclass.__name__} must now implement {', '.join(sorted(missing))}")


def shows_a_change(error: BaseException, is_tested_version: bool) -> bool:
    """Say whether a probe failed, or vLLM lacks a name that the plugin used."""
    if isinstance(error, ImportError):
        return _package(error.name) == _VLLM or _raised_in(error) == _VLLM
    if isinstance(error, ChangedError) or (isinstance(error, AttributeError) and _is_vllms(error.obj)):
        return True
    # The tested version is known to take what the plugin hands it.
    return isinstance(error, AttributeError | TypeError) and not is_tested_version and _raised_in(error) == _VLLM
