"""Take over compressed-tensors checkpoints. Imported while vLLM may still be importing its layers."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
    LinearBase,
    RoutedExperts,
)

from vllm_kimi_plugin.formats.dialects.compressed_tensors import classify
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Uncovered
from vllm_kimi_plugin.integration import compat


@register_quantization_config("compressed-tensors")
class KimiCompressedTensorsConfig(CompressedTensorsConfig):
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm_kimi_plugin.integration.takeover import choose_method

        stock = super().get_quant_method
        scheme = self._classify(layer, prefix)
        if scheme is None:
            return stock(layer, prefix)
        return choose_method(self, layer, prefix, scheme, lambda: stock(layer, prefix))

    def _classify(self, layer: torch.nn.Module, prefix: str) -> Dialect | Uncovered | None:
        if isinstance(layer, RoutedExperts):
            scheme, *others = compat.expert_schemes(self, layer, prefix)
            if any(other != scheme for other in others):
                return None  # Stock reports it.
        elif isinstance(layer, LinearBase):
            scheme = self.get_scheme_dict(layer, prefix)
        else:
            return None
        if not scheme:
            return None
        found = classify(
            {
                key: value if key == "format" else value and value.model_dump(mode="json")
                for key, value in scheme.items()
            }
        )
        if self.transform_config and isinstance(found, Dialect):
            return Uncovered(found.format.name, "the kernels do not take a transform_config", four_bit=True)
        return found
