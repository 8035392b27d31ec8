"""The linear method for the plugin's kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import ChannelQuantScaleParameter, ModelWeightParameter, PerTensorScaleParameter

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.integration.loading import parameters
from vllm_kimi_plugin.integration.loading.exact_layers import Settle
from vllm_kimi_plugin.integration.loading.ledger import RecordReceipt
from vllm_kimi_plugin.kernels.linear import LinearKernel


class DialectLinearMethod(LinearMethodBase):
    """Creates the parameters that a dialect's tensors load into."""

    def __init__(self, dialect: Dialect, record: RecordReceipt) -> None:
        self.dialect = dialect
        self.record = record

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
        dialect = self.dialect
        tensors = parameters.checkpoint_tensors(
            dialect, (), output_partition_sizes, input_size_per_partition, params_dtype
        )
        for name, data in tensors.items():
            loader = parameters.converting(dialect, name, extra_weight_attrs["weight_loader"])
            if name == dialect.tensor_scale:
                parameter = PerTensorScaleParameter(data=data, weight_loader=loader)
            elif name == dialect.row_scale:
                parameter = ChannelQuantScaleParameter(data=data, output_dim=0, weight_loader=loader)
            else:
                parameter = ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=loader)
            layer.register_parameter(name, parameter)
        parameters.add_unused(layer, "", dialect)
        layer.input_size_per_partition = input_size_per_partition
        self.part_rows = output_partition_sizes


@register_weight_loader_v2_supported_method
class KimiLinearMethod(DialectLinearMethod):
    """Packs a linear layer's 4-bit weights at load, and runs them on the plugin's kernel."""

    def __init__(self, dialect: Dialect, record: RecordReceipt, kernel: LinearKernel, settle: Settle) -> None:
        super().__init__(dialect, record)
        self.kernel, self.settle = kernel, settle

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = parameters.take(layer, "", self.dialect, self.part_rows)
        self.kernel = self.settle(self.kernel, [weight])
        parameters.put_packed(layer, "", self.dialect, self.kernel.pack(weight))
        self.record(self.kernel.reference.receipt(weight, layer.params_dtype), self.kernel.exact_tokens)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self.kernel(x, parameters.packed_weight(layer))
        return out if bias is None else out + bias
