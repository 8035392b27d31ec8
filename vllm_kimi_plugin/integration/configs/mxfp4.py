"""Kimi K3, whose compressed-tensors config vLLM renames to `mxfp4`."""

from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config

from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.formats.dialects.compressed_tensors import KIMI_K3, kimi_k3_scheme
from vllm_kimi_plugin.formats.dialects.dialect import Scheme, Uncovered, unsupported
from vllm_kimi_plugin.integration.configs.base import Takeover, model_type
from vllm_kimi_plugin.selection.features import Feature


@register_quantization_config("mxfp4")
class KimiMxfp4Config(Takeover, Mxfp4Config):
    """Takes over Kimi K3's checkpoints, which vLLM loads with its MXFP4 config."""

    feature = Feature.KIMI_K3
    k3_scheme: Scheme = KIMI_K3
    has_warned = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        instance = super().from_config(config)
        instance.k3_scheme = kimi_k3_scheme(config)
        return instance

    def experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        if not model_type().startswith(("kimi_k3", "kimi_linear")):
            return unsupported(KIMI_K3, f"{model_type()}'s experts, which have a loader of their own")
        if isinstance(self.k3_scheme, Uncovered) and not self.has_warned:
            self.has_warned = True
            logger.warning(
                "vllm-kimi: RESULTS MAY BE WRONG: %s, and vLLM ignores it in Kimi K3's quantization config",
                self.k3_scheme.reason,
            )
        return self.k3_scheme
