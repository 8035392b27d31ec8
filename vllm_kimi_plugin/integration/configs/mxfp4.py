"""Kimi K3, whose compressed-tensors config vLLM renames to `mxfp4`."""

from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config

from vllm_kimi_plugin.formats.dialects.compressed_tensors import KIMI_K3
from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.integration.configs.base import Takeover, model_type


@register_quantization_config("mxfp4")
class KimiMxfp4Config(Takeover, Mxfp4Config):
    def experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        # Other models under this name have loaders of their own.
        return KIMI_K3 if model_type().startswith(("kimi_k3", "kimi_linear")) else None
