"""Torch stand-ins for the compiled CPU ops, which vLLM's GPU wheels lack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _cached_tokens(pages: Tensor, page_table: Tensor, length: int) -> Tensor:
    """The first `length` tokens of a sequence, from pages [pages, tokens in a page, ...]."""
    return pages[page_table[: -(-length // pages.shape[1])].long()].flatten(0, 1)[:length]


def mla_decode_kvcache(
    out: Tensor, queries: Tensor, cache: Tensor, scale: float, page_tables: Tensor, lengths: Tensor
) -> None:
    for sequence, length in enumerate(lengths.tolist()):
        latents = _cached_tokens(cache, page_tables[sequence], length)[None].float()
        values = latents[..., : out.shape[-1]]
        out[sequence] = functional.scaled_dot_product_attention(
            queries[sequence, None].float(), latents, values, scale=scale
        )[0]


def cpu_attn_reshape_and_cache(
    keys: Tensor, values: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_options: Any
) -> None:
    stored = slots >= 0
    for cache, new in ((key_cache, keys), (value_cache, values)):
        page_size = cache.shape[2]
        cache.transpose(1, 2)[slots[stored] // page_size, slots[stored] % page_size] = new[: len(slots)][stored]


def cpu_attention_with_kv_cache(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    out: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    page_tables: Tensor,
    softcap: float,
    _schedule: Tensor,
    sinks: Tensor | None,
    *_options: Any,
) -> None:
    if not causal or alibi_slopes is not None or window != -1 or softcap or sinks is not None:
        raise NotImplementedError("the dry run has plain causal attention only")
    for sequence, length in enumerate(lengths.tolist()):
        rows = slice(*query_starts[sequence : sequence + 2].tolist())
        keys, values = (
            _cached_tokens(cache.transpose(1, 2), page_tables[sequence], length).transpose(0, 1)
            for cache in (key_cache, value_cache)
        )
        positions = torch.arange(length)
        visible = positions <= positions[length - len(queries[rows]) :, None]
        out[rows] = functional.scaled_dot_product_attention(
            queries[rows].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def cpu_fused_moe(
    out: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    weights_applied: bool,
    activation: str,
    _isa: str,
) -> None:
    """For the MoE layers that a checkpoint leaves unquantized."""
    if activation != "silu" or w13_bias is not None or w2_bias is not None or weights_applied:
        raise NotImplementedError("the dry run's unquantized experts are plain SwiGLU only")
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, choices = torch.where(topk_ids == expert)
        gate, up = (x[tokens] @ w13[expert].T).chunk(2, dim=-1)
        result = (functional.silu(gate) * up) @ w2[expert].T
        total.index_add_(0, tokens, result.float() * topk_weights[tokens, choices].unsqueeze(1))
    out.copy_(total)


STAND_INS: dict[str, Callable[..., Any]] = {
    "init_cpu_memory_env": lambda _nodes: None,
    "get_scheduler_metadata": lambda *_arguments: torch.empty(0),
    "prepack_moe_weight": lambda weight, out, _isa: out.copy_(weight),
    "mla_decode_kvcache": mla_decode_kvcache,
    "cpu_attn_reshape_and_cache": cpu_attn_reshape_and_cache,
    "cpu_attention_with_kv_cache": cpu_attention_with_kv_cache,
    "cpu_fused_moe": cpu_fused_moe,
}
