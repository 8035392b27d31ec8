"""AITER's defaults that would spoil results, and what the plugin sets in their place."""

from collections.abc import Collection, Iterable

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.hardware import GFX950
from vllm_kimi_plugin.selection.backend import select_backend
from vllm_kimi_plugin.selection.request import AITER, Deployment, Layer
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel
from vllm_kimi_plugin.settings import AUTO, Backend

SITU_ACTIVATIONS = f"{AITER}_MOE_SITUV2"


def _left_to_auto(layers: Iterable[Layer], deployment: Deployment) -> list[Layer]:
    experts = (layer for layer in layers if layer.is_moe and deployment.aiter_moe)
    return [layer for layer in experts if deployment.settings.request_for(layer.format)[1] == AUTO]


def situ_activations(deployment: Deployment) -> str:
    """Return the value of SITU_ACTIVATIONS that keeps the precision that the user asked for."""
    return "a16w4" if deployment.strict_precision or deployment.is_exact else "a8w4"


def precision_variables(layers: Iterable[Layer], deployment: Deployment, users: Collection[str]) -> dict[str, str]:
    """AITER's SiTU kernel rounds activations to 4 bits unless told not to. `users` are the variables that are set."""
    if deployment.gpu is None or deployment.gpu.arch != GFX950 or SITU_ACTIVATIONS in users:
        return {}
    for layer in _left_to_auto(layers, deployment):
        is_weight_only = isinstance(layer.scheme, Dialect) and layer.scheme.weight_only
        if layer.has_situ and layer.format == "mxfp4" and is_weight_only:
            return {SITU_ACTIVATIONS: situ_activations(deployment)}
    return {}


def runs_flydsl(layers: Iterable[Layer], deployment: Deployment) -> bool:
    """Say whether `auto` runs experts on FlyDSL, which is reported to be wrong beside `fuse_allreduce_rms`."""
    choices = (select_backend(layer, deployment).chosen for layer in _left_to_auto(layers, deployment))
    return any(choice.backend == Backend.STOCK and choice.kernel == VllmKernel.FLYDSL for choice in choices)
