"""ModelOpt checkpoints: NVFP4, MXFP8 and mixed precision."""

from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.modelopt import (
    ModelOptMixedPrecisionConfig,
    ModelOptMxFp8Config,
    ModelOptNvFp4Config,
)

from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Scheme, unsupported
from vllm_kimi_plugin.formats.dialects.modelopt import NVFP4_W4A4, classify
from vllm_kimi_plugin.integration.configs.base import Takeover, model_type
from vllm_kimi_plugin.integration.patches import versions
from vllm_kimi_plugin.selection.features import Feature

_VISION = ("vision_tower", "vision_model", "vit_large_projector")


class _ModelOptTakeover(Takeover):
    feature = Feature.MODELOPT
    is_layer_excluded: Any
    recipe: Any
    """From a layer's prefix to the settings that the config gives it."""

    def _scheme_of(self, prefix: str) -> Scheme | None:
        if self.is_layer_excluded(prefix) or any(name in prefix for name in _VISION):
            return None
        recipe = self.recipe(prefix)
        return classify(recipe) if recipe["quant_algo"] else None

    def projection_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return self.fused_scheme(prefix, self._scheme_of)

    def head_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return self._scheme_of(prefix)

    def experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        scheme = self._scheme_of(prefix)
        # Its loader hands over whole stacks, in an order that only vLLM's ModelOpt methods are given code for.
        if isinstance(scheme, Dialect) and model_type().startswith("llama4"):
            return unsupported(scheme, "Llama 4's stacked experts")
        return scheme


@register_quantization_config("modelopt_fp4")
class KimiModelOptNvFp4Config(_ModelOptTakeover, ModelOptNvFp4Config):
    def recipe(self, prefix: str) -> dict[str, Any]:
        encoding = getattr(self, "weight_scale_encoding", None)
        return {"quant_algo": self.quant_method, "group_size": self.group_size, "weight_scale_encoding": encoding}


@register_quantization_config("modelopt_mxfp8")
class KimiModelOptMxFp8Config(_ModelOptTakeover, ModelOptMxFp8Config):
    def recipe(self, prefix: str) -> dict[str, Any]:
        return {"quant_algo": "MXFP8"}

    def experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        scheme = super().experts_scheme(layer, prefix)
        if scheme and getattr(self, "moe_quant_algo", None):
            return unsupported(NVFP4_W4A4, "an MXFP8 checkpoint's moe_quant_algo")
        return scheme


@register_quantization_config("modelopt_mixed")
class KimiModelOptMixedPrecisionConfig(_ModelOptTakeover, ModelOptMixedPrecisionConfig):
    """Takes over ModelOpt's checkpoints that name a format for each layer."""

    recipe = versions.modelopt_recipe
