"""GPTQ and AWQ checkpoints under `--quantization=moe_wna16`, with which a user chooses vLLM's generic kernel."""

from collections.abc import Mapping
from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config

from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.integration.configs.base import QweightTakeover
from vllm_kimi_plugin.selection.features import Feature


@register_quantization_config("moe_wna16")
class KimiMoeWna16Config(QweightTakeover, MoeWNA16Config):
    """Describes only the experts, so that the log can say what the flag costs."""

    feature = Feature.MOE_WNA16

    def quantization(self) -> Mapping[str, Any]:
        self.source = self.full_config["quant_method"].lower()
        return dict(self.full_config)

    def linear_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return None
