"""A vLLM in which one name has changed: vLLM's own code still finds it, and the plugin's does not."""

import inspect
import sys
from enum import EnumType
from functools import reduce
from importlib import import_module
from types import ModuleType

from vllm_kimi_plugin.integration.patches import probes

_SERVING = ("vllm_kimi_plugin.integration", "vllm_kimi_plugin.overlays")
# The rehearsal has imported these, and they import nothing of vLLM's at their top.
_KEPT = ("after_import", "names", "probes", "versions")


def _refuse_the_plugin(owner, name):
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith(("importlib", "_frozen", "vllm_kimi_plugin.integration.patches.temp")):
        frame = frame.f_back
    # Once vLLM has renamed a method, it no longer calls the plugin's override. And the rehearsal is not at issue.
    is_spared = frame.f_code.co_name == name or frame.f_back.f_globals["__name__"].endswith(".rehearsal.tensors")
    if frame.f_globals["__name__"].startswith(_SERVING) and not is_spared:
        raise AttributeError(f"{name} was renamed", name=name, obj=owner)


def _hide_in_module(module, hidden):
    class Renamed(ModuleType):
        def __getattribute__(self, name):
            if name == hidden:
                _refuse_the_plugin(self, name)
            return super().__getattribute__(name)

    module.__class__ = Renamed


def _hide_in_class(cls, name):
    absent = object()
    original = inspect.getattr_static(cls, name, absent)

    class Renamed:
        def __get__(self, instance, owner):
            _refuse_the_plugin(cls, name)
            if name in getattr(instance, "__dict__", ()):
                return vars(instance)[name]
            if original is absent:
                raise AttributeError(name)
            return original.__get__(instance, owner) if hasattr(original, "__get__") else original

        def __set__(self, instance, value):
            if hasattr(original, "__set__"):
                original.__set__(instance, value)
            else:
                vars(instance)[name] = value

    type.__setattr__(cls, name, Renamed())
    if isinstance(cls, EnumType):  # Before Python 3.12, it would find its member in another way.

        def absent_member(_cls, other):
            raise AttributeError(other, name=other, obj=cls)

        type.__setattr__(cls, "__class__", type("Renamed", (type(cls),), {"__getattr__": absent_member}))
    has = probes._instances_have
    probes._instances_have = lambda one, other: (one, other) != (cls, name) and has(one, other)


def rename(module, path):
    """The plugin's modules are then imported afresh, so that those which need the name fail as they would."""
    *parents, name = path.split(".")
    owner = reduce(getattr, parents, import_module(module))
    (_hide_in_class if parents else _hide_in_module)(owner, name)
    for loaded in [one for one in sys.modules if one.startswith(_SERVING) and not one.endswith(_KEPT)]:
        del sys.modules[loaded]
