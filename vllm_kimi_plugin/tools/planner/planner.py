"""Whether a model fits on some GPUs, and what would run it."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.hardware import GFX942, GFX950
from vllm_kimi_plugin.kernels.shapes import Shape
from vllm_kimi_plugin.models.parts import Parallelism
from vllm_kimi_plugin.selection.aiter import precision_variables
from vllm_kimi_plugin.selection.attention import AttentionChoice, AttentionRequest, select_attention
from vllm_kimi_plugin.selection.backend import Selection, select_backend
from vllm_kimi_plugin.selection.combinations import combination_obstacle, context_obstacle
from vllm_kimi_plugin.selection.memory import MEMORY_SHARE, BackendOf, Sizer, as_stored, expanded
from vllm_kimi_plugin.selection.request import AITER, Deployment, Layer, layers_of
from vllm_kimi_plugin.selection.stock import REFUSES, stock_kernel
from vllm_kimi_plugin.settings import Backend
from vllm_kimi_plugin.tools.planner.fit import DEFAULT_SEQUENCES, FEWEST_TOKENS, MOST_GPUS, RESERVED_BYTES, Fit, Serving
from vllm_kimi_plugin.tools.planner.kv_cache import Engine, Pool, plan_pool
from vllm_kimi_plugin.tools.planner.layouts import Wanted, layout_obstacle
from vllm_kimi_plugin.tools.planner.search import Search
from vllm_kimi_plugin.tools.recipes import Recipe, recipe_for

_DS_MLA_VALUE_BYTES = 656 / 576
"""`fp8_ds_mla` keeps the rotary part in 16 bits, and has scales."""


class LayerPlan(NamedTuple):
    layer: Layer
    selection: Selection
    stock: str
    """What vLLM would run without the plugin, as its recipe starts it."""
    exact_tokens: int | None = None
    """The largest batch that `adaptive` would read exactly, if it has a switch."""


@dataclass
class Planner:
    """Works out from a model's config what it needs on a layout of GPUs, and which kernels would run it."""

    sizer: Sizer
    deployment: Deployment
    """Without the plugin's switches."""
    attention_request: AttentionRequest
    longest: int = 0
    """The model's longest sequence, if its config says."""
    follows_recipe: bool = False

    def as_stock(self) -> "Planner":
        """Return the planner for vLLM alone, with the switches and kernels of its recipe."""
        request, deployment = self.attention_request, self.deployment
        switches = {AITER: True, **request.switches} if request.aiter_installed else request.switches
        settings = replace(deployment.settings, backend=Backend.STOCK, nvfp4_backend=None)
        return replace(
            self,
            deployment=replace(deployment, settings=settings).with_aiter(request.aiter_installed, switches),
            attention_request=replace(request, switches=switches, may_switch=False),
            follows_recipe=True,
        )

    def recipe(self, parallelism: Parallelism) -> Recipe:
        """Return the kernels that its command names."""
        if not self.follows_recipe:
            return Recipe()
        return recipe_for(layers_of(self.sizer.weights, parallelism), self.deployment)

    def serving_with(self, serving: Serving) -> "Planner":
        request, deployment = self.attention_request, self.deployment
        if serving.kv_cache_dtype not in (None, "auto"):
            request = replace(request, kv_dtype=str(serving.kv_cache_dtype))
        if serving.gpu_memory_utilization:
            deployment = replace(deployment, memory_share=serving.gpu_memory_utilization)
        return replace(self, attention_request=request, deployment=deployment)

    def attention(self, parallelism: Parallelism) -> AttentionChoice:
        """Return the attention backend for this layout, with the switches that it needs."""
        heads, is_shared = self.sizer.model.heads // parallelism.tensor, parallelism.context > 1
        named = self.recipe(parallelism).attention
        return select_attention(replace(self.attention_request, heads=heads, context_parallel=is_shared, backend=named))

    def stock_attention(self, parallelism: Parallelism) -> str | None:
        """Return the attention backend that vLLM alone would use, or "refuses" if it has none."""
        try:
            return self.as_stock().attention(parallelism).backend
        except PluginError:
            return "refuses"

    def deployed(self, parallelism: Parallelism) -> Deployment:
        """Return the deployment on this layout, with the weights' sizes and with the plugin's switches applied."""
        # The engine sizes the model as its checkpoint has it.
        sizer = replace(self.sizer, fp8_parents=())
        sizes = sizer.fullest(parallelism, expanded), sizer.fullest(parallelism, as_stored)
        deployment = replace(self.deployment, expanded_bytes=sizes[0], stored_bytes=sizes[1])
        if self.attention(parallelism).switches.get(AITER):
            return deployment.with_aiter(True, {**self.attention_request.switches, AITER: True})
        return deployment

    def layers(self, parallelism: Parallelism) -> list[LayerPlan]:
        """Return the choice for every distinct quantized layer, with the experts first."""
        deployment, stock, plans = self.deployed(parallelism), self.as_stock(), []
        named = stock.recipe(parallelism).experts
        for layer in layers_of(self.sizer.weights, parallelism):
            flag = f"--moe-backend={named}"
            in_recipe = replace(layer, user_choice=flag, user_kernel=named) if named and layer.is_moe else layer
            selection = select_backend(in_recipe if self.follows_recipe else layer, deployment)
            kernel = stock_kernel(in_recipe, stock.deployment)
            plans.append(LayerPlan(layer, selection, kernel, deployment.exact_tokens(layer)))
        return plans

    def variables(self, parallelism: Parallelism) -> dict[str, int | str]:
        """Return the variables that the plugin would set."""
        layers, users = (plan.layer for plan in self.layers(parallelism)), self.attention_request.switches
        switches = {name: int(value) for name, value in self.attention(parallelism).switches.items()}
        return {**switches, **precision_variables(layers, self.deployed(parallelism), users)}

    def whole_bytes(self, parallelism: Parallelism) -> int:
        """Return the size of the weights on this layout's backends, with no copies and no padding of slices."""
        backend_of, parts = self.backends(parallelism), self.sizer.weights
        sliced = {(part.scheme, part.shape(Parallelism())): part.shape(parallelism) for part in parts}
        return self.sizer.fullest(Parallelism(), lambda scheme, shape: backend_of(scheme, sliced[scheme, shape]))

    def backends(self, parallelism: Parallelism) -> BackendOf:
        deployment = self.deployed(parallelism)

        @cache
        def backend_of(scheme: Scheme, shape: Shape) -> str:
            return select_backend(Layer(scheme, shape), deployment).chosen.backend

        return backend_of

    def obstacle(self, layout: Parallelism) -> str | None:
        return layout_obstacle(self.sizer.model, layout)

    def widest_context(self, layout: Parallelism, serving: Serving) -> int:
        request = self.serving_with(serving).attention_request
        sizes = (size for size in range(layout.tensor, 0, -1) if layout.tensor % size == 0)
        return next(
            size for size in sizes if not context_obstacle(self.sizer.model, request, layout._replace(context=size))
        )

    def fewest_gpus(self) -> float:
        return self.sizer.fullest(Parallelism(), as_stored) / self.deployment.memory_bytes

    def value_bytes(self, parallelism: Parallelism) -> float:
        """Return the size of a value in the KV cache."""
        dtype = self.attention_request.kv_dtype
        if not dtype.startswith("fp8"):
            return self.sizer.itemsize
        has_ds_layout = dtype == "fp8_ds_mla" or self.attention(parallelism).backend == "FLASHMLA_SPARSE"
        return _DS_MLA_VALUE_BYTES if has_ds_layout else 1

    def batch_tokens(self, serving: Serving) -> int:
        """Return `--max-num-batched-tokens`, or vLLM's default for it."""
        return serving.max_num_batched_tokens or (16384 if self.deployment.memory_bytes >= 160 * 2**30 else 8192)

    def _pool(self, parallelism: Parallelism, serving: Serving) -> Pool:
        request, attention = self.attention_request, self.attention(parallelism)
        engine = Engine(
            attention.block_size or (16 if request.arch.is_amd else 64),
            self.value_bytes(parallelism),
            parallelism.tensor,
            parallelism.context,
            batch_tokens=self.batch_tokens(serving),
            # One for each stage, and one that is scheduled ahead.
            batches=parallelism.pipeline + 1,
            draft_tokens=request.speculative_tokens if request.speculative_method else 0,
            # Prefix caching keeps a second, and where the kernels can, a checkpoint of the prefill.
            state_copies=2 if request.arch == GFX942 else 3,
        )
        stages = self.sizer.caches(parallelism.pipeline)
        if request.arch == GFX950 and {**attention.switches, **request.switches}.get(AITER):
            stages = [
                [replace(one, token_bytes=one.fp4_token_bytes) if one.fp4_token_bytes else one for one in caches]
                for caches in stages
            ]
        return plan_pool(stages, engine)

    def _refusal(self, parallelism: Parallelism) -> str | None:
        refused = (plan.layer for plan in self.layers(parallelism) if plan.selection.chosen.kernel == REFUSES)
        reasons = (f"vLLM has no kernel for its {layer.format} {layer.kind} on this GPU" for layer in refused)
        return combination_obstacle(self.sizer.model, self.attention_request, parallelism) or next(reasons, None)

    def fit(self, parallelism: Parallelism, serving: Serving = Serving()) -> Fit:  # noqa: B008
        planner, memory = self.serving_with(serving), self.deployment.memory_bytes
        stages = self.sizer.stages(parallelism, planner.backends(parallelism))
        weights, peak = max(stage.weights for stage in stages), max(stage.peak for stage in stages)
        if refusal := planner._refusal(parallelism):
            return Fit(parallelism, False, weights, peak, 0, why_not=refusal, is_refused=True)
        pool = planner._pool(parallelism, serving)
        budget = memory * (serving.gpu_memory_utilization or MEMORY_SHARE) - RESERVED_BYTES
        blocks = pool.blocks([budget - stage.weights - self.sizer.model.table_bytes for stage in stages])

        # vLLM keeps one block empty. Without a length it takes the longest that fits.
        asked = serving.max_model_len or self.longest or FEWEST_TOKENS
        longest = bisect_right(range(1, asked + 1), blocks - 1, key=pool.request_blocks)
        length = serving.max_model_len or longest
        concurrency = blocks / pool.request_blocks(length) if length else 0
        needed = serving.max_model_len or min(asked, FEWEST_TOKENS)
        # With recurrent state, vLLM refuses to start with more sequences than blocks.
        sequences = serving.max_num_seqs or min(serving.sequences, pool.most_requests(blocks) or DEFAULT_SEQUENCES)

        why_not = None
        if not blocks:
            why_not = "the weights leave no room for the KV cache"
        elif peak > memory:
            why_not = "there is no room to convert a layer as it loads"
        elif longest < needed:
            why_not = f"the KV cache holds a request of {longest:,} tokens, not {needed:,}"
        elif pool.has_state and sequences > blocks:
            why_not = f"vLLM wants a block of recurrent state for each sequence, and has {blocks}; lower --max-num-seqs"
        tokens = int(concurrency * length)
        return Fit(
            parallelism, not why_not, weights, peak, tokens, pool.block_size, length, concurrency, sequences, why_not
        )

    def best(self, gpus: int, tensor: int | None = None, expert: bool = False) -> Fit:
        """Return the first layout without data or context parallelism that fits, or else the first."""
        return Search(self, Serving(), Wanted(tensor, expert, data=1, context=1)).best(gpus)

    def smallest(self, counts: range | tuple[int, ...] = range(1, MOST_GPUS + 1)) -> Fit | None:
        """Return such a layout for the first of these GPU counts that holds the model."""
        return Search(self, Serving(), Wanted(data=1, context=1)).smallest(counts)
