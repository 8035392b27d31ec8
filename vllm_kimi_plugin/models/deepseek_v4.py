"""DeepSeek V4: compressed sparse attention, and a clamp in the experts."""

from vllm_kimi_plugin.kernels.shapes import Activation, MoEShape
from vllm_kimi_plugin.models.builder import Builder
from vllm_kimi_plugin.models.parts import Block, Cache, Family, Model, Plain

_PARSERS = ("--tokenizer-mode=deepseek_v4", "--tool-call-parser=deepseek_v4", "--reasoning-parser=deepseek_v4")
_PROJECTIONS = ("w1", "w3", "w2")
_ENTRY_BYTES = 584
"""Of the `fp8_ds_mla` cache: 448 FP8 values, 64 in bfloat16, and 8 bytes of scales."""
_INDEXED_RATIO = 4
_RATES = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def _compression(b: Builder, parent: str, ratio: int) -> Block:
    if ratio <= 1:
        return ()
    width = b.size("head_dim")
    if ratio != _INDEXED_RATIO:
        return Plain(2 * width * b.hidden), Cache(token_bytes=_ENTRY_BYTES / ratio)
    heads, index_width = b.size("index_n_heads"), b.size("index_head_dim")
    return (
        b.matrix(f"{parent}.indexer", "wq_b", heads * index_width, b.size("q_lora_rank"), None),
        # These layers' windows overlap, which doubles both compressors.
        Plain((4 * width + 4 * index_width + heads) * b.hidden),
        Cache(token_bytes=(_ENTRY_BYTES + index_width + 4) / ratio),
    )


def _ratio(b: Builder, index: int) -> int:
    """DeepSeek's files list the ratios. Transformers, and so the engine, keeps each layer's type in their place."""
    if index >= b.layers:
        return 0
    if b.text.get("layer_types"):
        return int({**_RATES, **(b.text.get("compress_rates") or {})}[b.text["layer_types"][index]])
    return int(b.text["compress_ratios"][index])


def _hash_layers(b: Builder) -> int:
    types = b.text.get("mlp_layer_types")
    return int(types.count("hash_moe")) if types else b.size("num_hash_layers", 0)


def _layer(b: Builder, name: str, index: int) -> Block:
    attention, width, query_rank = f"{name}.attn", b.size("head_dim"), b.size("q_lora_rank")
    groups, streams = b.size("o_groups"), b.size("hc_mult", 4)
    output_rank = groups * b.size("o_lora_rank")
    limit = float(b.text.get("swiglu_limit") or 0) or None
    sizes = b.size("n_routed_experts"), b.size("num_experts_per_tok"), b.hidden, b.size("moe_intermediate_size")
    shape = MoEShape(*sizes, Activation(limit=limit))
    is_hashed = index < _hash_layers(b)
    return (
        b.matrix(attention, "fused_wqa_wkv", {"wq_a": query_rank, "wkv": width}, b.hidden, None),
        b.matrix(attention, "wq_b", b.heads * width, query_rank, "rows"),
        b.matrix(attention, "wo_a", output_rank, b.heads * width // groups, "rows"),
        b.matrix(attention, "wo_b", b.hidden, output_rank, "columns"),
        *_compression(b, attention, _ratio(b, index)),
        b.experts(f"{name}.ffn", shape, _PROJECTIONS),
        *b.mlp(f"{name}.ffn.shared_experts", b.size("n_shared_experts", 0) * shape.intermediate, _PROJECTIONS),
        Plain((shape.experts + 2) * b.hidden),
        Plain(2 * (2 + streams) * streams**2 * b.hidden + is_hashed * b.size("vocab_size") * shape.top_k, itemsize=4),
    )


def describe(b: Builder) -> Model:
    # A DSpark draft has a layer for each layer that it reads.
    dspark_layers = len(b.text.get("dspark_target_layer_ids") or ())
    count = dspark_layers or len(b.draft_layers())
    return Model(
        name=Family.DEEPSEEK_V4.value,
        family=Family.DEEPSEEK_V4,
        attention="deepseek-v4",
        heads=b.heads,
        divisors=(("attention heads", b.heads), ("output groups", b.size("o_groups"))),
        first=(b.vocabulary(),),
        layers=tuple(_layer(b, f"layers.{index}", index) for index in range(b.layers)),
        last=b.output(),
        drafts=tuple(_layer(b, f"mtp.{index}", b.layers + index) for index in range(count)),
        speculative_method="dspark" if dspark_layers else "mtp" if count else None,
        speculative_tokens=b.size("dspark_block_size", 1),
        parsers=_PARSERS,
    )
