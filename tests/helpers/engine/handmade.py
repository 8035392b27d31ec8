"""Tiny K3 and V4 checkpoints, under the real ones' tensor names. transformers has neither model as published."""

import torch

from tests.formats import packed
from tests.helpers.engine.checkpoints import VISION, save
from tests.helpers.fakes.quantization import CONFIGS, DENSE
from vllm_kimi_plugin.tools.catalog import CATALOG
from vllm_kimi_plugin.tools.demo.checkpoint import save_byte_tokenizer
from vllm_kimi_plugin.tools.demo.quantize import compress, decompress, scheme_for

HIDDEN, EXPERTS = 256, 4
_SHARED = {
    "hidden_size": HIDDEN,
    "vocab_size": 256,
    "q_lora_rank": 128,
    "max_position_embeddings": 512,
    "topk_method": "noaux_tc",
}


class Tensors(dict):
    """`values` holds what each expert's matrices stand for."""

    def __init__(self):
        super().__init__()
        self.generator, self.values = torch.Generator().manual_seed(0), {}

    def random(self, *shape, gain=1.0):
        return (gain * torch.randn(shape, generator=self.generator) / shape[-1] ** 0.5).bfloat16()

    def weights(self, parent, **shapes):
        for name, shape in shapes.items():
            self[f"{parent}.{name}.weight"] = (
                torch.ones(shape).bfloat16() if isinstance(shape, int) else self.random(*shape)
            )

    def experts(self, parent, layer, inputs, width, pack):
        for expert in range(EXPERTS):
            for name, shape in (("w1", (width, inputs)), ("w3", (width, inputs)), ("w2", (inputs, width))):
                parts = pack(self, shape)
                self.values[layer, expert, name] = parts.pop("value")
                self.update({f"{parent}.experts.{expert}.{name}.{part}": tensor for part, tensor in parts.items()})


def _mxfp4(tensors, shape):
    # Large enough for SiTU's bends and V4's clamps.
    parts = compress(tensors.random(*shape, gain=8), scheme_for("mxfp4"))
    return {**parts, "value": decompress(parts, scheme_for("mxfp4"))}


def _v4_mxfp4(tensors, shape):
    parts = _mxfp4(tensors, shape)
    return {
        "weight": parts["weight_packed"].view(torch.int8),
        "scale": parts["weight_scale"].view(torch.float8_e8m0fnu),
        "value": parts["value"],
    }


def _nvfp4(tensors, shape):
    return packed.sized(packed.load("modelopt-nvfp4")[1][len(tensors) % 3], *shape, tensors.generator)


