"""The kernels as the experts of vLLM's modular MoE, which brings its own dispatch and combine."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from vllm_kimi_plugin.integration.loading.parameters import packed_weight
from vllm_kimi_plugin.kernels.moe import MoEKernel


def _not_asked(*_arguments: Any) -> bool:
    raise NotImplementedError("the plugin's selector chooses these experts, not one of vLLM's oracles")


class WholeLayerExperts(FusedMoEExpertsModular):
    """Takes unquantized tokens and returns their weighted sums."""

    expects_unquantized_inputs = True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(_not_asked)
    _supports_activation = _supports_parallel_config = staticmethod(_not_asked)

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_others: Any) -> tuple[tuple[int, ...], ...]:
        # `compute` allocates its own scratch, whose size depends on the config.
        return (0,), (0,), (M, K)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_others: Any,
    ) -> None:
        if apply_router_weight_on_input:
            topk_weights = torch.ones_like(topk_weights)
        self.compute(output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map)


class KimiExperts(WholeLayerExperts):
    def __init__(self, moe_config: Any, quant_config: Any, kernel: MoEKernel, layer: torch.nn.Module) -> None:
        super().__init__(moe_config, quant_config)
        self.kernel = kernel
        self.layer = layer

    def compute(self, out: Tensor, x: Tensor, _w13: Tensor, _w2: Tensor, *routes: Any) -> None:
        self.kernel(out, x, packed_weight(self.layer, "w13_"), packed_weight(self.layer, "w2_"), *routes)
