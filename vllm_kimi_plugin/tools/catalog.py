"""The sizes of the models that the plugin is for, under the keys of their configs, and the GPUs' memory and rates."""

from typing import Any, NamedTuple

_LATENT_ATTENTION = {
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
}  # fmt: skip
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128}
_K2 = {
    **_LATENT_ATTENTION, "hidden_size": 7168, "vocab_size": 163840, "num_hidden_layers": 61, "num_attention_heads": 64,
    "first_k_dense_replace": 1, "intermediate_size": 18432,
    "n_routed_experts": 384, "num_experts_per_tok": 8, "n_shared_experts": 1, "moe_intermediate_size": 2048,
}  # fmt: skip
_K3 = {
    **_LATENT_ATTENTION, "hidden_size": 7168, "vocab_size": 163840, "num_hidden_layers": 93, "num_attention_heads": 96,
    "first_k_dense_replace": 1, "intermediate_size": 33792, "mla_use_output_gate": True, "attn_res_block_size": 12,
    "num_experts": 896, "num_experts_per_token": 16, "num_shared_experts": 2, "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0,
    "linear_attn_config": {
        "kda_layers": [layer for layer in range(1, 93) if layer % 4],
        "num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4, "use_full_rank_gate": True,
    },
}  # fmt: skip
_V32 = {
    **_K2, **_INDEXER, "vocab_size": 129280, "num_attention_heads": 128, "first_k_dense_replace": 3,
    "n_routed_experts": 256, "index_topk": 2048, "num_nextn_predict_layers": 1,
}  # fmt: skip
_V4 = {
    **_INDEXER, "hidden_size": 4096, "vocab_size": 129280, "num_hidden_layers": 43, "num_attention_heads": 64,
    "head_dim": 512, "q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "n_routed_experts": 256, "num_experts_per_tok": 6, "n_shared_experts": 1, "moe_intermediate_size": 2048,
    "index_topk": 512, "swiglu_limit": 10.0, "num_hash_layers": 3, "num_nextn_predict_layers": 1,
}  # fmt: skip

CATALOG: dict[str, dict[str, Any]] = {
    "k2": {"model_type": "kimi_k25", "text_config": _K2},
    "k3": {"model_type": "kimi_k3", "text_config": _K3},
    "v3.2": {"model_type": "deepseek_v32", **_V32},
    "v4": {"model_type": "deepseek_v4", **_V4},
}
"""Without quantization configs or vision towers."""

MEMORY_BYTES = {
    "h100": 81_559 * 2**20,
    "h200": 143_771 * 2**20,
    "h20": 97_871 * 2**20,
    "mi300x": 205_800_000_000,
    "mi325x": 256 * 2**30,
    "mi355x": 288 * 2**30,
    "mi350x": 288 * 2**30,
}
"""Of each GPU, as its driver reports it; the last three are the vendor's figures."""


class Peaks(NamedTuple):
    """A GPU's peak rates for each second, as its vendor gives them."""

    memory: float
    """Bytes."""
    bfloat16: float
    """Operations on dense matrices."""
    link: float
    """Bytes one way: to the switch, or where there is none, to each other GPU of the node."""
    has_switch: bool = False

    def operations(self, bits: int) -> float:
        """Each halving of the numbers' width doubles the rate."""
        return self.bfloat16 * 16 / bits

    def link_to(self, peers: int) -> float:
        """Return the bytes a second that it can send to that many other GPUs together."""
        return self.link * (1 if self.has_switch else peers)


PEAKS = {
    "h100": Peaks(3.35e12, 989e12, 450e9, has_switch=True),
    "h200": Peaks(4.8e12, 989e12, 450e9, has_switch=True),
    "h20": Peaks(4e12, 148e12, 450e9, has_switch=True),
    "mi300x": Peaks(5.3e12, 1307e12, 64e9),
    "mi325x": Peaks(6e12, 1307e12, 64e9),
    "mi355x": Peaks(8e12, 2517e12, 76.8e9),
    "mi350x": Peaks(8e12, 2307e12, 76.8e9),
}
"""Of the SXM and OAM modules."""