def kimi_k3(folder, width=96):
    heads, inner, latent, t = 2, 256, 128, Tensors()
    text = {
        **CATALOG["k3"]["text_config"],
        **_SHARED,
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
    }
    text.update(
        num_hidden_layers=2, num_attention_heads=heads, num_key_value_heads=heads, intermediate_size=128,
        attn_res_block_size=2,
        num_experts=EXPERTS, num_experts_per_token=3, moe_intermediate_size=width, routed_expert_hidden_size=latent,
        latent_moe_use_norm=True, mla_use_nope=True, num_expert_group=1, topk_group=1,
        moe_router_activation_func="sigmoid",
        linear_attn_config={**text["linear_attn_config"], "kda_layers": [1], "full_attn_layers": [2],
        "num_heads": heads, "gate_lower_bound": -5.0},
        quantization_config={**CONFIGS["mxfp4"], "ignore": DENSE}, pad_token_id=0, bos_token_id=1, eos_token_id=2,
    )  # fmt: skip
    root = "language_model.model"
    t.weights("language_model", lm_head=(256, HIDDEN))
    t.weights(
        root, embed_tokens=(256, HIDDEN), norm=HIDDEN, output_attn_res_norm=HIDDEN, output_attn_res_proj=(1, HIDDEN)
    )
    for layer in range(2):
        norms = ("input_layernorm", "post_attention_layernorm", "mlp_res_norm", "self_attention_res_norm")
        t.weights(
            f"{root}.layers.{layer}",
            **dict.fromkeys(norms, HIDDEN),
            mlp_res_proj=(1, HIDDEN),
            self_attention_res_proj=(1, HIDDEN),
        )
        t.weights(f"{root}.layers.{layer}.self_attn", g_proj=(inner, HIDDEN), o_proj=(HIDDEN, inner))
    linear = f"{root}.layers.0.self_attn"
    t.weights(
        linear,
        **{f"{name}_proj": (inner, HIDDEN) for name in "qkv"},
        **{f"{name}_conv1d": (inner, 1, 4) for name in "qkv"},
    )
    t.weights(linear, f_a_proj=(128, HIDDEN), f_b_proj=(inner, 128), b_proj=(heads, HIDDEN), o_norm=128)
    t[f"{linear}.A_log"], t[f"{linear}.dt_bias"] = torch.zeros(heads), torch.zeros(inner)
    t.weights(f"{root}.layers.0.mlp", gate_proj=(128, HIDDEN), up_proj=(128, HIDDEN), down_proj=(HIDDEN, 128))
    t.weights(
        f"{root}.layers.1.self_attn", q_a_proj=(128, HIDDEN), q_a_layernorm=128, q_b_proj=(heads * 192, 128),
        kv_a_proj_with_mqa=(576, HIDDEN), kv_a_layernorm=512, kv_b_proj=(heads * 256, 512),
    )  # fmt: skip
    moe = f"{root}.layers.1.block_sparse_moe"
    t.weights(
        moe,
        gate=(EXPERTS, HIDDEN),
        routed_expert_down_proj=(latent, HIDDEN),
        routed_expert_up_proj=(HIDDEN, latent),
        routed_expert_norm=latent,
    )
    t.weights(
        f"{moe}.shared_experts",
        gate_proj=(2 * width, HIDDEN),
        up_proj=(2 * width, HIDDEN),
        down_proj=(HIDDEN, 2 * width),
    )
    t[f"{moe}.gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    t.experts(moe, 1, latent, width, _mxfp4)

    config = {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "dtype": "bfloat16",
        "text_config": text,
    }
    save_byte_tokenizer(save(folder, {**config, "media_placeholder_token_id": 255, "vision_config": VISION}, dict(t)))
    return t.values


def deepseek_v4(folder, quantization):
    """Three layers, the first hash-routed. Attention is left out: it does not run on a CPU."""
    t = Tensors()
    config = {
        **CATALOG["v4"],
        **_SHARED,
        "architectures": ["DeepseekV4ForCausalLM"],
        "torch_dtype": "bfloat16",
        "expert_dtype": "fp4",
    }
    config.update(
        num_hidden_layers=3, num_hash_layers=1, compress_ratios=[0, 4, 128, 0], num_attention_heads=8, o_groups=2,
        o_lora_rank=128,
        n_routed_experts=EXPERTS, num_experts_per_tok=3, moe_intermediate_size=128,
        quantization_config=CONFIGS[quantization],
        scoring_func="sqrtsoftplus", routed_scaling_factor=1.5, norm_topk_prob=True, qk_rope_head_dim=64,
    )  # fmt: skip
    for layer in range(3):
        ffn = f"layers.{layer}.ffn"
        t.weights(ffn, gate=(EXPERTS, HIDDEN))
        if layer:
            t[f"{ffn}.gate.bias"] = torch.zeros(EXPERTS)
        else:
            t[f"{ffn}.gate.tid2eid"] = torch.rand(256, EXPERTS, generator=t.generator).topk(3).indices
        t.experts(ffn, layer, HIDDEN, 128, _nvfp4 if "nvfp4" in quantization else _v4_mxfp4)
        for name, shape in (("w1", (128, HIDDEN)), ("w3", (128, HIDDEN)), ("w2", (HIDDEN, 128))):
            t[f"{ffn}.shared_experts.{name}.weight"] = torch.zeros(shape, dtype=torch.float8_e4m3fn)
            t[f"{ffn}.shared_experts.{name}.scale"] = torch.ones(shape[0] // 128, shape[1] // 128).to(
                torch.float8_e8m0fnu
            )
    save_byte_tokenizer(save(folder, config, dict(t)))
    return t
