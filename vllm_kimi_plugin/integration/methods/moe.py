"""The MoE method for the plugin's kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG, FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.formats.receipt import Receipt
from vllm_kimi_plugin.integration import compat
from vllm_kimi_plugin.integration.loading import parameters
from vllm_kimi_plugin.integration.loading.ledger import Record
from vllm_kimi_plugin.integration.methods.experts import KimiExperts
from vllm_kimi_plugin.kernels.moe import MoEKernel


class KimiMoEMethod(FusedMoEMethodBase):
    # vLLM's weight loader branches on this class's name: it must not contain "ModelOpt" or "compressed".

    def __init__(self, moe: FusedMoEConfig, dialect: Dialect, record: Record, width: int, kernel: MoEKernel) -> None:
        super().__init__(moe)
        self.dialect, self.record, self.width, self.kernel = dialect, record, width, kernel

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
        **_others: Any,
    ) -> None:
        parameters.add_experts(layer, self.dialect, num_experts, hidden_size, self.width, params_dtype, weight_loader)

    def _repack(self, layer: RoutedExperts, prefix: str) -> Receipt:
        weight = parameters.take(layer, prefix, self.dialect)
        parameters.put_packed(layer, prefix, self.dialect, self.kernel.pack(weight, gated=prefix == "w13_"))
        return self.kernel.reference.receipt(weight, layer.params_dtype)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.record(self._repack(layer, "w13_") + self._repack(layer, "w2_"))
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
            parameters.packed_weight(layer, "w13_").words,
            parameters.packed_weight(layer, "w2_").words,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
