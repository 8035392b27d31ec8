"""Why a backend of ours cannot run a layer."""

from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.formats.dialects.dialect import Uncovered
from vllm_kimi_plugin.kernels.shapes import MAX_COLUMNS, MAX_EXPERTS, STEP, MoEShape
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.settings import Backend


def uncovered(layer: Layer, deployment: Deployment) -> str | None:
    """What rules out every backend of ours."""
    if deployment.gpu is None:
        return "this device is not an sm90, gfx942 or gfx950 GPU"
    if isinstance(layer.scheme, Uncovered):
        return layer.scheme.reason
    if layer.uncovered_feature:
        return f"the kernels do not cover {layer.uncovered_feature}"
    shape, group_size = layer.shape, layer.scheme.format.group_size
    for width in (shape.hidden, shape.intermediate) if isinstance(shape, MoEShape) else (shape.inputs,):
        if width % group_size:
            return f"a width of {width} on this rank cuts through scale groups of {group_size}"
        if width > MAX_COLUMNS:
            return f"a width of {width} on this rank is over the kernels' limit of {MAX_COLUMNS}"
    return None


def obstacle(backend: str, layer: Layer, deployment: Deployment) -> str | None:
    # A kernel that the user named can be one of fp8-compute's.
    if layer.user_choice and not (backend == Backend.FP8_COMPUTE and layer.user_kernel):
        return f"{layer.user_choice} chooses vLLM's kernel"
    if reason := uncovered(layer, deployment):
        return reason
    assert not isinstance(layer.scheme, Uncovered)
    if deployment.strict_precision and not (backend == Backend.W4A16 and layer.scheme.weight_only):
        return "VLLM_STRICT_QUANT_SCHEME=1 forbids changing the checkpoint's precision"
    if backend != Backend.FP8_COMPUTE and not layer.scheme.four_bit:
        return "the weights are not 4-bit"
    if backend != Backend.FP8_COMPUTE and FORMATS.get(layer.format) != layer.scheme.format:
        return f"the kernels cannot read {layer.format}"
    if backend != Backend.FP8_COMPUTE and isinstance(layer.shape, MoEShape) and layer.shape.local_experts > MAX_EXPERTS:
        return f"{layer.shape.local_experts} experts on this rank are over the kernels' limit of {MAX_EXPERTS}"
    if backend == Backend.FP8_COMPUTE and isinstance(layer.shape, MoEShape) and layer.shape.hidden % STEP:
        return f"a hidden size of {layer.shape.hidden} does not divide into blocks of {STEP}"
    return None
