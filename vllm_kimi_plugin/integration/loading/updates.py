"""Follow the weight updates of a model that has converted layers, as reinforcement learning sends them.

vLLM's layerwise reload does the work: it gives each layer its checkpoint's parameters again, converts it once all
have come, and copies the result into the memory that graphs hold. This module sees that an update is whole.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial, wraps
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.integration.loading.watch import part_rows, parts_of
from vllm_kimi_plugin.integration.patches import compat, versions
from vllm_kimi_plugin.integration.patches.temporary import pinned_variable
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.settings import BACKEND, Backend, read_settings

_REPAIR = "The model now holds a mix of old and new weights, and answers no request until a whole update succeeds."


def _refuse_raw_load(name: str, *_arguments: Any, **_named: Any) -> None:
    raise PluginError(
        f"{name} was converted after it loaded, so `load_weights` alone cannot load it again. Use `reload_weights` or "
        "--weight-transfer-config, call it between vLLM's `initialize_layerwise_reload` and "
        f"`finalize_layerwise_reload`, or start with {BACKEND}={Backend.STOCK}."
    )


def _refusing_parameters(name: str, module: Any) -> dict[str, Any]:
    """Return stand-ins for a converted layer's checkpoint parameters, whose loaders say why they cannot load."""
    parameters: dict[str, Any] = {}
    for own_name in get_layerwise_info(module).restore_metadata[0]:
        parameters[own_name] = torch.nn.Parameter(torch.empty(0, device="meta"), requires_grad=False)
        parameters[own_name].weight_loader = partial(_refuse_raw_load, name)
    return parameters


def _is_loading(module: Any) -> bool:
    return bool(get_layerwise_info(module).can_load())


def _lacks_a_part(module: Any) -> bool:
    """Say whether a fused matrix has got only some of its parts. vLLM would fill the others with zeros."""
    if not isinstance(module, LinearBase) or not _is_loading(module):
        return False
    count, seen = len(part_rows(module)), dict[str, set[object]]()
    for name, call in get_layerwise_info(module).loaded_weights:
        seen.setdefault(name, set()).update(parts_of(next(iter(call.args[2:]), None), count))
    return any(len(parts) < count for parts in seen.values())


