"""DeepSeek-V4 and V4.1. Their FP8 layers stay with vLLM."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.platforms import current_platform

from vllm_kimi_plugin.formats.dialects.deepseek_v4 import MODEL_TYPES, experts_scheme
from vllm_kimi_plugin.formats.dialects.dialect import FP8_BLOCK, Dialect, Scheme, unsupported
from vllm_kimi_plugin.integration.configs.base import Takeover, model_type
from vllm_kimi_plugin.selection.features import Feature

if TYPE_CHECKING or current_platform.is_cuda_alike():
    from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config
else:
    from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config


@register_quantization_config("deepseek_v4_fp8")
class KimiDeepseekV4Config(Takeover, DeepseekV4FP8Config):
    """Takes over DeepSeek-V4's checkpoints, whose config names FP8 even where the experts have 4 bits."""

    feature = Feature.DEEPSEEK_V4

    def _is_skipped(self, prefix: str) -> bool:
        return bool(is_layer_skipped(prefix, self.ignored_layers, self.packed_modules_mapping))

    def projection_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        if self._is_skipped(prefix):
            return None
        # V4.1 has blocks of 32, for which vLLM has other kernels.
        return FP8_BLOCK if self.weight_block_size == [128, 128] else replace(FP8_BLOCK, name="fp8-other")

    def experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        if self._is_skipped(prefix):
            return None
        scheme = experts_scheme(get_current_vllm_config().model_config.hf_config.to_dict(), prefix)
        if isinstance(scheme, Dialect) and model_type() not in MODEL_TYPES:
            return unsupported(scheme, f"{model_type()}'s experts as DeepSeek-V4's")
        return scheme
