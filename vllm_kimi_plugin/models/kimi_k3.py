"""Kimi K3: linear attention in most layers, and experts in a latent space. K3.1 makes the rest sparse."""

from vllm_kimi_plugin.kernels.shapes import Activation, MoEShape
from vllm_kimi_plugin.models.builder import Builder
from vllm_kimi_plugin.models.deepseek_v3 import latent_attention
from vllm_kimi_plugin.models.parts import Block, Cache, Family, Model, Plain

_PARSERS = ("--trust-remote-code", "--tool-call-parser=kimi_k3", "--reasoning-parser=kimi_k3")


def _linear_attention(b: Builder, parent: str) -> Block:
    config = b.text["linear_attn_config"]
    heads, width, taps = (b.size(key, within=config) for key in ("num_heads", "head_dim", "short_conv_kernel_size"))
    inner = heads * width
    projections = ("q_proj", "k_proj", "v_proj", *(("g_proj",) if config.get("use_full_rank_gate") else ()))
    return (
        b.matrix(parent, "in_proj", {**dict.fromkeys(projections, inner), "b_proj": heads}, b.hidden, "rows"),
        b.matrix(parent, "f_a_proj", width, b.hidden, None),
        b.matrix(parent, "f_b_proj", inner, width, "rows"),
        b.matrix(parent, "o_proj", b.hidden, inner, "columns"),
        Plain(inner * (3 * taps + 1), split=True, itemsize=4),
        Cache(state_bytes=inner * (4 * width + 6 * (taps - 1)), draft_state_bytes=6 * inner),
    )


def _attention(b: Builder, index: int) -> Block:
    parent = f"layers.{index}.self_attn"
    if index + 1 in b.text["linear_attn_config"]["kda_layers"]:
        return _linear_attention(b, parent)
    if not b.text.get("mla_use_output_gate"):
        return latent_attention(b, parent)
    return (*latent_attention(b, parent), b.matrix(parent, "g_proj", b.heads * b.size("v_head_dim"), b.hidden, "rows"))


def _feed_forward(b: Builder, index: int) -> Block:
    if index < b.size("first_k_dense_replace", 0):
        return b.mlp(f"layers.{index}.mlp", b.size("intermediate_size"), splits_tokens=not b.is_amd)
    activation = Activation()
    if b.text.get("hidden_act") == "situ":
        linear_beta = float(b.text.get("activation_situ_linear_beta") or 0)
        activation = Activation(beta=float(b.needed("activation_situ_beta")), linear_beta=linear_beta or None)
    parent, latent = f"layers.{index}.block_sparse_moe", b.size("routed_expert_hidden_size", 0)
    sizes = b.size("num_experts"), b.size("num_experts_per_token"), latent or b.hidden, b.size("moe_intermediate_size")
    shape = MoEShape(*sizes, activation)
    shared = b.size("num_shared_experts", 0) * shape.intermediate
    return (
        b.experts(parent, shape, ("w1", "w3", "w2"), b.size("min_moe_intermediate_per_partition", 256)),
        *b.mlp(f"{parent}.shared_experts", shared, splits_tokens=not b.is_amd),
        # The router and the latent projections are never quantized, whatever the ignore list says.
        Plain((shape.experts + latent) * b.hidden + latent),
        Plain(latent * b.hidden, split=b.is_amd and b.text.get("routed_scaling_factor") in (None, 1)),
        Plain(shape.experts, itemsize=4),
    )


def describe(b: Builder) -> Model:
    norms = Plain((6 if b.text.get("attn_res_block_size") else 2) * b.hidden)
    linear_heads = b.size("num_heads", within=b.needed("linear_attn_config"))
    is_sparse = bool(b.text.get("dsa_config"))
    return Model(
        name="Kimi K3.1" if is_sparse else Family.KIMI_K3.value,
        family=Family.KIMI_K3,
        attention="other-mla" if is_sparse else "mla",
        heads=b.heads,
        divisors=(("attention heads", b.heads), ("linear attention heads", linear_heads)),
        first=(b.vocabulary(), *b.vision_tower()),
        layers=tuple((*_attention(b, index), *_feed_forward(b, index), norms) for index in range(b.layers)),
        last=b.output(),
        parsers=_PARSERS,
        has_vision=b.config.get("vision_config") is not None,
    )