class Updates:
    """Sees each call of one model's `load_weights`, and knows whether the weights are of one piece."""

    def __init__(self, model: Any, layers: dict[str, Any], model_config: Any) -> None:
        self.model, self.layers = model, layers
        self.preserved = versions.preserved_patterns(model_config)
        self.is_checked = read_settings().self_check
        self.required: set[str] = set()
        """The parameters that the first load brought, or after dummy weights the first update."""
        self.loaded: set[str] = set()
        self.converted: set[str] = set()
        self.lacking_parts: list[str] = []
        self.checkpoint_parameters: dict[str, dict[str, Any]] | None = None
        """Each converted layer's parameters as an update found them. It is None between updates."""
        self.failure: str | None = None
        model.load_weights = self._loading(model.load_weights)
        for name, module in layers.items():
            method = module.quant_method
            method.process_weights_after_loading = self._converting(name, method.process_weights_after_loading)

    def _converting(self, name: str, convert: Callable[[Any], None]) -> Callable[[Any], None]:
        def convert_then_note(layer: Any) -> None:
            try:
                convert(layer)
            except BaseException as error:
                self.abandon(error)
                raise
            self.converted.add(name)

        return convert_then_note

    def _showing_parameters(self, weights: Iterable[Any], stack: ExitStack) -> Iterator[Any]:
        """Yield the weights, and meanwhile let a model's loader find the checkpoint's parameters in converted layers.

        An update may still bring other ranks' experts or unused scales for such a layer, which vLLM's loaders drop.
        """
        shown: set[str] = set()

        def show() -> None:
            for name in self.converted - shown:
                module, of_update = self.layers[name], self.checkpoint_parameters
                parameters = of_update[name] if of_update else _refusing_parameters(name, module)
                stack.enter_context(compat.with_parameters(module, parameters))
                shown.add(name)

        def each() -> Iterator[Any]:
            for weight in weights:
                yield weight
                show()

        show()  # Now, since many loaders list the parameters before they take a weight.
        return each()

    def _loading(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(load)
        def load_then_note(weights: Iterable[Any], *others: Any, **named: Any) -> Any:
            self.notice_start()
            is_first, is_update = not self.converted, self.checkpoint_parameters is not None
            try:
                with ExitStack() as stack:
                    is_again = is_update or not is_first
                    names = load(self._showing_parameters(weights, stack) if is_again else weights, *others, **named)
            except BaseException as error:
                self.abandon(error, has_written=True)
                raise
            if is_update:
                self.loaded.update(names or ())
                self.lacking_parts = [name for name, module in self.model.named_modules() if _lacks_a_part(module)]
            elif is_first:
                self.required.update(names or ())
            return names

        return load_then_note

    def notice_start(self) -> None:
        """Begin to follow an update, if vLLM has begun one."""
        if self.checkpoint_parameters is not None or not _is_loading(self.model):
            return
        self.checkpoint_parameters = {
            name: dict(module.named_parameters(recurse=False, remove_duplicate=False))
            for name, module in self.layers.items()
        }
        self.loaded, self.converted, self.lacking_parts = set(), set(), []
        for prepare in (step for module in self.layers.values() for step in state.converted[module]):
            prepare()

    def _end(self, failure: str | None) -> None:
        self.checkpoint_parameters, self.converted, self.failure = None, set(self.layers), failure

    def abandon(self, error: BaseException, has_written: bool = False) -> None:
        """End an update that raised. Left alone, vLLM would mix the tensors that it holds back into the next one."""
        if self.checkpoint_parameters is None and not (has_written and self.converted):
            return
        for module in self.model.modules():
            compat.abandon_update(module)
        self._end(f"{type(error).__name__}: {error}")
        logger.error("vllm-kimi: a weight update failed (%s). %s", self.failure, _REPAIR)

    def _missing(self) -> list[str]:
        def is_preserved(name: str) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in self.preserved)

        unconverted = (
            name
            for name, module in self.layers.items()
            if name not in self.converted
            and not all(is_preserved(own) for own, _ in module.named_parameters(name, recurse=False))
        )
        # The checks of a converted layer know which of its tensors count.
        others = (name for name in self.required - self.loaded if name.rpartition(".")[0] not in self.layers)
        return [*unconverted, *self.lacking_parts, *sorted(name for name in others if not is_preserved(name))]

    def finish(self) -> None:
        """End an update that vLLM has finished, and raise if it left anything out."""
        if self.checkpoint_parameters is None:
            return
        if self.is_checked and (missing := self._missing()):
            further = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            self._end(f"the update lacks weights for {missing[0]}{further}")
            raise PluginError(f"{self.failure}. {_REPAIR} --sleep-preserve-parameter-names exempts frozen weights.")
        self.required = self.required or self.loaded
        self._end(None)

    def refuse_a_mix(self) -> None:
        """Raise unless the last update was whole. A trainer may have run one without the worker's calls."""
        if _is_loading(self.model):
            raise PluginError("a request came in the middle of a weight update. Pause the server during an update.")
        self.finish()
        if self.failure:
            raise PluginError(f"a request came after a weight update had failed ({self.failure}). {_REPAIR}")


def follow(model: Any, config: Any) -> None:
    """Follow a new model's updates, if the plugin converts or steers any of its layers."""
    if layers := {name: module for name, module in model.named_modules() if module in state.converted}:
        state.updates.append(Updates(model, layers, config.model_config))
        # Since 0.35, vLLM would otherwise write an update straight into the tensors, as if they had kept their layout.
        state.until_release.enter_context(pinned_variable("VLLM_RELOAD_MODE", "layerwise"))
