"""Torch stand-ins for the compiled CPU ops, which vLLM's GPU wheels lack."""

from collections.abc import Callable
from itertools import pairwise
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
    queries: Tensor, key_cache: Tensor, value_cache: Tensor, out: Tensor, query_starts: Tensor, lengths: Tensor,
    scale: float, causal: bool, alibi_slopes: Tensor | None, window: int, page_tables: Tensor, softcap: float,
    _schedule: Tensor, sinks: Tensor | None, *_options: Any,
) -> None:  # fmt: skip
    """Compute causal attention for each sequence over its cached keys and values."""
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
    out: Tensor, x: Tensor, w13: Tensor, w2: Tensor, w13_bias: Tensor | None, w2_bias: Tensor | None,
    topk_weights: Tensor, topk_ids: Tensor, weights_applied: bool, activation: str, _isa: str,
) -> None:  # fmt: skip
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


def _v4_scores(logits: Tensor, scoring: str, shared_experts: int) -> Tensor:
    if scoring != "sqrtsoftplus" or shared_experts:
        raise NotImplementedError("the dry run has DeepSeek-V4's router only")
    return functional.softplus(logits.float()).sqrt()


def hash_topk_cpu(
    logits: Tensor, ids: Tensor, _top_k: int, scoring: str, shared_experts: int, _experts: int, factor: float
) -> tuple[Tensor, Tensor]:
    weights = _v4_scores(logits, scoring, shared_experts).gather(1, ids.long())
    return factor * functional.normalize(weights, p=1), ids.int()


def biased_topk_cpu(
    _x: Tensor, logits: Tensor, bias: Tensor, top_k: int, _renormalize: bool, scoring: str, shared_experts: int,
    factor: float, _apply_factor: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """vLLM's one caller always renormalizes, and always applies the factor."""
    ids = (_v4_scores(logits, scoring, shared_experts) + bias).topk(top_k).indices
    return hash_topk_cpu(logits, ids, top_k, scoring, shared_experts, 0, factor)


def _cache_k3_latents(
    latents: Tensor, rope: Tensor, cache: Tensor, slots: Tensor, page_size: int, *rotation: Any
) -> None:
    if rotation[0] is not None:
        raise NotImplementedError("the dry run has K3's attention without rotary positions only")
    tokens = (slots >= 0).nonzero()[:, 0]
    cache[slots[tokens] // page_size, slots[tokens] % page_size] = torch.hstack([latents[tokens], rope[tokens]])


def k3_keys(keys: Tensor, rope: Tensor, out: Tensor) -> None:
    """Append each token's rotary part to the key of every head."""
    out[..., : keys.shape[-1]], out[..., keys.shape[-1] :] = keys, rope.unsqueeze(1)


def k3_prefill_keys(_q: Tensor, keys: Tensor, rope: Tensor, latents: Tensor, out: Tensor, *cache: Any) -> None:
    """Build the keys of K3's prefill, and cache its latents."""
    k3_keys(keys, rope, out)
    _cache_k3_latents(latents, rope, *cache)


def k3_decode_queries(
    queries: Tensor, query_rope: Tensor, latents: Tensor, rope: Tensor, out: Tensor, *cache: Any
) -> None:
    torch.cat([queries, query_rope], -1, out=out)
    _cache_k3_latents(latents, rope, *cache)


def gather_context(
    cache: Tensor, out: Tensor, page_tables: Tensor, offsets: Tensor, _sequences: Tensor, _tokens: int, _dtype: str,
    _scale: Tensor, starts: Tensor | None,
) -> None:  # fmt: skip
    """Copy each sequence's cached latents, from its start on, to its rows of `out`. K3's chunked prefill needs it."""
    for sequence, (first, end) in enumerate(pairwise(offsets.tolist())):
        start = 0 if starts is None else int(starts[sequence])
        out[first:end] = _cached_tokens(cache, page_tables[sequence], start + end - first)[start:]


STAND_INS: dict[str, Callable[..., Any]] = {
    "init_cpu_memory_env": lambda _nodes: None,
    "get_scheduler_metadata": lambda *_arguments: torch.empty(0),
    "prepack_moe_weight": lambda weight, out, _isa: out.copy_(weight),
    "convert_weight_packed": lambda weight: weight,
    "mla_decode_kvcache": mla_decode_kvcache,
    "cpu_attn_reshape_and_cache": cpu_attn_reshape_and_cache,
    "cpu_attention_with_kv_cache": cpu_attention_with_kv_cache,
    "hash_topk_cpu": hash_topk_cpu,
    "biased_topk_cpu": biased_topk_cpu,
    "fused_kimi_k3_mla_kv_concat": k3_keys,
    "fused_kimi_k3_mla_key_concat_kv_cache_insert": k3_prefill_keys,
    "fused_kimi_k3_mla_decode_q_concat_kv_cache_insert": k3_decode_queries,
    "cpu_fused_moe": cpu_fused_moe,
    "_C_cache_ops.gather_and_maybe_dequant_cache": gather_context,
}
"""By the op's name in `torch.ops._C`, unless it starts with another library."""
