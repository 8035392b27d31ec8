"""Give a layer our method or stock's."""

from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config

from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Uncovered
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.describe import describe_deployment, describe_layer
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.linear_method import KimiLinearMethod
from vllm_kimi_plugin.integration.moe_method import KimiMoEMethod
from vllm_kimi_plugin.selection.backend import select_backend


def _with_nvfp4_kernel(kernel: str, build_stock: Callable[[], Any]) -> Any:
    config = get_current_vllm_config().kernel_config
    original = config.linear_backend_per_quant
    override = dict.fromkeys(("nvfp4_w4a16", "nvfp4_w4a4"), kernel.replace("-", "_"))
    config.linear_backend_per_quant = {**(original or {}), **override}
    try:
        return build_stock()
    finally:
        config.linear_backend_per_quant = original


def choose_method(
    quant_config: Any, module: Any, prefix: str, scheme: Dialect | Uncovered, build_stock: Callable[[], Any]
) -> Any:
    """Stock is built only if it is chosen: it picks a kernel in its constructor, and may refuse there."""
    device = Device.current
    layer = describe_layer(quant_config, module, prefix, scheme)
    selection = select_backend(layer, describe_deployment(device.gpu()))
    backend, reason = selection.chosen.backend, selection.chosen.reason

    kernel = device.stand_in(layer, backend)
    if kernel is None and backend != "stock":
        spans_data_parallel = layer.is_moe and module.moe_config.dp_size * module.moe_config.pcp_size > 1
        kernel = device.checked_kernel(layer, selection, module.params_dtype, spans_data_parallel)
        if kernel is None:
            backend, reason = "stock", "the plugin's kernels failed their self-check"
            kernel = device.stand_in(layer, backend)
    decisions.announce(layer.kind, layer.format, backend, f"{reason}; {kernel.description}" if kernel else reason)

    if kernel is None:
        return _with_nvfp4_kernel(selection.stock_kernel, build_stock) if selection.stock_kernel else build_stock()
    assert isinstance(scheme, Dialect)
    if layer.is_moe:
        return KimiMoEMethod(module.moe_config, scheme, kernel)
    return KimiLinearMethod(scheme, kernel)
