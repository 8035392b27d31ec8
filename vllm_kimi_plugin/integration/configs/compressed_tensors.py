"""compressed-tensors checkpoints, Moonshot's K2.5 and K2.6 among them."""

from functools import partial
from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer

from vllm_kimi_plugin.formats.dialects.compressed_tensors import classify
from vllm_kimi_plugin.formats.dialects.deepseek_v4 import MODEL_TYPES
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Scheme, unsupported
from vllm_kimi_plugin.formats.dialects.lookup import one_scheme
from vllm_kimi_plugin.integration.configs.base import Takeover, expert_modules, model_type
from vllm_kimi_plugin.integration.patches import compat
from vllm_kimi_plugin.selection.features import Feature

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@register_quantization_config("compressed-tensors")
class KimiCompressedTensorsConfig(Takeover, CompressedTensorsConfig):
    """Reads each layer's scheme from the config group that vLLM matches to the layer."""

    feature = Feature.COMPRESSED_TENSORS

    def get_scheme_dict(self, layer: Any, layer_name: str | None = None) -> Any:
        """V4's configs target its experts by transformers' names. vLLM looks those up on ROCm, but not on CUDA."""
        scheme = super().get_scheme_dict(layer, layer_name)
        expert, _, name = (layer_name or "").rpartition(".")
        if scheme or name not in _PROJECTIONS or not expert.endswith(".experts.0") or model_type() not in MODEL_TYPES:
            return scheme
        if should_ignore_layer(layer_name, ignore=self.ignore, fused_mapping=self.packed_modules_mapping):
            return None
        return super().get_scheme_dict(layer, f"{expert}.{_PROJECTIONS[name]}")

    def _scheme_of(self, layer: Any, name: str) -> Scheme | None:
        scheme = self.get_scheme_dict(layer, name)
        if not scheme or not scheme.get("weights"):
            return None
        found = classify(
            {key: part.model_dump(mode="json") if key != "format" and part else part for key, part in scheme.items()}
        )
        return (
            unsupported(found, "a transform_config") if self.transform_config and isinstance(found, Dialect) else found
        )

    def projection_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return self.fused_scheme(prefix, partial(self._scheme_of, layer))

    def head_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return self._scheme_of(layer, prefix)

    def experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """Return the scheme that the projections of a layer's experts share."""
        compat.target_experts(self)
        return one_scheme({name: self._scheme_of(layer, name) for name in expert_modules(layer, prefix)})
