"""Ask vLLM which kernel a layer has, or would get."""

import logging
import sys
import textwrap
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group

from vllm_kimi_plugin.errors import StockRefusalError, logger
from vllm_kimi_plugin.integration.deployment import captures_routes
from vllm_kimi_plugin.integration.patches.probes import gap, is_raised_by_plugin
from vllm_kimi_plugin.integration.patches.temporary import overridden, undoer
from vllm_kimi_plugin.integration.patches.versions import kernel_of_class, layer_kernels
from vllm_kimi_plugin.kernels.shapes import LinearShape
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.selection.stock import REFUSES
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel

_NO_REFUSALS = (AttributeError, NameError, TypeError)
"""These come from a bug or from a changed vLLM. Only a steered choice may also have met a library that differs."""


class Built(NamedTuple):
    kernel: str
    """As the selector and profiles name it."""
    class_name: str


def _has_fp8_activations(method: Any) -> bool:
    if gap(Feature.HUMMING_FP8):
        return False
    from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod

    return isinstance(method, Mxfp4MoEMethod) and method.activation_key is not None


def read_back(module: Any) -> Built:
    """Return the kernel of a layer whose weights have been created. Most linear methods choose it only then."""
    name = next(kernel for path, _, kernel in layer_kernels(module) if not path)
    kernel = kernel_of_class(name)
    with_fp8 = kernel == VllmKernel.HUMMING and _has_fp8_activations(module.quant_method)
    return Built(VllmKernel.HUMMING_FP8 if with_fp8 else kernel, name)


def _late_refusal(module: Any) -> str | None:
    """Say what vLLM would hold against these experts' method only later, or once the weights are loaded."""
    method = module.quant_method
    if module.moe_config.moe_parallel_config.enable_eplb and not method.supports_eplb:
        return f"{type(method).__name__} does not support EPLB"
    if captures_routes(get_current_vllm_config()) and method.is_monolithic:
        experts = getattr(method, "experts_cls", None)
        if gap(Feature.ROUTES) or not (experts and experts.__new__(experts).supports_routing_replay_capture()):
            return "it routes by itself, and cannot serve --enable-return-routed-experts"
    return None


def around_creation(method: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Have a new method create its weights within `context`. That leaves no trace on the method."""
    create = method.create_weights

    def create_within(*arguments: Any, **named: Any) -> None:
        if vars(method).get("create_weights") is create_within:
            del method.create_weights
        with context():
            create(*arguments, **named)

    method.create_weights = create_within


def _create_weights(module: Any, layer: Layer, method: Any) -> None:
    """What is left of the layer's constructor once it has its method."""
    module.quant_method, common = method, {"params_dtype": module.params_dtype, "weight_loader": module.weight_loader}
    if isinstance(layer.shape, LinearShape):
        group = get_tp_group()
        vars(module).setdefault("tp_size", group.world_size)
        vars(module).setdefault("tp_rank", group.rank_in_group)
        parts = getattr(module, "output_partition_sizes", [layer.shape.outputs])
        method.create_weights(module, layer.shape.inputs, parts, module.input_size, module.output_size, **common)
        return
    moe = module.moe_config
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    hidden, width = method.maybe_roundup_sizes(*sizes, moe.in_dtype, moe.moe_parallel_config)
    module.hidden_size = moe.hidden_dim = hidden
    module.intermediate_size_per_partition = moe.intermediate_size_per_partition = width
    method.create_weights(
        layer=module, num_experts=moe.num_local_experts, hidden_size=hidden, intermediate_size_per_partition=width,
        unpadded_hidden_size=moe.hidden_dim_unpadded, global_num_experts=moe.num_experts, **common,
    )  # fmt: skip


@dataclass(frozen=True)
class Trial:
    kernel: str
    refusal: str | None = None
    records: list[logging.LogRecord] = field(default_factory=list)

    def release_log(self) -> None:
        """Log what vLLM said in a trial that is then carried out, since vLLM would not say it a second time."""
        for record in self.records:
            logging.getLogger("vllm").handle(record)


def try_building(module: Any, layer: Layer, build: Callable[[], Any], is_steered: bool = False) -> Trial:
    """Build a method and its weights on the meta device, and leave the layer as it was."""
    undo, held = undoer(module), BufferingHandler(sys.maxsize)
    try:
        with overridden(logging.getLogger("vllm"), "handlers", [held]), torch.device("meta"):
            _create_weights(module, layer, build())
        if layer.is_moe and (refusal := _late_refusal(module)):
            return Trial(REFUSES, refusal, held.buffer)
        return Trial(read_back(module).kernel, records=held.buffer)
    except Exception as error:  # vLLM refuses with assertions, and with errors of many kinds.
        is_ours = is_raised_by_plugin(error) and not isinstance(error, StockRefusalError)
        if is_ours or (isinstance(error, _NO_REFUSALS) and not is_steered):
            raise
        logger.debug("vllm-kimi: vLLM refused to build %s", layer, exc_info=True)
        return Trial(REFUSES, textwrap.shorten(f"{type(error).__name__}: {error}", 300), held.buffer)
    finally:
        undo()
