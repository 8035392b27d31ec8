"""Give a layer our method or stock's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.integration import compat, decisions
from vllm_kimi_plugin.integration.deployment import describe_deployment
from vllm_kimi_plugin.integration.describe import describe_layer
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.loading.ledger import Ledger
from vllm_kimi_plugin.integration.loading.spot_check import SpotChecks
from vllm_kimi_plugin.integration.loading.watch import watch_experts, watch_linear
from vllm_kimi_plugin.integration.methods.build import fp8_method, plugin_method, stock_method
from vllm_kimi_plugin.integration.ranks import Ranks
from vllm_kimi_plugin.integration.verified import verified_kernel
from vllm_kimi_plugin.selection.backend import Candidate, select_backend
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.selection.stock import stock_kernel

_UNWATCHED_LOAD_FORMATS = ("dummy", "tensorizer")


@dataclass
class Takeovers:
    """Those of one model in this worker."""

    model_config: Any
    deployment: Deployment
    is_watching: bool
    ledger: Ledger
    spot_checks: SpotChecks = field(default_factory=SpotChecks)
    _resolved: dict[Layer, tuple[Candidate, Any]] = field(default_factory=dict)

    def _resolve(self, layer: Layer, module: Any) -> tuple[Candidate, Any]:
        """The choice, and the kernel if it is ours."""
        ranks = Ranks(layer.is_moe and module.moe_config.dp_size * module.moe_config.pcp_size > 1)
        # Nodes may differ in their profiles and libraries.
        deployment = ranks.first(self.deployment)
        selection = select_backend(layer, deployment)
        chosen, device = selection.chosen, Device.current
        kernel = device.stand_in(layer, chosen.backend)
        if kernel is None and chosen.backend in ("w4a8", "w4a16"):
            kernel = verified_kernel(layer, selection, deployment, module.params_dtype, ranks)
            if kernel is None:
                chosen = Candidate(
                    "stock", stock_kernel(layer, deployment), True, "the plugin's kernels failed their self-check"
                )
                kernel = device.stand_in(layer, "stock")
        return chosen, kernel

    def build(self, layer: Layer, module: Any, build_stock: Callable[[], Any]) -> Any:
        """Stock is built only if it is chosen: it picks a kernel in its constructor, and may refuse there."""
        if layer not in self._resolved:
            self._resolved[layer] = self._resolve(layer, module)
        chosen, kernel = self._resolved[layer]
        record = partial(self.ledger.expect, layer, chosen.backend)
        announce = partial(decisions.announce, layer.kind, layer.format, chosen.backend)
        if kernel is not None:
            announce(chosen.kernel, f"{chosen.reason}; {kernel.description}")
            method = plugin_method(layer, module, kernel, record)
        elif chosen.backend == "stock":
            announce(chosen.kernel, chosen.reason)
            method = stock_method(layer, module, chosen, build_stock)
        else:
            method, kernel_name = fp8_method(layer, module, chosen.kernel, record)
            announce(kernel_name, chosen.reason)

        is_ours = kernel is not None or chosen.backend != "stock"
        # AITER's MXFP4 kernel becomes stock's default once we switch AITER on.
        is_steered = chosen.steered or (chosen.kernel == "aiter" and layer.source in ("kimi-k3", "deepseek-v4"))
        if self.is_watching and isinstance(layer.scheme, Dialect):
            if layer.is_moe and (is_ours or (is_steered and self.deployment.settings.backend != "stock")):
                watch_experts(method, module, layer, self.spot_checks.enroll(module, layer, kernel))
            elif is_ours:
                watch_linear(method, module, layer.scheme)
        return method


_current: Takeovers | None = None


def _takeovers() -> Takeovers:
    global _current
    config = get_current_vllm_config()
    if _current is None or _current.model_config is not config.model_config:
        compat.probe_layers()
        deployment = describe_deployment(config)
        is_watching = deployment.settings.self_check and config.load_config.load_format not in _UNWATCHED_LOAD_FORMATS
        _current = Takeovers(config.model_config, deployment, is_watching, Ledger(deployment.settings.receipt))
    return _current


def method_builder(quant_config: Any, module: Any, prefix: str, build_stock: Callable[[], Any]) -> Callable[[], Any]:
    """Looks at the layer and changes nothing, so that the plugin can still step aside."""
    if isinstance(module, RoutedExperts):
        scheme = quant_config.experts_scheme(module, prefix)
    else:
        scheme = quant_config.linear_scheme(module, prefix) if isinstance(module, LinearBase) else None
    if scheme is None:
        return build_stock
    return partial(_takeovers().build, describe_layer(quant_config, module, prefix, scheme), module, build_stock)
