"""Follow the weight updates of a model that has converted layers, as reinforcement learning sends them.

vLLM's layerwise reload does the work: it gives each layer its checkpoint's parameters again, converts it once all
have come, and copies the result into the memory that graphs hold. This module sees that an update is whole.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import partial, wraps
from itertools import product
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.integration.loading.spot_check import local_experts
from vllm_kimi_plugin.integration.loading.watch import part_rows, parts_of
from vllm_kimi_plugin.integration.patches import compat, versions
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.settings import BACKEND, Backend, read_settings

_REPAIR = "The model now holds a mix of old and new weights, and answers no request until a whole update succeeds."
_ATTENTION_SCALE = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")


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
    """Say whether a fused matrix, or a stack of experts, has only some of its parts. vLLM would make the rest zero."""
    calls, seen = get_layerwise_info(module).loaded_weights, dict[str, set[object]]()
    if calls and isinstance(module, LinearBase):
        count = len(part_rows(module))
        for name, call in calls:
            seen.setdefault(name, set()).update(parts_of(next(iter(call.args[2:]), None), count))
        return any(len(parts) < count for parts in seen.values())
    if calls and isinstance(module, RoutedExperts):
        for name, call in calls:
            given = call.arguments
            if "expert_id" in given and given["loaded_weight"].dim() == 2:
                seen.setdefault(name, set()).add((given["expert_id"], given["shard_id"]))
        first_shards = ("w1", "w3") if module.moe_config.is_act_and_mul else ("w1",)
        return not all(
            parts.issuperset(product(local_experts(module), first_shards if name.startswith("w13") else ("w2",)))
            for name, parts in seen.items()
        )
    return False


def _is_unused(name: str, parameter: Any) -> bool:
    return name.endswith("weight_shape") or getattr(parameter, "weight_loader_numel", None) == 0


def _is_plain(name: str, parameter: Any, layers: Container[str]) -> bool:
    """Say whether every checkpoint has this parameter of a layer that is not converted. Attention's scales may lack."""
    return parameter.numel() > 0 and name.rpartition(".")[0] not in layers and not _ATTENTION_SCALE.search(name)


def _move_into_place(layer: Any) -> None:
    """Have a layer's newly converted parameters share the memory of those that graphs hold.

    vLLM copies them there too, but its kernels keep the new ones, and with them a second copy of the scales.
    """
    held, _ = get_layerwise_info(layer).kernel_tensors or ({}, {})
    for name, parameter in held.items():
        getattr(layer, name).data = parameter.data.copy_(getattr(layer, name))


