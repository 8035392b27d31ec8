"""What a model's config must have beside its sizes, which `Builder.size` checks as it reads them."""

from collections.abc import Mapping
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.schema import FLAG, NUMBER, OBJECT, TEXT, list_of, map_of, one_of, record, refusal, whole

_LAYERS = list_of(whole())
_ROPE = record(factor=NUMBER, rope_type=TEXT, type=TEXT)
_FIELDS = record(
    model_type=TEXT,
    dtype=TEXT,
    torch_dtype=TEXT,
    tie_word_embeddings=FLAG,
    vision_config=OBJECT,
    rope_scaling=_ROPE,
    rope_parameters=_ROPE,
    max_position_embeddings=whole(),
    hidden_act=TEXT,
    routed_scaling_factor=NUMBER,
    mlp_only_layers=_LAYERS,
    index_topk=whole(1),
    # Kimi K3
    linear_attn_config=record(kda_layers=_LAYERS, use_full_rank_gate=FLAG, required=["kda_layers"]),
    mla_use_output_gate=FLAG,
    attn_res_block_size=whole(),
    activation_situ_beta=NUMBER,
    activation_situ_linear_beta=NUMBER,
    dsa_config=OBJECT,
    # DeepSeek V4
    expert_dtype=one_of("fp4", "fp8"),
    swiglu_limit=NUMBER,
    compress_ratios=_LAYERS,
    compress_rates=map_of(whole()),
    layer_types=list_of(TEXT),
    mlp_layer_types=list_of(TEXT),
    kv_source_layer_ids=_LAYERS,
    dspark_target_layer_ids=_LAYERS,
    never_null=["expert_dtype"],
)
_EXPERTS_BY_TOP_K = {
    "num_experts_per_tok": ("n_routed_experts", "num_experts", "num_local_experts"),
    "num_experts_per_token": ("num_experts",),
    "dspark_num_experts_per_tok": ("dspark_n_routed_experts", "n_routed_experts"),
}


def check_fields(config: Mapping[str, Any]) -> None:
    _FIELDS(config, "")
    record(text_config=_FIELDS)(config, "")
    text = config.get("text_config") or config
    if "hidden_size" not in text and "hidden_size" not in config:
        raise PluginError("the config has no hidden_size, either at its top or in a text_config")
    for key, counts in _EXPERTS_BY_TOP_K.items():
        top_k, count = text.get(key), next(filter(text.get, counts), None)
        if count and type(top_k) is type(text[count]) is int and top_k > text[count]:
            raise refusal(key, f"at most {count}, which is {text[count]}", top_k)
