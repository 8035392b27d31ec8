"""DeepSeek-V4's own checkpoints, and NVIDIA's NVFP4 version. The quantization config says only FP8."""

import re
from collections.abc import Mapping
from typing import Any

from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.formats.dialects import modelopt
from vllm_kimi_plugin.formats.dialects.dialect import FP8_BLOCK, Dialect, Scheme

MODEL_TYPES = ("deepseek_v4", "deepseek_v4_text", "deepseek_v41", "deepseek_v41_text")
# The checkpoint says `scale`, and vLLM renames it.
NATIVE = Dialect(MXFP4, "deepseek-v4", codes_type="int8", weight_only=False)


def experts_scheme(config: Mapping[str, Any], prefix: str) -> Scheme:
    """`config` is the model's whole config. vLLM numbers the MTP layers after the others."""
    # vLLM flattens V4.1's config like this.
    config = {**(config.get("text_config") or {}), **config}
    quantization = config.get("quantization_config") or {}
    if config.get("expert_dtype", quantization.get("expert_dtype", "fp4")) != "fp4":
        return FP8_BLOCK
    if str(quantization.get("moe_quant_algo")).upper() != "NVFP4":
        return NATIVE
    name = re.sub(r".*?(?=(layers|mtp)\.\d)", "", prefix, count=1)
    if (match := re.match(r"layers\.(\d+)", name)) and int(match[1]) >= config["num_hidden_layers"]:
        name = f"mtp.{int(match[1]) - config['num_hidden_layers']}{name[match.end() :]}"
    if modelopt.is_excluded(quantization, [name]):
        return NATIVE
    return modelopt.classify({**quantization, "quant_algo": "NVFP4"})
