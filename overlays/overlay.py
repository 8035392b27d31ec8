"""What an overlay states about itself, and the one way that it is applied."""

import inspect
import linecache
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.settings import DISABLED_OVERLAYS, read_settings

APPLIED, NOT_NEEDED, OTHER_GPU, OFF, UNRECOGNIZED = "applied", "not needed", "not for this GPU", "off", "UNRECOGNIZED"


class UnrecognizedError(Exception):
    """The target is neither the faulty code nor a known fix of it."""


@dataclass(frozen=True)
class Overlay:
    name: str
    targets: tuple[str, ...]
    """Modules of vLLM's."""
    fault: str
    upstream: str
    delete_when: str
    probe: Callable[[ModuleType], bool]
    """Whether the fault is there."""
    fix: Callable[[ModuleType], None]
    fnuz_only: bool = False

    def _apply(self, module: ModuleType, is_covered: bool, as_fnuz: bool = False) -> str:
        from vllm.platforms import current_platform

        if self.name in read_settings().disabled_overlays:
            return OFF
        if not is_covered or (self.fnuz_only and not (as_fnuz or current_platform.is_fp8_fnuz())):
            return OTHER_GPU
        try:
            if not self.probe(module):
                return NOT_NEEDED
            self.fix(module)
        except (UnrecognizedError, AttributeError, ImportError, OSError) as error:
            logger.warning(
                "vllm-kimi: OVERLAY %s WAS NOT APPLIED, because %s has changed (%s). RESULTS MAY BE WRONG if this "
                "fault remains: %s. Once you know that it is fixed, add the name to %s.",
                self.name, module.__name__, error, self.fault, DISABLED_OVERLAYS,
            )  # fmt: skip
            return UNRECOGNIZED
        logger.info("vllm-kimi: overlay %s applied to %s", self.name, module.__name__)
        return APPLIED

    def apply(self, module: ModuleType, is_covered: bool = True) -> str:
        """Acts once for each module, and returns the state. `is_covered` says that the GPU is one of ours."""
        states: dict[str, str] = vars(module).setdefault("_kimi_overlays", {})
        if self.name not in states:
            states[self.name] = self._apply(module, is_covered)
        return states[self.name]

    def apply_as_fnuz(self, module: ModuleType) -> str:
        """For a process that only reports on such a GPU. A dry run's server goes without, since a CPU has OCP FP8."""
        if self.apply(module) == OTHER_GPU:
            vars(module)["_kimi_overlays"][self.name] = self._apply(module, True, as_fnuz=True)
        return self.apply(module)

    def state_in(self, module: ModuleType) -> str | None:
        """None until it has been tried there."""
        state: str | None = vars(module).get("_kimi_overlays", {}).get(self.name)
        return state


def source_of(function: Any) -> str:
    """Of a function or a Triton kernel."""
    return textwrap.dedent(inspect.getsource(getattr(function, "fn", function)))


def rewritten(module: ModuleType, name: str, replacements: Mapping[str, str]) -> Any:
    """Define a module's Triton kernel again from its own source, with each piece of text replaced once."""
    source = source_of(getattr(module, name))
    for old, new in replacements.items():
        if source.count(old) != 1:
            raise UnrecognizedError(f"{name} does not have {old!r} exactly once")
        source = source.replace(old, new)
    # Triton reads a kernel's source back through linecache.
    filename = f"{module.__file__} ({name}, with an overlay)"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), vars(module))
    return getattr(module, name)


def before_processing(method_class: Any, step: Callable[[Any, Any], None]) -> None:
    """Have a quantization method call `step(method, layer)` before it processes the loaded weights."""
    process = method_class.process_weights_after_loading

    def process_weights_after_loading(method: Any, layer: Any) -> None:
        step(method, layer)
        process(method, layer)

    method_class.process_weights_after_loading = process_weights_after_loading
