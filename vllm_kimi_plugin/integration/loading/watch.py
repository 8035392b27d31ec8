"""Watch a layer load. vLLM's loaders pass a missing tensor, cast a wrong dtype and trim a wrong shape.

A reload is watched too. It reads each loader's name and signature, so ours wrap vLLM's.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, wraps
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.formats.dialects.checks import bad_values, checked, stored_shape
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.integration.loading.linear_check import LinearCheck
from vllm_kimi_plugin.integration.loading.spot_check import SpotCheck, local_experts
from vllm_kimi_plugin.integration.loading.zeros import ADVICE, encodes_zeros, is_blank
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.settings import SELF_CHECK

_PROJECTIONS = {"w1": "gate projection (w1)", "w3": "up projection (w3)", "w2": "down projection (w2)"}


def _watch(
    method: Any,
    on_created: Callable[[], None],
    before: Callable[[], None],
    check: SpotCheck | LinearCheck,
    forget: Callable[[], None],
    is_due: bool,
) -> Callable[[], None]:
    """Run the checks around the next conversion if `is_due`, and return what prepares them for an update.

    This changes the instance, because vLLM's loaders branch on the name of a method's class.
    """
    create, process = method.create_weights, method.process_weights_after_loading

    def create_weights(*args: Any, **kwargs: Any) -> None:
        create(*args, **kwargs)
        on_created()

    def process_weights_after_loading(layer: Any) -> None:
        nonlocal is_due
        is_checked, is_due = is_due, False
        if is_checked:
            before()
        process(layer)
        if is_checked:
            check.run()

    def start_again() -> None:
        nonlocal is_due
        forget()
        check.again()
        is_due = True

    method.create_weights, method.process_weights_after_loading = create_weights, process_weights_after_loading
    return start_again


def watch_experts(
    method: Any, module: Any, layer: Layer, spot_check: SpotCheck, is_loaded: bool = True
) -> Callable[[], None]:
    """Check the experts' tensors each time that they load. Return what prepares the checks for an update."""
    dialect, shape = layer.scheme, layer.shape
    assert isinstance(dialect, Dialect)
    assert isinstance(shape, MoEShape)
    width, seen = shape.intermediate * module.moe_config.tp_size, set()
    blank: list[tuple[int, str, str]] = []
    dead: dict[str, set[int]] = {shard: set() for shard in _PROJECTIONS}
    ours = cache(lambda: set(local_experts(module)))

    def parameters() -> Iterator[tuple[str, tuple[str, ...], Any]]:
        for prefix, shards in (("w13_", ("w1", "w3")), ("w2_", ("w2",))):
            yield from ((name, shards, getattr(module, prefix + name)) for name in dialect.needed)

    def place(expert: int, shard: str, name: str) -> str:
        return f"{module.layer_name}: {name} of expert {expert}'s {_PROJECTIONS[shard]}"

    def watched(name: str, load: Any) -> Any:
        @wraps(load)
        def loader(
            param: Any,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            size = (shape.hidden, width) if shard_id == "w2" else (width, shape.hidden)
            tensor = checked(loaded_weight, place(expert_id, shard_id, name), dialect, name, *size)
            seen.add((expert_id, shard_id, name))
            if expert_id in ours():
                if is_blank(tensor):
                    blank.append((expert_id, shard_id, name))
                elif name == dialect.codes and encodes_zeros(tensor, dialect):
                    dead[shard_id].add(expert_id)
            spot_check.offer(expert_id, shard_id, name, tensor)
            return load(param, tensor, weight_name, shard_id, expert_id, *args, **kwargs)

        return loader

    def on_created() -> None:
        for name, _, parameter in parameters():
            parameter.weight_loader = watched(name, parameter.weight_loader)

    def verify() -> None:
        experts = local_experts(module)
        for name, shards, parameter in parameters():
            for expert, shard in itertools.product(experts, shards):
                if (expert, shard, name) not in seen:
                    raise PluginError(f"{place(expert, shard, name)} is missing from the checkpoint")
            if name != dialect.codes:
                bad = bad_values(parameter.data, dialect, name).reshape(len(experts), len(shards), -1).any(-1)
                for index, shard in bad.nonzero()[:1].tolist():
                    raise PluginError(f"{place(experts[index], shards[shard], name)} holds a scale that is not finite")
        if blank:
            damaged = len({expert for expert, _, _ in blank})
            raise PluginError(
                f"{place(*min(blank))} is all zeros ({damaged} of this rank's {len(experts)} experts have such a "
                f"tensor). {ADVICE}"
            )
        for shard, found in dead.items():
            if len(found) == len(experts):
                raise PluginError(
                    f"{module.layer_name}: the {_PROJECTIONS[shard]} of every expert on this rank is all zeros. "
                    f"If that is meant, {SELF_CHECK}=off skips the check."
                )
        # Training can kill an expert, and a quantizer then writes its format's code for zero.
        if idle := sorted(set().union(*dead.values())):
            logger.warning("vllm-kimi: %s: experts %s have a matrix of zeros, and add nothing", module.layer_name, idle)

    def forget() -> None:
        blank.clear()
        seen.clear()
        for found in dead.values():
            found.clear()

    return _watch(method, on_created, verify, spot_check, forget, is_loaded)


def parts_of(shard_id: Any, count: int) -> Iterable[object]:
    """Return the parts of a fused matrix that a tensor with this shard id fills."""
    return range(count) if shard_id is None else shard_id if isinstance(shard_id, tuple) else [shard_id]


def part_rows(module: Any) -> list[int]:
    """Return the rows of each part of a linear layer as the layer states them, without vLLM's padding."""
    if isinstance(module, ParallelLMHead):
        return [module.org_vocab_size]
    parts: list[int] = getattr(module, "output_sizes", None) or [module.output_size]
    return parts[:-1] if getattr(module, "padding_size", 0) else parts


def watch_linear(method: Any, module: Any, dialect: Dialect, is_loaded: bool = True) -> Callable[[], None]:
    """Check a linear layer's tensors each time that they load. Return what prepares the checks for an update."""
    parts = part_rows(module)
    seen: dict[str, set[object]] = {name: set() for name in dialect.needed}
    blank: list[str] = []
    check = LinearCheck(method, module)
    # A draft model's head may stay empty, to be replaced by the target's.
    may_stay_empty = isinstance(module, ParallelLMHead) and get_current_vllm_config().speculative_config is not None

    def watched(name: str, load: Any) -> Any:
        @wraps(load)
        def loader(param: Any, loaded_weight: Tensor, *shard: Any, **named_shard: Any) -> Any:
            shard_id = next(iter((*shard, *named_shard.values())), None)
            # The sizes of q, k and v count a KV head once for each rank that has a copy.
            rows = parts[shard_id] if isinstance(shard_id, int) else parts[0] if len(parts) == 1 else None
            # So does that of a part which every rank holds whole.
            if rows and len(parts) > 1:
                whole = stored_shape(dialect, name, rows // module.tp_size, module.input_size)
                rows //= module.tp_size if loaded_weight.shape == whole else 1
            where = f"{module.prefix}: {name}" + ("" if shard_id is None else f" of part {shard_id}")
            tensor = checked(loaded_weight, where, dialect, name, rows, module.input_size)
            if is_blank(tensor):
                blank.append(where)
            seen[name].update(parts_of(shard_id, len(parts)))
            return load(param, tensor, *shard, **named_shard)

        return loader

    def on_created() -> None:
        for name in dialect.needed:
            parameter = getattr(module, name)
            parameter.weight_loader = watched(name, parameter.weight_loader)

    def verify() -> None:
        if may_stay_empty and not any(seen.values()):
            check.is_due = False
            return
        for name, loaded in seen.items():
            if len(loaded) < len(parts):
                which = f" for {len(parts) - len(loaded)} of its {len(parts)} parts" if loaded else ""
                raise PluginError(f"{module.prefix}: {name} is missing from the checkpoint{which}")
            if name != dialect.codes and bad_values(getattr(module, name).data, dialect, name).any():
                raise PluginError(f"{module.prefix}: {name} holds a scale that is not finite")
        if blank:
            raise PluginError(f"{blank[0]} is all zeros. {ADVICE}")
        check.keep_weight()

    def forget() -> None:
        blank.clear()
        for found in seen.values():
            found.clear()

    return _watch(method, on_created, verify, check, forget, is_loaded)
