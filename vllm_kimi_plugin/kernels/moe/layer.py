"""The fused MoE layer, from the router's choices to the summed output."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.kernels.config import MoEConfig, config_for, parse_config, recorded_tokens, token_chunks
from vllm_kimi_plugin.kernels.launch.per_batch import PerBatch
from vllm_kimi_plugin.kernels.launch.replay import BatchLimit, reserve, run_recorded
from vllm_kimi_plugin.kernels.layer_kernel import LayerKernel, define_op, reader_key, switch_of
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.batched import batched_config, batched_moe, expert_chunks
from vllm_kimi_plugin.kernels.moe.choices import Choices
from vllm_kimi_plugin.kernels.moe.down import down
from vllm_kimi_plugin.kernels.moe.gate_up import gate_up
from vllm_kimi_plugin.kernels.moe.hidden import offer_hidden, read_operand
from vllm_kimi_plugin.kernels.moe.routing import route
from vllm_kimi_plugin.kernels.moe.unsorted_down import unsorted_down
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.shapes import Activation, padded


def moe(
    out: Tensor,
    x: Tensor,
    w13: PackedWeight,
    w2: PackedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    activation: Activation,
    layout: Layout,
    config: MoEConfig,
) -> None:
    """Write the layer's result to `out`, with one given config."""
    hidden_size = padded(x.shape[1])
    if w13.size != (2 * w2.size[1], hidden_size) or w2.size[0] != hidden_size:
        raise ValueError(f"packed experts of {w13.size} and {w2.size} do not take {x.shape[1]} columns")
    if out.shape != x.shape or out.dtype != x.dtype or not out.is_contiguous():
        raise ValueError("the output must be contiguous, with the input's shape and dtype")
    if topk_ids.shape != topk_weights.shape or len(topk_ids) != len(x):
        raise ValueError(f"{len(x)} tokens came with routes of {topk_ids.shape} and weights of {topk_weights.shape}")
    if config.unsorted:
        choices, routing = Choices.of(topk_ids, expert_map, len(w13.words)), None
        hidden = gate_up(x, w13, choices, activation, layout, config.gate_up)
        unsorted_down(out, hidden, w2, choices, topk_weights, layout, config.down)
    else:
        routing = route(topk_ids, expert_map, len(w13.words), config.gate_up.block_m, layout.overlaps_launches)
        hidden = gate_up(x, w13, routing, activation, layout, config.gate_up)
        down(out, hidden, w2, routing, topk_weights, layout, config)
    offer_hidden(PerBatch(len(x)), partial(read_operand, hidden, routing, layout))


@dataclass(frozen=True)
class MoEKernel(LayerKernel):
    """A MoE layer's kernels for every token count, callable under graphs and `torch.compile`."""

    activation: Activation
    schedule: tuple[Any, ...]

    def __call__(
        self,
        out: Tensor,
        x: Tensor,
        w13: PackedWeight,
        w2: PackedWeight,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None = None,
        tokens: int | None = None,
    ) -> None:
        """`tokens` decides `adaptive`'s reader in place of the rows of `x`, which dispatch may have padded."""
        routes = topk_weights, topk_ids, expert_map
        torch.ops.vllm_kimi.moe.default(out, x, list(w13), list(w2), *routes, self.key, tokens)

    def batched(
        self, out: Tensor, x: Tensor, w13: PackedWeight, w2: PackedWeight, counts: Tensor, tokens: int, top_k: int
    ) -> None:
        """Run `batched_moe`, where all ranks together sent at most `tokens`, each to `top_k` experts."""
        torch.ops.vllm_kimi.batched_moe.default(out, x, list(w13), list(w2), counts, tokens, top_k, self.key)


@cache
def _parse(key: str) -> tuple[Layout, Activation, list[Any]]:
    layout, activation, schedule = json.loads(key)
    return Layout.parse(layout), Activation(*activation), [parse_config(config) for config in schedule]


def _piece(key: str, out: Tensor, x: Tensor, weights: Tensor, ids: Tensor, expert_map: Tensor, *packed: Tensor) -> None:
    layout, activation, schedule = _parse(key)
    w13, w2 = PackedWeight(*packed[:3]), PackedWeight(*packed[3:])
    moe(out, x, w13, w2, weights, ids, expert_map, activation, layout, config_for(schedule, len(x)))


def _moe_op(
    out: Tensor,
    x: Tensor,
    w13: list[Tensor],
    w2: list[Tensor],
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    key: str,
    tokens: int | None = None,
) -> None:
    # Start-up compiled the kernels for these dtypes. Any other would compile them again.
    batch = out, x, topk_weights.float(), topk_ids if topk_ids.dtype == torch.int32 else topk_ids.long()
    chunks = token_chunks(x.shape[0], topk_ids.shape[1] * x.element_size() * max(PackedWeight(*w2).size))

    def limit_of(piece: Sequence[Tensor]) -> BatchLimit:
        return BatchLimit(len(piece), recorded_tokens(piece[0].shape[0], chunks[0].stop))

    if (switch := switch_of(key)) and switch < x.shape[0]:
        # vLLM profiles memory with its largest batch alone. An exact batch has no fused sum, and may need more.
        exact = [tensor[: min(switch, chunks[0].stop)] for tensor in batch]
        reserve(_piece, reader_key(key, switch), *exact, expert_map, *w13, *w2, batch=limit_of(exact))
    key = reader_key(key, x.shape[0] if tokens is None else tokens)
    for chunk in chunks:
        piece = batch if len(chunks) == 1 else [tensor[chunk] for tensor in batch]
        run_recorded(_piece, key, *piece, expert_map, *w13, *w2, batch=limit_of(piece))


def _batched_piece(key: str, out: Tensor, x: Tensor, counts: Tensor, *packed: Tensor) -> None:
    tokens, top_k, kernel_key = key.split(" ", 2)
    layout, activation, schedule = _parse(kernel_key)
    w13, w2, config = PackedWeight(*packed[:3]), PackedWeight(*packed[3:]), batched_config(schedule, int(tokens))
    batched_moe(out, x, w13, w2, counts, int(tokens), int(top_k), activation, layout, config)


def _batched_op(
    out: Tensor, x: Tensor, w13: list[Tensor], w2: list[Tensor], counts: Tensor, tokens: int, top_k: int, key: str
) -> None:
    # With one recording for each power of two, start-up can launch every kernel that a batch will.
    key = f"{1 << max(tokens - 1, 0).bit_length()} {top_k} {reader_key(key, tokens)}"
    whole, chunks = (out, x, counts.int(), *w13, *w2), expert_chunks(x, PackedWeight(*w2))
    for chunk in chunks:
        run_recorded(_batched_piece, key, *(whole if len(chunks) == 1 else [tensor[chunk] for tensor in whole]))


define_op("moe", _moe_op, lambda *_arguments: None, mutates=("out",))
define_op("batched_moe", _batched_op, lambda *_arguments: None, mutates=("out",))
