"""Apply each overlay as its target is imported."""

from functools import partial
from types import ModuleType

from vllm_kimi_plugin.integration.patches import compat, probes
from vllm_kimi_plugin.integration.patches.after_import import after_import
from vllm_kimi_plugin.overlays import modelopt_fp8_fnuz, nvfp4_global_scales, v4_indexer_fnuz
from vllm_kimi_plugin.overlays.overlay import UNRECOGNIZED, Overlay

OVERLAYS = (v4_indexer_fnuz.OVERLAY, modelopt_fp8_fnuz.OVERLAY, nvfp4_global_scales.OVERLAY)


def apply_overlay(overlay: Overlay, module: ModuleType) -> str:
    """Apply an overlay to a module of vLLM's, and return the overlay's state."""
    with compat.or_step_aside():
        from vllm_kimi_plugin.integration.device import Device

        probes.probed_platform()
        return overlay.apply(module, is_covered=Device.current.arch() is not None)
    return UNRECOGNIZED


def install_overlays() -> None:
    """Have each overlay applied as soon as its module is imported."""
    for overlay in OVERLAYS:
        for target in overlay.targets:
            after_import(target, partial(apply_overlay, overlay))
