"""The least time that an engine's steps could take, from a model's parts and the vendors' peak rates.

Routing is taken to be uniform, and no two parts of a step overlap. `speed` turns these floors into an estimate.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from vllm_kimi_plugin.models.parts import Block, Cache, Experts, Matrix, Parallelism, Plain
from vllm_kimi_plugin.selection.memory import BackendOf, Sizer
from vllm_kimi_plugin.tools.catalog import Peaks
from vllm_kimi_plugin.tools.configs import text_size
from vllm_kimi_plugin.tools.planner.layouts import GPUS_PER_NODE

_NODE_BYTES_PER_SECOND = GPUS_PER_NODE * 50e9
"""Between nodes, with 400 Gbit/s for each GPU."""


class Limit(StrEnum):
    """What a step spends its time on."""

    EXPERTS = "experts"
    DENSE = "dense weights"
    ATTENTION = "attention"
    COMMUNICATION = "communication"
    LATENCY = "latency"


class Workload(NamedTuple):
    """Requests that are all alike, each of which is sent again as soon as it has ended."""

    input_len: int
    output_len: int
    cached_len: int = 0
    """A prefix before the input, which all requests share and the KV cache already holds."""

    @property
    def length(self) -> int:
        """Return how many tokens a request has when it ends."""
        return self.cached_len + self.input_len + self.output_len


class EngineStep(NamedTuple):
    """The tokens of one step of one engine, and how many earlier tokens each attends to."""

    decodes: float
    decode_context: float
    prefills: float = 0
    prefill_context: float = 0

    @property
    def tokens(self) -> float:
        """Return how many tokens the step computes."""
        return self.decodes + self.prefills


class TimeFloor(NamedTuple):
    """Holds the seconds that some work takes at the peak rate, to move its bytes and to multiply."""

    limit: Limit
    moving: float
    multiplying: float = 0
    layers: float = 0
    """How many layers it runs. Each takes time to launch its kernels, however little they do."""

    def times(self, count: float) -> "TimeFloor":
        """Return the cost of doing this so many times."""
        return TimeFloor(self.limit, self.moving * count, self.multiplying * count, self.layers * count)


@dataclass(frozen=True)
class Roofline:
    """One replica of a model on some GPUs."""

    sizer: Sizer
    config: Mapping[str, Any]
    peaks: Peaks
    layout: Parallelism
    backend_of: BackendOf
    expert_bits: int
    """The width of the numbers that the experts' kernel multiplies."""
    value_bytes: float
    """Of each value in the KV cache."""
    batch_tokens: int

    def _floor(self, limit: Limit, size: float, operations: float, bits: int = 16) -> TimeFloor:
        return TimeFloor(limit, size / self.peaks.memory, operations / self.peaks.operations(bits))

    @cached_property
    def _blocks(self) -> list[tuple[Block, int]]:
        return list(Counter(self.sizer.model.layers).items())

    @cached_property
    def _bytes(self) -> dict[int, int]:
        """By the identity of each part, since a search asks thousands of times."""
        parts = (part for block, _ in (*self._blocks, (self.sizer.model.last, 1)) for part in block)
        return {
            id(part): self.sizer.part_bytes(part, self.layout, self.backend_of)
            for part in parts
            if not isinstance(part, Cache)
        }

    def _experts(self, part: Experts, tokens: float) -> TimeFloor:
        whole, ranks, tokens = part.whole, self.layout.tensor * self.layout.data, tokens * self.layout.data
        share_read = 1 - (1 - whole.top_k / whole.experts) ** tokens
        operations = 6 * whole.hidden * whole.intermediate * whole.top_k * tokens / ranks
        return self._floor(Limit.EXPERTS, share_read * self._bytes[id(part)], operations, self.expert_bits)

    def _dense(self, part: Matrix | Plain, tokens: float) -> TimeFloor:
        if isinstance(part, Plain):
            weights, is_fp8 = part.count / (self.layout.tensor if part.split else 1), False
            weights *= part.itemsize is None  # The rest are tables and biases.
        else:
            # Even where each rank has all of a matrix and a share of the tokens, it does a slice's work.
            weights = math.prod(replace(part, splits_tokens=False).shape(self.layout))
            is_fp8 = part.scheme is not None or part.parent in self.sizer.fp8_parents
        return self._floor(Limit.DENSE, self._bytes[id(part)], 2 * weights * tokens, 8 if is_fp8 else 16)

    def _attend(
        self, batch: EngineStep, key_bytes: float, widths: tuple[float, float], most: float = 0, ratio: float = 1
    ) -> TimeFloor:
        """Attend to one key for each `ratio` tokens, and to `most` keys at most.

        `widths` are the multiplications for one key on this rank, at decode and at prefill.
        """
        decode = batch.decodes * min(batch.decode_context / ratio, most or math.inf)
        prefill = batch.prefills * min(batch.prefill_context / ratio, most or math.inf)
        operations = 2 * (decode * widths[0] + prefill * widths[1])
        return self._floor(Limit.ATTENTION, decode * key_bytes / self.layout.context, operations)

    def _indexer(self, batch: EngineStep, key_bytes: float, ratio: float = 1) -> TimeFloor:
        """Every rank scores every key, in FP8, which has twice the rate."""
        width = text_size(self.config, "index_n_heads") * text_size(self.config, "index_head_dim") / 2
        return self._attend(batch, key_bytes, (width, width), ratio=ratio)

    def _attention(self, caches: list[Cache], batch: EngineStep) -> Iterator[TimeFloor]:
        (cache, *others), ranks, kind = caches, self.layout.tensor, self.sizer.model.attention
        heads, key_bytes = self.sizer.model.heads / ranks, cache.bytes_per_token(ranks, self.value_bytes)
        selected = text_size(self.config, "index_topk")
        if cache.state_bytes:  # Linear attention reads and writes its state.
            yield self._floor(Limit.ATTENTION, 2 * batch.decodes * cache.state_bytes / ranks, 0)
        elif kind == "gqa":
            yield self._attend(batch, key_bytes, (heads * cache.values,) * 2)
        elif kind == "deepseek-v4":  # A window, then perhaps compressed tokens, of which an indexer may choose some.
            width = 2 * heads * text_size(self.config, "head_dim")
            yield self._attend(batch, key_bytes, (width, width), cache.window)
            if others:
                ratio, indexers = key_bytes / others[0].token_bytes, [one for one in others if one.fp4_token_bytes]
                yield self._attend(batch, key_bytes, (width, width), selected * len(indexers), ratio)
                yield from (self._indexer(batch, one.token_bytes * ratio, ratio) for one in indexers)
        else:  # MLA multiplies the latent vectors themselves at decode, and each head's keys and values at prefill.
            latent = heads * (cache.values + text_size(self.config, "kv_lora_rank"))
            head = sum(text_size(self.config, key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
            yield self._attend(batch, key_bytes, (latent, latent if others else heads * head), selected)
            yield from (self._indexer(batch, one.token_bytes) for one in others)

    def _collective(self, ranks: int, values: float) -> TimeFloor:
        """An all-reduce of this many 16-bit values, or the all-gather and reduce-scatter that it consists of."""
        rate = self.peaks.link_to(min(ranks, GPUS_PER_NODE) - 1)
        rate = min(rate, _NODE_BYTES_PER_SECOND) if ranks > GPUS_PER_NODE else rate
        return TimeFloor(Limit.COMMUNICATION, 4 * values * (1 - 1 / ranks) / rate if ranks > 1 else 0)

    def _layer(self, block: Block, batch: EngineStep) -> Iterator[TimeFloor]:
        layout, hidden, tokens = self.layout, text_size(self.config, "hidden_size"), batch.tokens
        caches = [part for part in block if isinstance(part, Cache)]
        yield from self._attention(caches, batch)
        yield from (self._dense(part, tokens) for part in block if isinstance(part, Matrix | Plain))
        yield self._collective(layout.tensor, hidden * tokens)
        experts = next((part for part in block if isinstance(part, Experts)), None)
        if experts:
            yield self._experts(experts, tokens)
            yield self._collective(layout.tensor * layout.data, experts.whole.hidden * tokens * layout.data)
        # K3's routed experts work in a narrower space, so its shared experts are summed apart.
        if not experts or experts.whole.hidden != hidden:
            yield self._collective(layout.tensor, hidden * tokens)
        queries = self.sizer.model.heads * layout.context / layout.tensor * caches[0].values
        yield self._collective(layout.context, queries * batch.decodes)
        yield TimeFloor(Limit.LATENCY, 0, layers=1)

    def step(self, batch: EngineStep) -> list[TimeFloor]:
        """Return the floors of one batch's way through the whole model."""
        head = (part for part in self.sizer.model.last if isinstance(part, Plain))
        floors = [floor.times(count) for block, count in self._blocks for floor in self._layer(block, batch)]
        return floors + [self._dense(part, max(batch.decodes, 1)) for part in head]

    def _batches(self, workload: Workload, users: float) -> list[tuple[float, EngineStep]]:
        """Return how many steps of each kind it takes until each user of a batch has had one answer.

        The first kind holds prompt tokens beside the other users' decodes, and the second only decodes.
        """
        inputs, outputs, cached = workload
        context, prompt_tokens = cached + inputs + outputs / 2, users * inputs
        # Short prompts arrive one at a time, unless more requests end in a step than that.
        mixed = max(prompt_tokens / self.batch_tokens, min(users, outputs) if inputs <= self.batch_tokens else 1, 1)
        riding = min(users - 1, users * outputs / mixed)
        with_prompts = EngineStep(riding, context, prompt_tokens / mixed, cached + inputs / 2)
        return [(mixed, with_prompts), (max(0, outputs - mixed * riding / users), EngineStep(users, context))]

    def round_of_requests(self, workload: Workload, users: int) -> tuple[list[TimeFloor], list[TimeFloor]]:
        """Return the floors of the time in which each of these users gets one answer, and of one prompt's prefill."""
        # Data-parallel engines share out the users. So do the batches that are under way in a pipeline's stages.
        stages, on_engine = self.layout.pipeline, max(1, users / self.layout.data)
        batches = min(stages, on_engine)
        (mixed, with_prompts), (pure, decoding) = self._batches(workload, on_engine / batches)
        chunks = max(1, workload.input_len / with_prompts.prefills)
        # Stages that have no batch of their own take the next chunks of a long prompt.
        overlap = min(stages / batches, chunks)
        prefill, decode = self.step(with_prompts), self.step(decoding)
        whole = [floor.times(mixed / overlap) for floor in prefill] + [floor.times(pure) for floor in decode]
        return whole, [floor.times(chunks / overlap) for floor in prefill]
