"""Build stock's method with a kernel that it would not pick itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import get_current_vllm_config

from vllm_kimi_plugin.hardware import GFX950
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.patches.temporary import overridden, pinned_variable
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel

HUMMING_INPUTS = "VLLM_HUMMING_INPUT_QUANT_CONFIG"


@contextmanager
def linear_backend(name: str, *quantizations: str) -> Iterator[None]:
    config = get_current_vllm_config().kernel_config
    overrides = {**(config.linear_backend_per_quant or {}), **dict.fromkeys(quantizations, name)}
    with overridden(config, "linear_backend_per_quant", overrides):
        yield


def _humming_with_fp8(layer: Layer, build_stock: Callable[[], Any]) -> Any:
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym

    method = build_stock()
    if layer.format == "mxfp4":
        method.activation_key = kFp8Dynamic128Sym
    else:
        # Left set, the variable would reach the dense layers too.
        with_fp8 = pinned_variable(HUMMING_INPUTS, {"dtype": "float8e4m3"})
        method.process_weights_after_loading = with_fp8(method.process_weights_after_loading)
    return method


def _flydsl(module: Any, build_stock: Callable[[], Any]) -> Any:
    if Device.current.arch() == GFX950:
        with overridden(get_current_vllm_config().kernel_config, "moe_backend", "flydsl"):
            return build_stock()
    from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16WeightFormat, select_wna16_moe_backend
    from vllm.model_executor.layers.quantization.utils.quant_utils import kInt4Static32

    # vLLM offers this kernel only to weights that it quantized itself. Those have the checkpoint's layout.
    module.moe_config.moe_backend = "triton"
    method = build_stock()
    module.moe_config.moe_backend = "aiter"
    selected = select_wna16_moe_backend(module.moe_config, kInt4Static32, WNA16WeightFormat(4, 32), False, False)
    method.wna16_backend, method.experts_cls = selected
    return method


def steered_method(layer: Layer, module: Any, kernel: str, build_stock: Callable[[], Any]) -> Any:
    """Build vLLM's own method for the layer, but with this kernel."""
    if kernel == VllmKernel.HUMMING_FP8:
        return _humming_with_fp8(layer, build_stock)
    if kernel == VllmKernel.FLYDSL:
        return _flydsl(module, build_stock)
    name = Device.current.vllm_backend(kernel)
    if layer.is_moe:
        module.moe_config.moe_backend = name
        return build_stock()
    with linear_backend(name, "nvfp4_w4a16", "nvfp4_w4a4"):
        return build_stock()
