"""DeepSeek V4 and V4.1: compressed sparse attention, and a clamp in the experts."""

from dataclasses import replace

from vllm_kimi_plugin.kernels.shapes import Activation, MoEShape
from vllm_kimi_plugin.models.builder import Builder
from vllm_kimi_plugin.models.parts import Block, Cache, Family, Model, Plain
from vllm_kimi_plugin.schema import one_of

_PARSERS = ("--tokenizer-mode", "--tool-call-parser", "--reasoning-parser")
_PROJECTIONS = ("w1", "w3", "w2")
_ENTRY_BYTES = 584
"""Of the `fp8_ds_mla` cache: 448 FP8 values, 64 in bfloat16, and 8 bytes of scales."""
_INDEXED_RATIO = 4
_RATES = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def _cache(token_bytes: float, window: int = 0, block_size: int = 0) -> Cache:
    return Cache(token_bytes=token_bytes, window=window, block_size=block_size, alignment=576)


def _is_v41(b: Builder) -> bool:
    return bool(b.config["model_type"] == "deepseek_v41")


def _compression(b: Builder, parent: str, index: int) -> Block:
    """A compressor keeps a float32 value and a score for each token that it has yet to pool."""
    width = b.size("head_dim")
    if _is_v41(b):
        return (Plain(2 * width * b.hidden),) if index in (b.text.get("kv_source_layer_ids") or ()) else ()
    if (ratio := _ratio(b, index)) <= 1:
        return ()
    if ratio != _INDEXED_RATIO:
        return Plain(2 * width * b.hidden), _cache(_ENTRY_BYTES / ratio), _cache(8 * width, ratio, 8)
    heads, index_width = b.size("index_n_heads"), b.size("index_head_dim")
    return (
        b.matrix(f"{parent}.indexer", "wq_b", heads * index_width, b.size("q_lora_rank"), None),
        # These layers' windows overlap, which doubles both compressors.
        Plain((4 * width + 4 * index_width + heads) * b.hidden),
        _cache(_ENTRY_BYTES / ratio),
        replace(_cache((index_width + 4) / ratio), fp4_token_bytes=(index_width / 2 + index_width / 32) / ratio),
        _cache(16 * width, 2 * ratio, 4),
        _cache(16 * index_width, 2 * ratio, 4),
    )


def _ratio(b: Builder, index: int) -> int:
    """DeepSeek's files list the ratios. Transformers, and so the engine, keeps each layer's type in their place."""
    if index >= b.layers:
        return 0
    if b.text.get("layer_types"):
        rates, name = {**_RATES, **(b.text.get("compress_rates") or {})}, b.of_layer("layer_types", index)
        one_of(*rates)(name, f"layer_types[{index}]")
        return int(rates[name])
    return int(b.of_layer("compress_ratios", index))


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
    if index >= b.layers:
        experts, top_k = b.size("dspark_n_routed_experts", 0), b.size("dspark_num_experts_per_tok", 0)
        shape = shape._replace(experts=experts or shape.experts, top_k=top_k or shape.top_k)
    shared = b.size("n_shared_experts", 0) * shape.intermediate
    is_hashed = index < _hash_layers(b)
    return (
        b.matrix(attention, "fused_wqa_wkv", {"wq_a": query_rank, "wkv": width}, b.hidden, None),
        b.matrix(attention, "wq_b", b.heads * width, query_rank, "rows"),
        b.matrix(attention, "wo_a", output_rank, b.heads * width // groups, "rows"),
        b.matrix(attention, "wo_b", b.hidden, output_rank, "columns"),
        _cache(_ENTRY_BYTES, b.size("sliding_window", 128), 64),
        *_compression(b, attention, index),
        b.experts(f"{name}.ffn", shape, _PROJECTIONS),
        *b.mlp(f"{name}.ffn.shared_experts", shared, _PROJECTIONS, splits_tokens=not b.is_amd),
        Plain((shape.experts + 2) * b.hidden),
        Plain(2 * (2 + streams) * streams**2 * b.hidden + is_hashed * b.size("vocab_size") * shape.top_k, itemsize=4),
    )


def describe(b: Builder) -> Model:
    # A DSpark draft has a layer for each layer that it reads.
    dspark_layers = len(b.text.get("dspark_target_layer_ids") or ())
    count = dspark_layers or len(b.draft_layers())
    # V4.1's n-gram tables are left out: vLLM keeps them in the host's memory.
    family = Family.DEEPSEEK_V41 if _is_v41(b) else Family.DEEPSEEK_V4
    # The numbers of tokens are those of vLLM's recipes.
    dspark_tokens = b.size("dspark_block_size", 5) if _is_v41(b) else 7
    return Model(
        name=family.value,
        family=family,
        attention="other-mla" if _is_v41(b) else "deepseek-v4",
        heads=b.heads,
        divisors=(("attention heads", b.heads), ("output groups", b.size("o_groups"))),
        first=(b.vocabulary(), *b.vision_tower()),
        layers=tuple(_layer(b, f"layers.{index}", index) for index in range(b.layers)),
        last=b.output(),
        drafts=tuple(_layer(b, f"mtp.{index}", b.layers + index) for index in range(count)),
        speculative_method="dspark" if dspark_layers else "mtp" if count else None,
        speculative_tokens=dspark_tokens if dspark_layers else 2 if b.is_amd else 1,
        speculative_options=(("draft_sample_method", "probabilistic"),) if dspark_layers else (),
        parsers=tuple(f"{option}={b.config['model_type']}" for option in _PARSERS),
        # One in float32 for the window, and one for the compressed tokens.
        table_bytes=8 * b.rotary_values(),
        has_vision=b.config.get("vision_config") is not None,
    )
