"""Our own configs with the sizes and quantized layers of published checkpoints, by those checkpoints' names."""

from tests.helpers.fakes.quantization import CONFIGS, modelopt
from tests.helpers.models.configs import MODELS

_ATTENTION = ["*lm_head", "*self_attn*"]
_EXPERTS_ONLY = [*_ATTENTION, "*shared_experts*", "*layers.0.*"]
_K3_TOWER = {"vt_hidden_size": 1024, "vt_intermediate_size": 4096, "vt_num_hidden_layers": 27, "qkv_hidden_size": 1536}


def _k2(quantization):
    config = MODELS["k2-nvfp4"]
    return {**config, "text_config": {**config["text_config"], "quantization_config": quantization}}


def _group(dialect, target):
    return {**CONFIGS[dialect]["config_groups"]["group_0"], "format": CONFIGS[dialect]["format"], "targets": [target]}


_MIXED = {
    **CONFIGS["nvfp4"],
    "format": "mixed-precision",
    "config_groups": {
        "attention": _group("fp8-block", r"re:.*\.(fused_wqa_wkv|wq_b|wo_[ab])$"),
        "experts": _group("nvfp4", r"re:.*\.ffn\..*_proj$"),
    },
}

STAND_INS = {
    "moonshotai__Kimi-K2.5": MODELS["k2-int4"],
    "moonshotai__Kimi-K3": {**MODELS["k3-mxfp4"], "vision_config": _K3_TOWER},
    "nvidia__Kimi-K2.5-NVFP4": _k2(modelopt("NVFP4", _ATTENTION)),
    "nvidia__Kimi-K2.6-NVFP4": _k2(modelopt("NVFP4", _EXPERTS_ONLY)),
    "deepseek-ai__DeepSeek-V3.2": MODELS["v3.2"],
    "deepseek-ai__DeepSeek-V4-Flash": MODELS["v4-mxfp4"],
    "nvidia__DeepSeek-V4-Flash-NVFP4": MODELS["v4-nvfp4"],
    "RedHatAI__DeepSeek-V4-Flash-NVFP4-FP8": {**MODELS["v4-mxfp4"], "quantization_config": _MIXED},
    "meta-llama__Meta-Llama-3.1-405B": {
        "model_type": "llama", "num_hidden_layers": 126, "hidden_size": 16384, "intermediate_size": 53248,
        "num_attention_heads": 128, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 2**17,
    },
    "Qwen__Qwen3-VL-235B-A22B-Instruct": {
        "model_type": "qwen3_vl_moe",
        "text_config": {
            "num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64, "num_key_value_heads": 4,
            "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536,
            "vocab_size": 151936, "max_position_embeddings": 2**18,
        },
        "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304},
    },
}  # fmt: skip

SECOND_FILES = {
    "nvidia__Kimi-K2.6-NVFP4": {"quantization": {"quant_algo": "NVFP4", "exclude_modules": _EXPERTS_ONLY}},
    "nvidia__DeepSeek-V4-Flash-NVFP4": {
        "quantization": {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4"} for layer in range(43)},
        }
    },
}
"""Their hf_quant_config.json."""
