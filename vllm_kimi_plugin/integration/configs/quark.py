"""Quark checkpoints."""

from functools import partial
from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.quantization.quark.utils import should_ignore_layer

from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.formats.dialects.quark import classify
from vllm_kimi_plugin.integration.configs.base import Takeover
from vllm_kimi_plugin.integration.patches import compat
from vllm_kimi_plugin.selection.features import Feature


@register_quantization_config("quark")
class KimiQuarkConfig(Takeover, QuarkConfig):
    """Reads each layer's scheme from the part of Quark's config that vLLM matches to the layer."""

    feature = Feature.QUARK

    def _scheme_of(self, layer: Any, prefix: str, is_moe: bool = False) -> Scheme | None:
        excluded = self.quant_config.get("exclude") or []
        if should_ignore_layer(prefix, excluded, self.packed_modules_mapping, check_children=is_moe):
            return None
        return classify(self.quant_config, compat.quark_layer_config(self, prefix, layer))

    def projection_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return self.fused_scheme(prefix, partial(self._scheme_of, layer))

    def experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return self._scheme_of(layer, prefix, is_moe=True)
