"""The MoE method for the plugin's kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG, FusedMoEConfig

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.formats.receipt import Receipt
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.integration.loading import parameters
from vllm_kimi_plugin.integration.loading.exact_layers import Settle
from vllm_kimi_plugin.integration.loading.ledger import RecordReceipt
from vllm_kimi_plugin.integration.methods.experts import KimiBatchedExperts, KimiExperts
from vllm_kimi_plugin.integration.patches import compat, versions
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.pack import PackedWeight


class KimiMoEMethod(FusedMoEMethodBase):
    """Packs the 4-bit experts at load, and runs them on the plugin's kernels inside vLLM's modular MoE."""

    # vLLM's weight loader branches on this class's name: it must not contain "ModelOpt" or "compressed".

    supports_eplb = True
    """An expert is one row of every packed tensor, and nothing else is kept about it."""
    moe_kernel: Any

    def __init__(
        self,
        moe: FusedMoEConfig,
        dialect: Dialect,
        record: RecordReceipt,
        width: int,
        kernel: MoEKernel,
        settle: Settle,
    ) -> None:
        super().__init__(moe)
        self.dialect, self.record, self.width, self.kernel = dialect, record, width, kernel
        self.settle = settle
        # Before vLLM rounds it up for dispatch. For DeepEP's low latency, K3's experts would grow by a seventh.
        self.hidden: int = moe.hidden_dim
        self.scales_dtype: torch.dtype | None = None
        """Set where the layer holds the scales as bytes."""

    def create_weights(
        self, layer: Any, num_experts: int, params_dtype: torch.dtype, weight_loader: Any, **_others: Any
    ) -> None:
        parameters.add_experts(layer, self.dialect, num_experts, self.hidden, self.width, params_dtype, weight_loader)

    def _repack(self, layer: RoutedExperts, prefix: str, weight: QuantizedWeight) -> Receipt:
        packed = self.kernel.pack(weight, gated=prefix == "w13_")
        if self.moe.moe_parallel_config.enable_eplb:
            # EPLB sends each parameter through NCCL, which has no int16.
            self.scales_dtype, packed = packed.scales.dtype, packed._replace(scales=packed.scales.view(torch.uint8))
        parameters.put_packed(layer, prefix, self.dialect, packed)
        return self.kernel.reference.receipt(weight, layer.params_dtype)

    def weights(self, layer: RoutedExperts) -> tuple[PackedWeight, PackedWeight]:
        w13, w2 = parameters.packed_weight(layer, "w13_"), parameters.packed_weight(layer, "w2_")
        if self.scales_dtype is not None:
            w13, w2 = (one._replace(scales=one.scales.view(self.scales_dtype)) for one in (w13, w2))
        return w13, w2

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """Repack the loaded experts for the kernels, and record what the conversion cost."""
        weights = [parameters.take(layer, prefix, self.dialect) for prefix in ("w13_", "w2_")]
        self.kernel = self.settle(self.kernel, weights)
        # Taken off the list, so that each goes as soon as it is packed.
        receipt = self._repack(layer, "w13_", weights.pop(0)) + self._repack(layer, "w2_", weights.pop())
        self.record(receipt, self.kernel.exact_tokens)
        if self.moe_kernel is not None:
            # After an update, graphs still hold the first dispatch's buffers.
            self.moe_kernel.fused_experts.kernel = self.kernel
            return
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        options: dict[str, Any] = {"kernel": self.kernel, "weights": partial(self.weights, layer)}
        experts = KimiBatchedExperts if versions.is_batched(self.moe) else KimiExperts
        if experts is KimiExperts:
            options["hidden"] = self.hidden
        tables = compat.expert_routing_tables(layer)
        self.moe_kernel = versions.make_modular_kernel(self.moe_quant_config, self.moe, experts, tables, options)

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
