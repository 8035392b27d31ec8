"""Whether a model fits on some GPUs, and what would run it."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.kernels.shapes import Shape
from vllm_kimi_plugin.models.parts import Experts, Parallelism
from vllm_kimi_plugin.selection.aiter import precision_variables
from vllm_kimi_plugin.selection.attention import AITER, AttentionChoice, AttentionRequest, select_attention
from vllm_kimi_plugin.selection.backend import Selection, select_backend
from vllm_kimi_plugin.selection.layouts import layout_obstacle, legal_layouts
from vllm_kimi_plugin.selection.memory import MEMORY_SHARE, Sizer, as_stored, expanded
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.selection.stock import stock_kernel

RESERVED_BYTES = 4 * 2**30
"""An allowance on each GPU for activations, graphs and communication."""
FEWEST_TOKENS = 8192
"""A model fits if its cache holds one sequence of this length."""
MOST_GPUS = 64


class Fit(NamedTuple):
    parallelism: Parallelism
    fits: bool
    weight_bytes: int
    peak_bytes: int
    """This and the last are those of the fullest GPU."""
    cache_tokens: int


class LayerPlan(NamedTuple):
    layer: Layer
    selection: Selection
    stock: str
    """What vLLM would run without the plugin."""


@dataclass
class Planner:
    sizer: Sizer
    deployment: Deployment
    """Without the plugin's switches."""
    attention_request: AttentionRequest

    def attention(self, parallelism: Parallelism) -> AttentionChoice:
        return select_attention(replace(self.attention_request, heads=self.sizer.model.heads // parallelism.tensor))

    def stock_attention(self, parallelism: Parallelism) -> str | None:
        try:
            return (
                replace(self, attention_request=replace(self.attention_request, may_switch=False))
                .attention(parallelism)
                .backend
            )
        except PluginError:
            return "refuses"

    def deployed(self, parallelism: Parallelism) -> Deployment:
        deployment = replace(self.deployment, expanded_bytes=self.sizer.fullest(parallelism, expanded))
        if self.attention(parallelism).switches.get(AITER):
            switches = self.attention_request.switches
            return replace(
                deployment,
                aiter_moe=switches.get(f"{AITER}_MOE", True),
                aiter_linear=switches.get(f"{AITER}_LINEAR", True),
            )
        return deployment

    def layers(self, parallelism: Parallelism) -> list[LayerPlan]:
        """Every distinct quantized layer, experts first."""
        deployment = self.deployed(parallelism)
        parts = sorted(self.sizer.weights, key=lambda part: not isinstance(part, Experts))
        layers = dict.fromkeys(Layer(part.scheme, part.shape(parallelism)) for part in parts if part.scheme)
        return [LayerPlan(one, select_backend(one, deployment), stock_kernel(one, self.deployment)) for one in layers]

    def variables(self, parallelism: Parallelism) -> dict[str, int | str]:
        """Those that the plugin would set."""
        layers, users = (plan.layer for plan in self.layers(parallelism)), self.attention_request.switches
        switches = {name: int(value) for name, value in self.attention(parallelism).switches.items()}
        return {**switches, **precision_variables(layers, self.deployed(parallelism), users)}

    def whole_bytes(self, parallelism: Parallelism) -> int:
        """With the backends of this layout, but with no copies and no padding of slices."""
        deployment, parts = self.deployed(parallelism), self.sizer.weights
        backends = {
            (part.scheme, part.shape(Parallelism())): select_backend(
                Layer(part.scheme, part.shape(parallelism)), deployment
            )
            for part in parts
            if part.scheme
        }
        return self.sizer.fullest(Parallelism(), lambda scheme, shape: backends[scheme, shape].chosen.backend)

    def fit(self, parallelism: Parallelism) -> Fit:
        deployment = self.deployed(parallelism)

        @cache
        def backend_of(scheme: Scheme, shape: Shape) -> str:
            return select_backend(Layer(scheme, shape), deployment).chosen.backend

        stages, budget = (
            self.sizer.stages(parallelism, backend_of),
            deployment.memory_bytes * MEMORY_SHARE - RESERVED_BYTES,
        )
        tokens = min((budget - stage.weights - stage.sequence_bytes) / max(stage.token_bytes, 1) for stage in stages)
        weights, peak = max(stage.weights for stage in stages), max(stage.peak for stage in stages)
        return Fit(
            parallelism, tokens >= FEWEST_TOKENS and peak <= deployment.memory_bytes, weights, peak, max(0, int(tokens))
        )

    def best(self, gpus: int, tensor: int | None = None, expert: bool = False) -> Fit:
        """The first layout that fits, else the first."""
        model = self.sizer.model
        layouts = [one for one in legal_layouts(model, gpus) if tensor in (None, one.tensor) and one.expert >= expert]
        if not layouts:
            wanted = Parallelism(tensor or gpus, max(1, gpus // (tensor or gpus)), expert)
            reason = layout_obstacle(model, wanted) or f"{wanted} is no layout of {gpus} GPUs"
            raise PluginError(f"this model cannot be spread like that: {reason}")
        fits = [self.fit(layout) for layout in layouts]
        return next((fit for fit in fits if fit.fits), fits[0])

    def smallest(self, counts: range | tuple[int, ...] = range(1, MOST_GPUS + 1)) -> Fit | None:
        # Fewer GPUs could not even hold the weights as they are stored.
        least = self.sizer.fullest(Parallelism(), as_stored) / self.deployment.memory_bytes
        layouts = (layout for gpus in counts if gpus >= least for layout in legal_layouts(self.sizer.model, gpus))
        return next((fit for fit in map(self.fit, layouts) if fit.fits), None)
