"""What to tell a user whose layer went to one of vLLM's kernels, because of a flag, a variable or a field."""

from dataclasses import replace

from vllm_kimi_plugin.selection.backend import select_backend
from vllm_kimi_plugin.selection.obstacles import Obstacle, obstacles
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.selection.stock import EMULATION, REFUSES, UNKNOWN, is_tuned, stock_kernel
from vllm_kimi_plugin.settings import AUTO, STOCK_NVFP4_KERNELS, Backend


def _without_choice(layer: Layer) -> Layer:
    return replace(layer, user_choice=None, user_kernel=None, stock=None)


def what_auto_would_run(layer: Layer, deployment: Deployment) -> str | None:
    """Return a sentence for a layer whose kernel the user named with an option of vLLM's."""
    if not layer.user_kernel or deployment.gpu is None or deployment.settings.request_for(layer.format)[1] != AUTO:
        return None
    name = select_backend(_without_choice(layer), deployment).chosen.name
    choice = "vLLM's own choice" if name == UNKNOWN else name
    return f"Without {layer.user_choice}, `auto` would run the {layer.format} {layer.kind} on {choice}."


def downgrade(layer: Layer, deployment: Deployment, kernel: str) -> tuple[str, str] | None:
    """Return the cause and a warning, if a 4-bit layer is on emulation or the generic kernel when it need not be.

    `kernel` is the one of vLLM's that it got. A user who asked for `stock` needs no warning.
    """
    variable, request = deployment.settings.request_for(layer.format)
    if deployment.gpu is None or not layer.scheme.four_bit or request == Backend.STOCK:
        return None
    if kernel == UNKNOWN:
        kernel = stock_kernel(replace(_without_choice(layer), uncovered_feature=None), deployment)
    if kernel in (UNKNOWN, REFUSES) or is_tuned(kernel, layer, deployment.gpu.arch):
        return None
    named = Obstacle(f"{variable}={request} leaves them to vLLM", f"Unset {variable}")
    found = named if request in STOCK_NVFP4_KERNELS else next(obstacles(Backend.W4A16, layer, deployment), None)
    if found is None:
        return None  # A measurement chose the kernel, or ours failed their self-check, which has its own warning.
    where = "emulation" if kernel == EMULATION else f"generic kernel ({kernel})"
    warning = f"the {layer.format} {layer.kind} run on vLLM's slow {where}, because {found.reason}. {found.way_out}."
    return found.reason, " ".join(filter(None, (warning, what_auto_would_run(layer, deployment))))
