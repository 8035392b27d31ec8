"""Keep a layer of `adaptive` exact if the FP8 reader would distort its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.ranks import Ranks
from vllm_kimi_plugin.integration.verified import check_kernels
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.scales import raised_groups
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.settings import BACKEND, Backend

Settle = Callable[[Any, Sequence[QuantizedWeight]], Any]
"""From a layer's kernel and its loaded weights to the kernel that serves them."""


def keep_kernel(kernel: Any, _weights: Sequence[QuantizedWeight]) -> Any:
    """Return the kernel unchanged, for a layer that is built only as a trial."""
    return kernel


@dataclass
class ExactLayers:
    """Decides for the layers of one model in this worker, each time that one has been loaded."""

    self_check: bool
    starts_with_dummies: bool
    """Random scales of any size would keep every layer exact, and a benchmark would time the wrong reader."""
    is_eager: bool
    """Otherwise graphs keep each layer's kernel as the first load left it."""
    _loaded: set[str] = field(default_factory=set)
    _checked: set[str] = field(default_factory=set)

    def _check(self, name: str, layer: Layer, kernel: Any, dtype: Any) -> None:
        """Start-up has compiled and checked the exact reader only up to the switch."""
        if not self.self_check or not isinstance(kernel, MoEKernel | LinearKernel) or kernel.key in self._checked:
            return
        result = check_kernels(layer.shape, kernel.layout, kernel.schedule, dtype, layer.is_batched)
        if isinstance(result, str):
            raise PluginError(f"{name} must stay exact, and those kernels FAILED THEIR SELF-CHECK ({result})")
        self._checked.add(kernel.key)

    def kernel_for(self, layer: Layer, module: Any, kernel: Any, weights: Sequence[QuantizedWeight]) -> Any:
        """Return `kernel`, or one that reads the same packing exactly at every batch size."""
        name = module.layer_name if layer.is_moe else module.prefix
        is_reload = name in self._loaded
        self._loaded.add(name)
        if kernel.exact_tokens is not None and name.endswith("kv_b_proj"):
            # vLLM multiplies it by a large identity matrix at load, and then decodes with the result.
            self._check(name, layer, kernel := kernel.always_exact(), module.params_dtype)
        if kernel.exact_tokens is None or (self.starts_with_dummies and not is_reload):
            return kernel
        groups = sum(raised_groups(weight, kernel.layout) for weight in weights)
        if layer.is_moe and module.moe_config.moe_parallel_config.enable_eplb:
            # Any of the layer's experts may move to this rank.
            groups = sum(Ranks(spans_data_parallel=True).gather(groups).values())
        if not groups:
            return kernel
        if is_reload and not self.is_eager:
            raise PluginError(
                f"{name} must stay exact after this reload, because FP8 would distort {groups} of its groups of "
                "weights, but the server's graphs already read it as FP8. Restart the server with these weights, or "
                f"with {BACKEND}={Backend.W4A16}."
            )
        kernel = kernel.always_exact()
        self._check(name, layer, kernel, module.params_dtype)
        decisions.announce_exact_layer(layer.kind, layer.format, Backend.ADAPTIVE, name, groups)
        return kernel
