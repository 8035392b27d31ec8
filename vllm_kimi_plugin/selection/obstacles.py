"""Why a backend of ours cannot run a layer, and what the user can do about it."""

from collections.abc import Iterator
from typing import NamedTuple

from vllm_kimi_plugin.formats import KERNEL_FORMATS
from vllm_kimi_plugin.formats.dialects.dialect import Uncovered
from vllm_kimi_plugin.kernels.shapes import MAX_COLUMNS, MAX_EXPERTS, STEP, MoEShape
from vllm_kimi_plugin.selection.features import FEATURE_OF_SOURCE, Feature
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.settings import Backend

OTHER_CHECKPOINT = "Only a checkpoint without that can avoid it"
OTHER_VLLM = "Use a release of vLLM that the plugin supports"
_OTHER_LAYOUT = "Choose another --tensor-parallel-size, or add --enable-expert-parallel"


class Obstacle(NamedTuple):
    """Says why a backend cannot run a layer, and what the user can do about it."""

    reason: str
    way_out: str = OTHER_CHECKPOINT


def _to_every_backend(layer: Layer, deployment: Deployment) -> Iterator[Obstacle]:
    if deployment.gpu is None:
        yield Obstacle("this device is not an sm90, gfx942 or gfx950 GPU")
    if cause := deployment.gaps.get(FEATURE_OF_SOURCE.get(str(layer.source), Feature.PLUGIN)):
        yield Obstacle(cause, OTHER_VLLM)
    if isinstance(layer.scheme, Uncovered):
        yield Obstacle(layer.scheme.reason)
        return
    if layer.uncovered_feature:
        yield Obstacle(f"the kernels do not cover {layer.uncovered_feature}", layer.way_out or OTHER_CHECKPOINT)
    # Loading cuts larger groups down to 32.
    group_size = min(layer.scheme.format.group_size, 32)
    for width in layer.shape.widths:
        if width % group_size:
            yield Obstacle(f"a width of {width} on this rank cuts through scale groups of {group_size}", _OTHER_LAYOUT)
        if width > MAX_COLUMNS:
            yield Obstacle(
                f"a width of {width} on this rank is over the kernels' limit of {MAX_COLUMNS}", _OTHER_LAYOUT
            )


def uncovered(layer: Layer, deployment: Deployment) -> str | None:
    """Say what rules out every backend of ours, or return None if nothing does."""
    return next((one.reason for one in _to_every_backend(layer, deployment)), None)


def obstacles(backend: str, layer: Layer, deployment: Deployment) -> Iterator[Obstacle]:
    """Yield what keeps a backend from a layer, with the weightiest first."""
    is_converted, shape = backend == Backend.FP8_COMPUTE, layer.shape
    # A kernel that the user named can be one of fp8-compute's.
    if layer.user_choice and not (is_converted and layer.user_kernel):
        yield Obstacle(f"{layer.user_choice} chooses vLLM's kernel", f"Leave out {layer.user_choice}")
    yield from _to_every_backend(layer, deployment)
    if isinstance(layer.scheme, Uncovered):
        return
    features = (Feature.EXPERTS, Feature.FP8_EXPERTS) if layer.is_moe else (Feature.LINEAR, Feature.FP8_LINEAR)
    if cause := deployment.gaps.get(features[is_converted]):
        yield Obstacle(cause, OTHER_VLLM)
    if deployment.strict_precision and not (backend == Backend.W4A16 and layer.scheme.weight_only):
        reason = "VLLM_STRICT_QUANT_SCHEME=1 forbids changing the checkpoint's precision"
        yield Obstacle(reason, "Unset VLLM_STRICT_QUANT_SCHEME")
    if not is_converted and not layer.scheme.four_bit:
        yield Obstacle("the weights are not 4-bit")
    if not is_converted and KERNEL_FORMATS.get(layer.format) != layer.scheme.format:
        yield Obstacle(f"the kernels cannot read {layer.format}")
    if not is_converted and isinstance(shape, MoEShape) and shape.local_experts > MAX_EXPERTS:
        reason = f"{shape.local_experts} experts on this rank are over the kernels' limit of {MAX_EXPERTS}"
        yield Obstacle(reason, _OTHER_LAYOUT)
    if is_converted and isinstance(shape, MoEShape) and shape.hidden % STEP:
        yield Obstacle(f"a hidden size of {shape.hidden} does not divide into blocks of {STEP}")


def obstacle(backend: str, layer: Layer, deployment: Deployment) -> str | None:
    """Return the first reason why this backend cannot run the layer, or None if it can."""
    return next((one.reason for one in obstacles(backend, layer, deployment)), None)
