"""AWQ checkpoints."""

from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig

from vllm_kimi_plugin.formats.dialects import gptq
from vllm_kimi_plugin.integration.configs.base import QweightTakeover
from vllm_kimi_plugin.selection.features import Feature


@register_quantization_config("awq")
@register_quantization_config("auto_awq")
class KimiAwqConfig(QweightTakeover, AutoAWQConfig):
    """Takes the unquantized modules from vLLM, which reads them from the shards' headers if the config has none."""

    feature, source = Feature.AWQ, gptq.AWQ

    def quantization(self) -> dict[str, Any]:
        """Return the stored config with vLLM's list of the modules that are not quantized."""
        return {**self.full_config, "modules_to_not_convert": self.modules_to_not_convert}
