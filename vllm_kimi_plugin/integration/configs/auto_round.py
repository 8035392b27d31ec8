"""AutoRound checkpoints, which vLLM calls `inc`."""

from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.inc.inc import INCConfig

from vllm_kimi_plugin.formats.dialects import gptq
from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.integration.configs.base import RefusingLater
from vllm_kimi_plugin.integration.patches import versions
from vllm_kimi_plugin.selection.features import Feature


@register_quantization_config("inc")
class KimiAutoRoundConfig(RefusingLater, INCConfig):
    """Takes the names in the config as vLLM has mapped them to its own."""

    feature, source = Feature.AUTO_ROUND, gptq.AUTO_ROUND

    @staticmethod
    def acceptable(config: dict[str, Any]) -> dict[str, Any]:
        """Return a packing that vLLM accepts in place of one that only the plugin reads."""
        return {"packing_format": "auto_round:auto_gptq"} if config.get("packing_format") in gptq.AUTO_ROUND_V2 else {}

    def quantization(self) -> dict[str, Any]:
        """Return the stored config with the module names that vLLM has mapped to its own."""
        return {**self.stored, "extra_config": self.extra_config, "block_name_to_quantize": self.block_name_to_quantize}

    def projection_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """Return the layer's scheme, or None if the shards hold its weight unquantized."""
        return None if versions.has_plain_weight(self, prefix) else super().projection_scheme(layer, prefix)

    def stock_overrides(self, layer: Any, prefix: str, method: Any) -> dict[str, Any]:
        """Return the settings with which vLLM's own method would read this layer."""
        return dict(zip(("bits", "group_size", "sym"), self.get_layer_config(layer, prefix), strict=True))
