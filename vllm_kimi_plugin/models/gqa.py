"""Models with grouped-query attention: Llama, Qwen3 and Granite, with or without experts."""

from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.models.builder import Builder
from vllm_kimi_plugin.models.parts import Block, Cache, Model, Plain

_TOOL_PARSERS = {"llama": "llama3_json", "qwen3": "hermes", "granite": "granite"}


def _feed_forward(b: Builder, index: int) -> Block:
    count = b.size("num_experts", 0) or b.size("num_local_experts", 0)
    is_dense = index in (b.text.get("mlp_only_layers") or ()) or (index + 1) % (b.size("decoder_sparse_step", 1) or 1)
    if not count or is_dense:
        return b.mlp(f"layers.{index}.mlp", b.size("intermediate_size"))
    width = b.size("moe_intermediate_size", 0) or b.size("intermediate_size")
    parent = "block_sparse_moe" if b.text.get("model_type") == "granitemoe" else "mlp"
    shape = MoEShape(count, b.size("num_experts_per_tok"), b.hidden, width)
    return b.experts(f"layers.{index}.{parent}", shape), Plain(count * b.hidden)


def _attention(b: Builder, index: int) -> Block:
    parent, width = f"layers.{index}.self_attn", b.size("head_dim", 0) or b.hidden // b.heads
    kv_heads = b.size("num_key_value_heads", 0) or b.heads
    rows = {"q_proj": b.heads * width, "k_proj": kv_heads * width, "v_proj": kv_heads * width}
    return (
        b.matrix(parent, "qkv_proj", rows, b.hidden, "rows", kv_heads),
        b.matrix(parent, "o_proj", b.hidden, b.heads * width, "columns"),
        Plain(2 * b.hidden),
        Cache(values=2 * width, heads=kv_heads),
    )


def describe(b: Builder) -> Model:
    name = b.config["model_type"]
    return Model(
        name=name,
        attention="gqa",
        heads=b.heads,
        divisors=(("attention heads", b.heads),),
        first=(b.vocabulary(), *b.vision_tower()),
        layers=tuple(_attention(b, index) + _feed_forward(b, index) for index in range(b.layers)),
        last=b.output(),
        has_vision=b.config.get("vision_config") is not None,
        parsers=tuple(f"--tool-call-parser={parser}" for family, parser in _TOOL_PARSERS.items() if family in name),
    )
