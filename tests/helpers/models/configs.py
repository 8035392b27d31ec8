"""Configs beside the matrix's: V3.2, V4.1, K3.1, a family that `plan` does not know, and the recipes' drafts."""

import copy

from tests.helpers.fakes.quantization import CONFIGS
from tests.helpers.rehearsal import configs as matrix
from vllm_kimi_plugin.tools.catalog import CATALOG

_K2, _K3, _V4 = (matrix.OWN[name] for name in ("k2-int4", "k3-mxfp4", "v4-mxfp4"))
_V32 = {
    **_K2["text_config"], **CATALOG["v3.2"], "architectures": ["DeepseekV32ForCausalLM"], "num_key_value_heads": 128,
    "quantization_config": CONFIGS["fp8"],
}  # fmt: skip
_V41_TEXT = {
    **{key: value for key, value in _V4.items() if key not in ("architectures", "quantization_config", "expert_dtype")},
    "model_type": "deepseek_v41_text", "hidden_size": 5120, "moe_intermediate_size": 2304, "n_routed_experts": 384,
    "num_hidden_layers": 40, "q_lora_rank": 1280, "index_n_heads": 32, "num_hash_layers": 0,
    "compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0],
    "kv_source_layer_ids": [2, 8, 14, 20], "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "candidate_source_layer_id": 20, "candidate_topk_blocks": 2048, "candidate_block_size": 8,
    "engram_layer_ids": [1, 14], "engram_num_embeddings": [384006168, 384016682], "engram_max_ngram_size": 4,
    "engram_vocab_size": 16000000, "engram_n_heads": 8, "engram_head_dim": 256, "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 99092, "num_nextn_predict_layers": 3,
    "dspark_block_size": 5, "dspark_noise_token_id": 128799, "dspark_target_layer_ids": [37, 38, 39],
    "dspark_markov_rank": 256, "dspark_n_routed_experts": 128, "dspark_num_experts_per_tok": 3,
}  # fmt: skip
_V41 = {
    "model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"], "dtype": "bfloat16",
    "image_token_id": 129264, "text_config": _V41_TEXT,
    "vision_config": {"num_hidden_layers": 32, "hidden_size": 1024, "intermediate_size": 2816},
    "quantization_config": {
        **CONFIGS["fp8"], "weight_block_size": [32, 32], "scale_fmt": "ue8m0", "expert_dtype": "fp4",
    },
}  # fmt: skip
# The indexer has the default sizes of vLLM's config class.
_K31_INDEXER = {"dsa_layers": _K3["text_config"]["linear_attn_config"]["full_attn_layers"], "index_head_dim": 64}
_K31 = {
    **_K3, "model_type": "kimi_k31", "architectures": ["KimiK31ForConditionalGeneration"],
    "text_config": {**_K3["text_config"], "dsa_config": _K31_INDEXER},
}  # fmt: skip
_DSPARK = {
    "dspark_block_size": 5, "dspark_noise_token_id": 128799, "dspark_target_layer_ids": [40, 41, 42],
    "dspark_markov_rank": 256, "compress_ratios": [*_V4["compress_ratios"], 0, 0],
}  # fmt: skip
_MIXTRAL = {
    "model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "dtype": "bfloat16", "hidden_size": 8192,
    "intermediate_size": 65536, "num_hidden_layers": 6, "num_attention_heads": 64, "num_key_value_heads": 8,
    "num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": 32000, "max_position_embeddings": 2**16,
}  # fmt: skip

MODELS = {**matrix.OWN, "v4-dspark": _V4 | _DSPARK, "v3.2": _V32, "v4.1": _V41, "k3.1": _K31, "mixtral": _MIXTRAL}

EAGLE3_MLA = {
    **{key: value for key, value in _K2["text_config"].items() if key != "quantization_config"},
    "architectures": ["Eagle3DeepseekV2ForCausalLM"], "num_hidden_layers": 1, "draft_vocab_size": 163840,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
}  # fmt: skip
K3_DSPARK = {
    "architectures": ["DSparkDraftModel"], "speculators_model_type": "dspark", "dtype": "bfloat16",
    "aux_hidden_state_layer_ids": [1, 2, 3, 4, 5], "block_size": 8, "draft_vocab_size": 163840,
    "mask_token_id": 163837, "markov_rank": 256,
    "speculators_config": {
        "algorithm": "dspark", "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 8}],
        "verifier": {"name_or_path": "moonshotai/Kimi-K3", "architectures": []},
    },
    "transformer_layer_config": {
        "model_type": "qwen3", "hidden_size": 7168, "intermediate_size": 14336, "num_hidden_layers": 5,
        "num_attention_heads": 96, "num_key_value_heads": 16, "head_dim": 64, "vocab_size": 163840,
        "max_position_embeddings": 2**20, "sliding_window": 2048, "use_sliding_window": True,
        "rms_norm_eps": 1e-5, "hidden_act": "silu", "rope_parameters": {"rope_type": "default", "rope_theta": 10000},
        "layer_types": ["sliding_attention"] * 5,
    },
}  # fmt: skip


def checkpoint(model, parent, short=False):
    """A folder with the config of one of MODELS, or of a published checkpoint."""
    if model not in MODELS:
        return matrix.checkpoint(model, parent, short)
    config = copy.deepcopy(MODELS[model])
    if short:
        matrix.shorten(config)
    return matrix.write(parent / model, {"config.json": config})
