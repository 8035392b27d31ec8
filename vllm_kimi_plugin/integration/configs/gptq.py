"""GPTQ checkpoints, those with zero points among them."""

from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_dynamic_override, is_layer_gptq_quantized

from vllm_kimi_plugin.formats.dialects import gptq
from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.integration.configs.base import RefusingLater
from vllm_kimi_plugin.integration.patches import versions
from vllm_kimi_plugin.selection.features import Feature


@register_quantization_config("gptq")
@register_quantization_config("auto_gptq")
class KimiGptqConfig(RefusingLater, AutoGPTQConfig):
    """Takes from vLLM which layers are quantized, since vLLM reads that from the shards' headers."""

    feature, source = Feature.GPTQ, gptq.GPTQ

    @staticmethod
    def acceptable(config: dict[str, Any]) -> dict[str, Any]:
        """Hide the zero points, since vLLM refuses a GPTQ config that has them."""
        return {"sym": True}

    def quantization(self) -> dict[str, Any]:
        """Return the stored config without its list of quantized modules, which vLLM applies."""
        return {**self.stored, "modules_in_block_to_quantize": None}

    def projection_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """Return the layer's scheme, or None if vLLM does not take it for quantized."""
        is_quantized = is_layer_gptq_quantized(prefix, self.modules_in_block_to_quantize, self.packed_modules_mapping)
        return super().projection_scheme(layer, prefix) if is_quantized else None

    def experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """Return the experts' scheme, or None if the shards hold them unquantized."""
        return super().experts_scheme(layer, prefix) if versions.has_gptq_experts(self, prefix) else None

    def stock_overrides(self, layer: Any, prefix: str, method: Any) -> dict[str, Any]:
        """Return the config's overrides that vLLM's own method would apply to this layer."""
        # vLLM's generic method for experts reads the config afresh, and applies no override.
        return {} if type(method).__name__ == "MoeWNA16Method" else get_dynamic_override(self, prefix) or {}
