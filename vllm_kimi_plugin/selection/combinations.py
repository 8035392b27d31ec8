"""Layouts and options that vLLM cannot run together. It finds some of them out only once it has loaded the weights."""

from vllm_kimi_plugin.hardware import GFX950
from vllm_kimi_plugin.models.parts import Block, Cache, Family, Matrix, Model, Parallelism
from vllm_kimi_plugin.selection.attention import AttentionRequest

_MOST_SPARSE_FP8_HEADS = 31
"""On a rank, for FlashMLA with context parallelism."""


def _caches(blocks: tuple[Block, ...]) -> list[Cache]:
    return [part for block in blocks for part in block if isinstance(part, Cache)]


def context_obstacle(model: Model, request: AttentionRequest, layout: Parallelism) -> str | None:
    """Say why decode context parallelism cannot run, or return None if it can."""
    if layout.context == 1:
        return None
    if model.attention == "deepseek-v4":
        return "vLLM has no DCP for sliding windows"
    if request.speculative_method == "dspark" and any(cache.window for cache in _caches(model.drafts)):
        return "vLLM has no DCP for this DSpark draft"
    if model.attention == "gqa":
        kv_heads = max(part.kv_heads for part in model.weights if isinstance(part, Matrix))
        if request.arch.is_amd:
            return "no attention backend on ROCm has DCP for this model"
        if layout.context * kv_heads > layout.tensor or model.heads // kv_heads % layout.context:
            return f"DCP can only share out copies of the {kv_heads} KV heads"
    if model.attention == "sparse-mla":
        if request.arch.is_amd and (request.arch, request.kv_dtype) != (GFX950, "fp8_ds_mla"):
            return "on ROCm, DCP for sparse attention needs gfx950 and --kv-cache-dtype=fp8_ds_mla"
        is_fp8 = not request.arch.is_amd and request.kv_dtype.startswith("fp8")
        if is_fp8 and model.heads // layout.tensor > _MOST_SPARSE_FP8_HEADS:
            return f"with an FP8 cache, DCP for sparse attention takes at most {_MOST_SPARSE_FP8_HEADS} heads on a rank"
    return None


def _widest_token(blocks: tuple[Block, ...], ranks: int) -> float:
    return max((cache.bytes_per_token(ranks, 1) for cache in _caches(blocks)), default=0)


def combination_obstacle(model: Model, request: AttentionRequest, layout: Parallelism) -> str | None:
    """Say why vLLM cannot run this model with these options. `plan` avoids them, and a server refuses them."""
    method, is_amd = request.speculative_method, request.arch.is_amd
    if model.family == Family.KIMI_K3 and not is_amd and request.kv_dtype.startswith("fp8"):
        return "K3's FP8 KV cache needs FP8 queries, which Hopper's prefill lacks; use --kv-cache-dtype=bfloat16"
    if model.attention == "sparse-mla" and is_amd and request.arch != GFX950 and request.kv_dtype == "fp8_ds_mla":
        return "on ROCm, this KV cache dtype needs gfx950; use --kv-cache-dtype=fp8"
    if layout.pipeline > 1 and (method == "eagle3" or (method == "dspark" and is_amd)):
        return f"vLLM cannot run this model's {method} draft with pipeline parallelism"
    # The draft's page is then the largest, and vLLM cannot pad an MLA page to it.
    is_k3_draft = is_amd and (model.family, method) == (Family.KIMI_K3, "dspark")
    if is_k3_draft and _widest_token(model.drafts, layout.tensor) > _widest_token(model.layers, layout.tensor):
        return "on ROCm, vLLM cannot lay out the KV cache of K3's draft on so few ranks; use a larger TP size"
    return context_obstacle(model, request, layout)
