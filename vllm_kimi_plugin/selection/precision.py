"""Which kernels round more than the checkpoint asks for."""

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel
from vllm_kimi_plugin.settings import Backend


def adds_rounding(name: str, layer: Layer, deployment: Deployment) -> bool:
    """Say whether a backend of the plugin's, or a kernel of vLLM's, rounds more than the checkpoint asks for."""
    if name in (Backend.W4A8, Backend.FP8_COMPUTE):
        return True
    if name == Backend.ADAPTIVE:
        return not deployment.repeatable
    # Otherwise vLLM's kernels round activations as the checkpoint's config says, or less.
    if not (isinstance(layer.scheme, Dialect) and layer.scheme.weight_only):
        return False
    if name == VllmKernel.AITER and layer.is_moe and layer.format == "mxfp4":
        # Only the SiTU kernel can be told to keep them, and `precision_variables` tells it.
        return not (layer.has_situ and (deployment.is_exact or deployment.strict_precision))
    return name == VllmKernel.HUMMING_FP8
