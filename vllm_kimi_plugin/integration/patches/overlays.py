"""Apply each overlay as its target is imported."""

from functools import partial
from importlib import import_module
from types import ModuleType

from vllm_kimi_plugin.integration.patches import compat
from vllm_kimi_plugin.integration.patches.after_import import after_import
from vllm_kimi_plugin.overlays import modelopt_fp8_fnuz, nvfp4_global_scales, v4_indexer_fnuz
from vllm_kimi_plugin.overlays.overlay import OTHER_GPU, UNRECOGNIZED, Overlay

OVERLAYS = (v4_indexer_fnuz.OVERLAY, modelopt_fp8_fnuz.OVERLAY, nvfp4_global_scales.OVERLAY)


def _apply(overlay: Overlay, module: ModuleType) -> str:
    with compat.or_step_aside():
        from vllm_kimi_plugin.integration.device import Device

        return overlay.apply(module, is_covered=Device.current.arch() is not None)
    return UNRECOGNIZED


def install_overlays() -> None:
    for overlay in OVERLAYS:
        for target in overlay.targets:
            after_import(target, partial(_apply, overlay))


def overlay_states(as_fnuz: bool = False) -> list[dict[str, str]]:
    """Imports every target. `as_fnuz` applies those of gfx942 too, so the process must not serve afterwards."""
    states = []
    for overlay in OVERLAYS:
        for target in overlay.targets:
            try:
                state = _apply(overlay, module := import_module(target))
                if as_fnuz and state == OTHER_GPU:
                    state = overlay.apply_as_fnuz(module)
            except ImportError as error:
                state = f"{UNRECOGNIZED}: {error}"
            facts = {key: getattr(overlay, key) for key in ("name", "fault", "upstream", "delete_when")}
            states.append({**facts, "target": target, "state": state})
    return states
