"""vLLM's linear method for the plugin's kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import BasevLLMParameter, ModelWeightParameter, PerTensorScaleParameter

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.integration.weights import packed_weight, repack
from vllm_kimi_plugin.kernels.linear import LinearKernel


@register_weight_loader_v2_supported_method
class KimiLinearMethod(LinearMethodBase):
    def __init__(self, dialect: Dialect, kernel: LinearKernel) -> None:
        self.dialect = dialect
        self.kernel = kernel

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        dialect, loader = self.dialect, extra_weight_attrs["weight_loader"]

        def matrix(columns_per_element: int, dtype: torch.dtype) -> BasevLLMParameter:
            data = torch.zeros(
                sum(output_partition_sizes), input_size_per_partition // columns_per_element, dtype=dtype
            )
            return ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=loader)

        parameters = {
            dialect.codes: matrix(dialect.codes_per_element, dialect.codes_dtype),
            dialect.scales: matrix(dialect.format.group_size, dialect.format.scale_dtype or params_dtype),
        }
        for name in filter(None, (dialect.tensor_scale, *dialect.unused_scalars)):
            data = torch.ones(len(output_partition_sizes), dtype=torch.float32)
            parameters[name] = PerTensorScaleParameter(data=data, weight_loader=loader)
        if dialect.stores_shape:
            parameters["weight_shape"] = BasevLLMParameter(data=torch.empty(2, dtype=torch.int64), weight_loader=loader)
        for name, parameter in parameters.items():
            layer.register_parameter(name, parameter)
        layer.input_size_per_partition = input_size_per_partition
        self._names, self._part_rows = list(parameters), output_partition_sizes

    def process_weights_after_loading(self, layer: Any) -> None:
        repack(layer, layer.prefix, "", self._names, self.dialect, self._part_rows, self.kernel)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self.kernel(x, packed_weight(layer))
        return out if bias is None else out + bias
