"""From a choice to a method. Each method is imported only once chosen, since a vLLM may lack what another needs."""

from collections.abc import Callable
from typing import Any

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.loading.exact_layers import Settle
from vllm_kimi_plugin.integration.loading.ledger import RecordReceipt
from vllm_kimi_plugin.integration.methods.steering import linear_backend, steered_method
from vllm_kimi_plugin.integration.patches.probes import is_raised_by_plugin
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.selection.backend import Candidate
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel

Recorder = Callable[[str], RecordReceipt]
"""Takes a layer's name."""


def plugin_method(layer: Layer, module: Any, kernel: Any, recorder: Recorder, settle: Settle) -> Any:
    """Return the quantization method that loads a layer and runs it on the plugin's kernel."""
    assert isinstance(layer.scheme, Dialect)
    if isinstance(layer.shape, MoEShape):
        from vllm_kimi_plugin.integration.methods.moe import KimiMoEMethod

        return KimiMoEMethod(
            module.moe_config, layer.scheme, recorder(module.layer_name), layer.shape.intermediate, kernel, settle
        )
    from vllm_kimi_plugin.integration.methods.linear import KimiLinearMethod

    return KimiLinearMethod(layer.scheme, recorder(module.prefix), kernel, settle)


def _fp8_method(layer: Layer, module: Any, kernel: str, recorder: Recorder) -> Any:
    assert isinstance(layer.scheme, Dialect)
    name = Device.current.vllm_backend(kernel)
    if isinstance(layer.shape, MoEShape):
        from vllm_kimi_plugin.integration.methods.fp8_moe import KimiFp8MoEMethod

        module.moe_config.moe_backend = name
        return KimiFp8MoEMethod(module, layer.scheme, recorder(module.layer_name), layer.shape.intermediate)
    from vllm_kimi_plugin.integration.methods.fp8_linear import KimiFp8LinearMethod

    with linear_backend(name, "fp8_block_w8a8"):
        return KimiFp8LinearMethod(layer.scheme, recorder(module.prefix), layer.shape, module.params_dtype)


def fp8_method(layer: Layer, module: Any, kernel: str, recorder: Recorder) -> tuple[Any, str]:
    """Return the method for `fp8-compute` and its kernel, which is Triton's if the one asked for does not apply."""
    try:
        return _fp8_method(layer, module, kernel, recorder), kernel
    except ValueError as error:
        if is_raised_by_plugin(error):
            raise
        if layer.user_kernel:
            raise PluginError(f"{layer.user_choice} cannot run fp8-compute's {layer.kind}: {error}") from error
        logger.debug("vllm-kimi: %s does not apply: %s", kernel, error)
        return _fp8_method(layer, module, VllmKernel.TRITON, recorder), VllmKernel.TRITON


def stock_method(layer: Layer, module: Any, chosen: Candidate, build_stock: Callable[[], Any]) -> Any:
    return steered_method(layer, module, chosen.kernel, build_stock) if chosen.steered else build_stock()