class Updates:
    """Sees each call of one model's `load_weights`, and knows whether the weights are of one piece."""

    def __init__(self, model: Any, layers: dict[str, Any], is_preserved: Callable[[str], bool]) -> None:
        self.model, self.layers, self.is_preserved = model, layers, is_preserved
        self.is_checked = read_settings().self_check
        self.required: set[str] = set()
        """The parameters that the first load brought. After dummy weights it is empty until the first update."""
        self.plain_weights = {name for name, one in model.named_parameters() if _is_plain(name, one, layers)}
        self.unused = {name for name, parameter in model.named_parameters() if _is_unused(name, parameter)}
        self.loaded: set[str] = set()
        self.names_are_told = True
        self.converted: set[str] = set()
        self.lacking_parts: list[str] = []
        self.checkpoint_parameters: dict[str, dict[str, Any]] | None = None
        """Each converted layer's parameters as an update found them. It is None between updates."""
        self.failure: str | None = None
        self.witness = next(one for one in model.modules() if not [*one.parameters(False), *one.buffers(False)])
        """A module with nothing to load, which vLLM therefore reloads from an update's very start to its very end."""
        self.followed: object = None
        """What vLLM made for the witness as the update began. Each update has its own."""
        model.load_weights = self._loading(model.load_weights)
        for name, module in layers.items():
            method = module.quant_method
            method.process_weights_after_loading = self._converting(name, method.process_weights_after_loading)

    def _converting(self, name: str, convert: Callable[[Any], None]) -> Callable[[Any], None]:
        def convert_then_note(layer: Any) -> None:
            try:
                convert(layer)
                _move_into_place(layer)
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
                if _is_loading(module):
                    continue  # vLLM is reloading this layer alone, as after it has lost a rank.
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
            self.names_are_told = names is not None
            if is_update:
                self.loaded.update(names or ())
                self.lacking_parts = [name for name, module in self.model.named_modules() if _lacks_a_part(module)]
            elif is_first:
                self.required.update(names or ())
            return names

        return load_then_note

    def notice_start(self) -> None:
        """Begin to follow an update, if vLLM has begun one."""
        previous, self.followed = self.followed, get_layerwise_info(self.witness).kernel_tensors
        if previous is not self.followed:  # A trainer's own update ends without a word to the plugin.
            with suppress(PluginError):  # `failure` keeps it, until a whole update succeeds.
                self.finish()
        if self.checkpoint_parameters is not None or not _is_loading(self.witness):
            return
        if state.update_refusal:
            self._restore_tensors()
            raise PluginError(f"{state.update_refusal} Nothing was written.")
        self.checkpoint_parameters = {
            name: dict(module.named_parameters(recurse=False, remove_duplicate=False))
            for name, module in self.layers.items()
        }
        self.loaded, self.converted, self.lacking_parts = set(), set(), []
        for prepare in (step for module in self.layers.values() for step in state.converted[module]):
            prepare()

    def _restore_tensors(self) -> None:
        for module in self.model.modules():
            compat.abandon_update(module)

    def _end(self, failure: str | None) -> None:
        self.checkpoint_parameters, self.converted, self.failure = None, set(self.layers), failure

    def abandon(self, error: BaseException, has_written: bool = False) -> None:
        """End an update that raised. Left alone, vLLM would mix the tensors that it holds back into the next one."""
        if self.checkpoint_parameters is None and not (has_written and self.converted):
            return
        self._restore_tensors()
        self._end(f"{type(error).__name__}: {error}")
        logger.error("vllm-kimi: a weight update failed (%s). %s", self.failure, _REPAIR)

    def _is_frozen(self, layer: str) -> bool:
        """Say whether sleep keeps all of a layer. vLLM goes by the names that its parameters have once converted."""
        names = {name for name, _ in self.model.named_parameters() if name.rpartition(".")[0] == layer}
        return all(map(self.is_preserved, names - self.unused))

    def _is_kept(self, name: str) -> bool:
        """Say whether a frozen parameter outlasts the update. vLLM zeroes it if another of its module's is sent."""
        parent, _, own_name = name.rpartition(".")
        rebuilt = get_layerwise_info(self.model.get_submodule(parent)).restore_metadata[0]
        return own_name not in rebuilt or not any(f"{parent}.{other}".lstrip(".") in self.loaded for other in rebuilt)

    def _missing(self) -> list[str]:
        unsent = (self.required or self.plain_weights) - self.unused - self.loaded
        wanted = {name for name in unsent if not (self.is_preserved(name) and self._is_kept(name))}
        unconverted = [name for name in self.layers if name not in self.converted and not self._is_frozen(name)]
        others = sorted(name for name in wanted if name.rpartition(".")[0] not in unconverted)
        # Some models do not say what they have loaded.
        return [*unconverted, *self.lacking_parts, *(others if self.names_are_told else ())]

    def finish(self) -> None:
        """End an update that vLLM has finished, and raise if it left anything out."""
        if self.checkpoint_parameters is None:
            return
        if self.is_checked and (missing := self._missing()):
            further = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            self._end(f"the update lacks weights for {missing[0]}{further}")
            raise PluginError(f"{self.failure}. {_REPAIR} --sleep-preserve-parameter-names exempts whole modules.")
        self.required = self.required or self.loaded
        self._end(None)

    def shut_down(self) -> None:
        """Let the model be freed. vLLM's record of each layer holds the plugin's loaders, and so the layer itself."""
        for module in self.model.modules():
            get_layerwise_info(module).restore_metadata = {}, {}

    def refuse_a_mix(self) -> None:
        """Raise unless the last update was whole. A trainer may have run one without the worker's calls."""
        if _is_loading(self.witness):
            raise PluginError("a request came in the middle of a weight update. Pause the server during an update.")
        self.finish()
        self.refuse_after_failure()

    def refuse_after_failure(self) -> None:
        """Raise if the last update failed. Even a rank with no request of its own computes for the other replicas."""
        if self.failure:
            raise PluginError(f"a request came after a weight update had failed ({self.failure}). {_REPAIR}")


def follow(model: Any, config: Any, is_draft: bool = False) -> None:
    """Follow a new model's updates, if the plugin converts or steers any of its layers."""
    patterns, prefix = versions.preserved_patterns(config.model_config), "draft." * is_draft

    def is_preserved(name: str) -> bool:
        return any(fnmatchcase(prefix + name, pattern) for pattern in patterns)

    if layers := {name: module for name, module in model.named_modules() if module in state.converted}:
        state.updates.append(Updates(model, layers, is_preserved))
