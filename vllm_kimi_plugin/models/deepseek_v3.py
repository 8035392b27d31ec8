"""Kimi K2, K2.5 and K2.6, and DeepSeek V3 and V3.2."""

from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.models.builder import Builder
from vllm_kimi_plugin.models.parts import Block, Cache, Family, Model, Plain

_KIMI_PARSERS = ("--trust-remote-code", "--tool-call-parser=kimi_k2", "--reasoning-parser=kimi_k2")
_V3_PARSERS = ("--tool-call-parser=deepseek_v3", "--reasoning-parser=deepseek_v3")
_V32_PARSERS = ("--tokenizer-mode=deepseek_v32", "--tool-call-parser=deepseek_v32", "--reasoning-parser=deepseek_v3")


def latent_attention(b: Builder, parent: str) -> Block:
    query_rank, rank, rope = b.size("q_lora_rank", 0), b.size("kv_lora_rank"), b.size("qk_rope_head_dim")
    key, value = b.size("qk_nope_head_dim"), b.size("v_head_dim")
    queries, latents = b.heads * (key + rope), {"kv_a_proj_with_mqa": rank + rope}
    if query_rank:
        down = b.matrix(parent, "fused_qkv_a_proj", {"q_a_proj": query_rank, **latents}, b.hidden, None)
        query = b.matrix(parent, "q_b_proj", queries, query_rank, "rows")
    else:
        down = b.matrix(parent, "kv_a_proj_with_mqa", latents, b.hidden, None)
        query = b.matrix(parent, "q_proj", queries, b.hidden, "rows")
    return (
        down,
        query,
        b.matrix(parent, "kv_b_proj", b.heads * (key + value), rank, "rows"),
        b.matrix(parent, "o_proj", b.hidden, b.heads * value, "columns"),
        Plain(query_rank + rank),
        Cache(values=rank + rope),
    )


def _indexer(b: Builder, parent: str) -> Block:
    heads, width = b.size("index_n_heads"), b.size("index_head_dim")
    return (
        b.matrix(parent, "wq_b", heads * width, b.size("q_lora_rank"), None),
        Plain((heads + width) * b.hidden),
        Cache(token_bytes=width + 4),
    )


def _layer(b: Builder, index: int) -> Block:
    name = f"layers.{index}"
    block = (*latent_attention(b, f"{name}.self_attn"), Plain(2 * b.hidden))
    if b.text.get("index_topk"):
        block += _indexer(b, f"{name}.self_attn.indexer")
    if index < b.size("first_k_dense_replace", 0) or index % (b.size("moe_layer_freq", 1) or 1):
        return block + b.mlp(f"{name}.mlp", b.size("intermediate_size"))
    sizes = b.size("n_routed_experts"), b.size("num_experts_per_tok"), b.hidden, b.size("moe_intermediate_size")
    shape = MoEShape(*sizes)
    shared = b.mlp(f"{name}.mlp.shared_experts", b.size("n_shared_experts", 0) * shape.intermediate, splits_tokens=True)
    router = Plain(shape.experts * b.hidden), Plain(shape.experts, itemsize=4)
    return (*block, b.experts(f"{name}.mlp", shape), *shared, *router)


def describe(b: Builder) -> Model:
    is_kimi, is_sparse = "kimi" in str(b.config.get("model_type")), bool(b.text.get("index_topk"))
    drafts = tuple((*_layer(b, index), Plain(2 * b.hidden**2)) for index in b.draft_layers())
    family = Family.KIMI_K2 if is_kimi else Family.DEEPSEEK_V32 if is_sparse else Family.DEEPSEEK_V3
    return Model(
        name=family.value,
        family=family,
        attention="sparse-mla" if is_sparse else "mla",
        heads=b.heads,
        divisors=(("attention heads", b.heads),),
        first=(b.vocabulary(), *b.vision_tower()),
        layers=tuple(_layer(b, index) for index in range(b.layers)),
        last=b.output(),
        drafts=drafts,
        speculative_method="mtp" if drafts else None,
        speculative_tokens=3 if is_sparse else 1,
        table_bytes=2 * b.rotary_values() * (1 + is_sparse),
        has_vision=b.config.get("vision_config") is not None,
        parsers=_KIMI_PARSERS if is_kimi else _V32_PARSERS if is_sparse else _V3_PARSERS,
    )
