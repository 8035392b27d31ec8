"""What "stock" means: vLLM with the kernels that its official recipe for a model selects.

The recipes are at https://github.com/vllm-project/recipes. `plan` names stock's kernels from here, and `compare` starts
its baseline from here. Their other options, such as a lossy all-reduce, help with the plugin as much as without it.
"""

import os
from collections.abc import Iterable
from typing import NamedTuple

from vllm_kimi_plugin.hardware import GFX950, Architecture
from vllm_kimi_plugin.selection.aiter import SITU_ACTIVATIONS
from vllm_kimi_plugin.selection.request import AITER, Deployment, Layer
from vllm_kimi_plugin.selection.stock import switchable_kernel
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel

UNFUSED = "-cc.pass_config.fuse_allreduce_rms=false"
"""FlyDSL is reported to give wrong results with that pass."""


class Recipe(NamedTuple):
    """The kernels that a recipe names. None leaves the choice to vLLM."""

    experts: str | None = None
    attention: str | None = None

    def flags(self) -> list[str]:
        """Return the flags of `vllm serve` that select them."""
        named = {"moe-backend": self.experts, "attention-backend": self.attention}
        unfused = [UNFUSED] * (self.experts == VllmKernel.FLYDSL)
        return [f"--{flag}={value}" for flag, value in named.items() if value] + unfused


def recipe_variables(arch: Architecture, has_aiter: bool) -> dict[str, str]:
    """Return the variables that the recipes set on this GPU and the user has not. The second bears only on Kimi K3."""
    variables = {AITER: "1", **({SITU_ACTIVATIONS: "a8w4"} if arch == GFX950 else {})} if has_aiter else {}
    return {name: value for name, value in variables.items() if name not in os.environ}


def recipe_for(layers: Iterable[Layer], deployment: Deployment) -> Recipe:
    """Return the recipe for a model with these layers. The deployment must have `recipe_variables` applied."""
    assert deployment.gpu is not None
    for layer in layers:
        if deployment.gpu.arch == GFX950 and switchable_kernel(layer, deployment) == (VllmKernel.FLYDSL, None):
            return Recipe(VllmKernel.FLYDSL.value)
        if not deployment.gpu.arch.is_amd and layer.source == "kimi-k3" and not deployment.repeatable:
            return Recipe(VllmKernel.MARLIN.value, "FLASHMLA")
    return Recipe()
