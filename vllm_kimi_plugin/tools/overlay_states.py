"""Find out what each overlay does to the installed vLLM."""

from importlib import import_module

from vllm_kimi_plugin.integration.patches.overlays import OVERLAYS, apply_overlay
from vllm_kimi_plugin.overlays.overlay import OTHER_GPU, UNRECOGNIZED


def overlay_states(as_fnuz: bool = False) -> list[dict[str, str]]:
    """Imports every target. `as_fnuz` applies those of gfx942 too, so the process must not serve afterwards."""
    states = []
    for overlay in OVERLAYS:
        for target in overlay.targets:
            try:
                state = apply_overlay(overlay, module := import_module(target))
                if as_fnuz and state == OTHER_GPU:
                    state = overlay.apply_as_fnuz(module)
            except ImportError as error:
                state = f"{UNRECOGNIZED}: {error}"
            facts = {key: getattr(overlay, key) for key in ("name", "fault", "upstream", "delete_when")}
            states.append({**facts, "target": target, "state": state})
    return states
