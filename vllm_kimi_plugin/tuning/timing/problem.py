"""A random layer, and batches of tokens for it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_kimi_plugin.formats import NumberFormat
from vllm_kimi_plugin.formats.random import checkpoint_like_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.reference import Reference, relative_error
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape, Shape

DTYPE = torch.bfloat16
_CHECKED_TOKENS = 16
_MOST_CALLS = 32


class Batch(NamedTuple):
    x: Tensor
    weights: Tensor
    ids: Tensor
    """Those of a dense layer go unused."""


@dataclass
class Problem:
    """Rank 0's share of the layer."""

    format: NumberFormat
    shape: Shape
    device: str

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(0)

    @cached_property
    def weights(self) -> list[QuantizedWeight]:
        """Gate and up, then down; or a dense layer's one matrix."""
        shape = self.shape
        sizes: list[tuple[int, ...]] = [shape]  # type: ignore[list-item]
        if isinstance(shape, MoEShape):
            experts = shape.local_experts
            sizes = [(experts, 2 * shape.intermediate, shape.hidden), (experts, shape.hidden, shape.intermediate)]
        return [checkpoint_like_weight(self.format, size, DTYPE, self.generator) for size in sizes]

    @cached_property
    def expert_map(self) -> Tensor | None:
        if isinstance(self.shape, LinearShape) or self.shape.expert_parallel == 1:
            return None
        ids = torch.arange(self.shape.experts, dtype=torch.int32, device=self.device)
        return torch.where(ids < self.shape.local_experts, ids, -1)

    @property
    def stored_bytes(self) -> int:
        return sum(weight.codes.nbytes + weight.scales.nbytes for weight in self.weights)

    def _routes(self, tokens: int, routing: str) -> Tensor:
        """Each call ranks the experts anew, so that no call finds its experts in the cache."""
        shape = self.shape
        assert isinstance(shape, MoEShape)
        # Skewed routing follows Zipf's law.
        ranks = torch.randperm(shape.experts, device=self.device, generator=self.generator) + 1.0
        odds = ranks ** (-1.0 if routing == "skewed" else 0.0)
        ids = torch.multinomial(odds.expand(tokens, -1), shape.top_k, generator=self.generator)
        # The first token always needs this rank, which leaves something to check and to time.
        ids[0] = (ids[0] - ids[0, 0] + ids[0, 0] % shape.local_experts) % shape.experts
        return ids.int()

    def batches(self, tokens: int, routing: str, rotation_bytes: int) -> list[Batch]:
        """Return enough batches to read `rotation_bytes` of weights. Every peer can take their equal router weights."""
        shape = self.shape
        is_moe = isinstance(shape, MoEShape)
        columns, top_k = (shape.hidden, shape.top_k) if isinstance(shape, MoEShape) else (shape.inputs, 1)
        x = (4 * torch.randn(tokens, columns, device=self.device, generator=self.generator)).to(DTYPE)
        weights = x.new_full((tokens, top_k), 1 / top_k, dtype=torch.float32)
        batches: list[Batch] = []
        while sum(map(self.weight_bytes, batches)) < rotation_bytes and len(batches) < _MOST_CALLS:
            batches.append(Batch(x, weights, self._routes(tokens, routing) if is_moe else weights.int()))
        return batches

    def _local_ids(self, batch: Batch) -> Tensor:
        return batch.ids[batch.ids < len(self.weights[0].codes)]

    def weight_bytes(self, batch: Batch) -> float:
        """Return the size of the weights that the batch uses."""
        if isinstance(self.shape, LinearShape):
            return self.stored_bytes
        return self.stored_bytes * len(self._local_ids(batch).unique()) / self.shape.local_experts

    def least_bytes(self, batch: Batch) -> float:
        outputs = self.shape.outputs if isinstance(self.shape, LinearShape) else self.shape.hidden
        return self.weight_bytes(batch) + batch.x.nbytes + len(batch.x) * outputs * DTYPE.itemsize

    def operations(self, batch: Batch) -> int:
        rows = len(batch.x) if isinstance(self.shape, LinearShape) else len(self._local_ids(batch))
        return 2 * rows * sum(weight.rows * weight.columns for weight in self.weights)

    def error(self, batch: Batch, result: Tensor) -> float:
        """Return a result's error against exact arithmetic, on tokens from the first to the last."""
        rows = torch.linspace(0, len(result) - 1, _CHECKED_TOKENS, device=self.device).long().unique()
        x, weights, ids = (tensor[rows] for tensor in batch)
        if isinstance(self.shape, LinearShape):
            expected = Reference().linear(x.float(), self.weights[0])
        else:
            w13, w2 = self.weights
            expected = Reference().moe(x.float(), w13, w2, weights, ids, self.expert_map, self.shape.activation)
        return relative_error(result[rows], expected) if result.isfinite().all() else math.inf
