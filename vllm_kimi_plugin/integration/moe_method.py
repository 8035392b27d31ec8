"""vLLM's MoE method for the plugin's kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG, FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.utils import set_weight_attrs

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.integration import compat
from vllm_kimi_plugin.integration.experts import KimiExperts
from vllm_kimi_plugin.integration.weights import packed_weight, repack
from vllm_kimi_plugin.kernels.moe import MoEKernel


class KimiMoEMethod(FusedMoEMethodBase):
    # vLLM's weight loader branches on this class's name: it must not contain "ModelOpt" or "compressed".

    def __init__(self, moe: FusedMoEConfig, dialect: Dialect, kernel: MoEKernel) -> None:
        super().__init__(moe)
        self.dialect = dialect
        self.kernel = kernel

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        dialect, width = self.dialect, intermediate_size_per_partition
        self._part_rows = {"w13_": [width, width], "w2_": [hidden_size]}
        for (prefix, part_rows), columns in zip(self._part_rows.items(), (hidden_size, width), strict=True):
            rows = (num_experts, sum(part_rows))
            scale_dtype = dialect.format.scale_dtype or params_dtype
            tensors = {
                dialect.codes: torch.zeros(*rows, columns // dialect.codes_per_element, dtype=dialect.codes_dtype),
                dialect.scales: torch.zeros(*rows, columns // dialect.format.group_size, dtype=scale_dtype),
            }
            for name in filter(None, (dialect.tensor_scale, *dialect.unused_scalars)):
                tensors[name] = torch.ones(num_experts, len(part_rows), dtype=torch.float32)
            if dialect.stores_shape:
                tensors["weight_shape"] = torch.empty(num_experts, 2, dtype=torch.int64)
            for name, tensor in tensors.items():
                parameter = torch.nn.Parameter(tensor, requires_grad=False)
                sharding = "group" if tensor.dim() == 3 else "tensor"
                set_weight_attrs(parameter, {**extra_weight_attrs, "quant_method": sharding})
                layer.register_parameter(prefix + name, parameter)
            self._names = list(tensors)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        for prefix, part_rows in self._part_rows.items():
            repack(layer, layer.layer_name, prefix, self._names, self.dialect, part_rows, self.kernel)
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config,
            self.moe,
            KimiExperts,
            compat.expert_routing_tables(layer),
            experts_kwargs={"kernel": self.kernel, "layer": layer},
        )

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> Any:
        # It tells dispatch how to quantize tokens, and the kernels do that themselves.
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return self.moe_kernel.apply(
            x,
            packed_weight(layer, "w13_").words,
            packed_weight(layer, "w2_").words,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
