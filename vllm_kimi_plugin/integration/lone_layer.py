"""One of vLLM's layers with no model around it, as rank 0 of its group."""

from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig, RoutingMethodType
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.linear import ReplicatedLinear

from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape, Shape

_DECISIVE_LOGIT = 1e4
"""Outweighs any correction bias of DeepSeek-V4's router."""


def _experts(shape: MoEShape, quant_config: Any, prefix: str, dtype: torch.dtype) -> RoutedExperts:
    limit, beta, linear_beta = shape.activation
    ranks, tokens = shape.expert_parallel, TOKEN_BUCKETS[-1]
    parallel = replace(FusedMoEParallelConfig.make_no_parallel(), ep_size=ranks, use_ep=ranks > 1)
    config = FusedMoEConfig(
        num_experts=shape.experts,
        experts_per_token=shape.top_k,
        hidden_dim=shape.hidden,
        intermediate_size=shape.intermediate,
        num_local_experts=shape.local_experts,
        num_logical_experts=shape.experts,
        moe_parallel_config=parallel,
        in_dtype=dtype,
        max_num_tokens=tokens,
        device=torch.get_default_device(),
        activation=MoEActivation.SITU if beta else MoEActivation.SILU,
        activation_situ_beta=beta,
        activation_situ_linear_beta=linear_beta,
        swiglu_limit=limit,
        routing_method=RoutingMethodType.DeepseekV4 if limit else RoutingMethodType.DeepSeekV3,
        moe_backend=get_current_vllm_config().kernel_config.moe_backend,
    )
    placement = ExpertMapManager(
        tokens, shape.top_k, shape.experts, 0, None, parallel, "linear", False,
        rocm_aiter_enabled=bool(config.rocm_aiter_fmoe_enabled),
    )  # fmt: skip
    scoring = "sqrtsoftplus" if limit else "sigmoid"
    return RoutedExperts(prefix, dtype, config, quant_config, placement, scoring_func=scoring, swiglu_limit=limit)


def lone_layer(shape: Shape, quant_config: Any, prefix: str, dtype: torch.dtype) -> Any:
    """Needs a current vLLM config. Its parameters are on the default device, and not loaded."""
    if isinstance(shape, LinearShape):
        options = {"bias": False, "params_dtype": dtype, "quant_config": quant_config, "prefix": prefix}
        return ReplicatedLinear(shape.inputs, shape.outputs, **options, disable_tp=True)
    return _experts(shape, quant_config, prefix, dtype)


def run_experts(module: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The weights must be equal and sum to 1, which a kernel that routes by itself can be brought to match."""
    method = module.quant_method
    if method.is_monolithic:
        logits = x.new_full(
            (len(x), module.global_num_experts), -_DECISIVE_LOGIT, dtype=module.moe_config.router_logits_dtype
        )
        with patch.object(module, "routed_scaling_factor", 1.0):
            return module.forward_monolithic(x, logits.scatter_(1, ids.long(), _DECISIVE_LOGIT))
    return module.forward_modular(x, weights, ids.to(method.topk_indices_dtype or ids.dtype))
