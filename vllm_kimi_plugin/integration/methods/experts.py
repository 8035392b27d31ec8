"""The kernels as the experts of vLLM's modular MoE, which brings its own dispatch and combine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from vllm_kimi_plugin.integration.patches import versions
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.pack import PackedWeight

Weights = Callable[[], tuple[PackedWeight, PackedWeight]]
"""Asked at each call, because offloading swaps a layer's parameters."""


def _not_asked(*_arguments: Any) -> bool:
    raise NotImplementedError("the plugin's selector chooses these experts, not one of vLLM's oracles")


def _most_tokens(moe: Any) -> int:
    """That all ranks together dispatch in this step, as the host knows it. vLLM sizes DeepEP v2's buffers the same way.

    It holds when a graph is replayed, since every rank then pads its batch to that graph's size.
    """
    ranks = get_forward_context().dp_metadata if is_forward_context_available() else None
    batch = moe.max_num_tokens if ranks is None else -(-int(ranks.num_tokens_across_dp_cpu.max()) // moe.sp_size)
    return int(moe.ep_size * max(batch, 1))


class _SelectedExperts(FusedMoEExpertsModular):
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(_not_asked)
    _supports_activation = _supports_parallel_config = staticmethod(_not_asked)


class WholeLayerExperts(_SelectedExperts):
    """Takes unquantized tokens and returns their weighted sums. A row whose ids are all -1 may hold anything."""

    expects_unquantized_inputs = True

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        """Return the format in which vLLM's dispatch must hand over the tokens."""
        return versions.padded_format(FusedMoEActivationFormat)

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
        expert_tokens_meta: Any = None,
        **_others: Any,
    ) -> None:
        """Compute the whole layer for the dispatched tokens, and write the result to `output`."""
        if versions.uses_first_mori(self.moe_config):
            # MoRI hands over its whole buffers, and one count. Past it, they hold what earlier steps left there.
            rows = slice(_most_tokens(self.moe_config))
            output, hidden_states, topk_weights = output[rows], hidden_states[rows], topk_weights[rows]
            is_stale = torch.arange(len(output), device=output.device) >= expert_tokens_meta.expert_num_tokens
            topk_ids = topk_ids[rows].masked_fill(is_stale[:, None], -1)
        if apply_router_weight_on_input:
            topk_weights = torch.ones_like(topk_weights)
        self.compute(output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map)


class KimiExperts(WholeLayerExperts):
    def __init__(self, moe_config: Any, quant_config: Any, kernel: MoEKernel, weights: Weights, hidden: int) -> None:
        super().__init__(moe_config, quant_config)
        self.kernel, self.weights, self.hidden = kernel, weights, hidden

    def compute(self, out: Tensor, x: Tensor, _w13: Tensor, _w2: Tensor, *routes: Any) -> None:
        if x.shape[1] > self.hidden:
            out[:, self.hidden :] = 0
            out, x = out[:, : self.hidden], x[:, : self.hidden]
        topk_weights, topk_ids, expert_map = routes
        self.kernel(out, x, *self.weights(), topk_weights, topk_ids, expert_map, tokens=self._sent_tokens(len(x)))

    def _sent_tokens(self, rows: int) -> int:
        """Most dispatches pad their rows. DeepEP's high throughput leaves out the tokens that go to other ranks."""
        moe = self.moe_config
        has_counts = is_forward_context_available() and get_forward_context().dp_metadata is not None
        if not (has_counts and moe.moe_parallel_config.use_all2all_kernels):
            return rows
        return _most_tokens(moe) if moe.use_deepep_ht_kernels else min(rows, _most_tokens(moe))


class KimiBatchedExperts(_SelectedExperts):
    """Takes each expert's tokens and returns their results. The combine weights and sums them.

    Dispatch refuses `expects_unquantized_inputs` here. With no quantization in the config, it does none anyway.
    """

    def __init__(self, kernel: MoEKernel, weights: Weights, **for_vllm: Any) -> None:
        super().__init__(**for_vllm)
        self.kernel, self.weights = kernel, weights

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceDelegate:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, _top_k: int, _experts: int, local_experts: int, *_others: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (local_experts, M, K)

    def apply(
        self, *, output: Tensor, hidden_states: Tensor, topk_ids: Tensor, expert_tokens_meta: Any, **_others: Any
    ) -> None:
        counts, tokens = expert_tokens_meta.expert_num_tokens, _most_tokens(self.moe_config)
        self.kernel.batched(output, hidden_states, *self.weights(), counts, tokens, topk_ids.shape[1])
