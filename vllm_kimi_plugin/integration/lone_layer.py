"""One of vLLM's layers with no model around it, as rank 0 of its group."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import is_forward_context_available, set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig, RoutingMethodType
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.linear import ReplicatedLinear

from vllm_kimi_plugin.integration.patches.temporary import overridden
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape, Shape
from vllm_kimi_plugin.models.parts import Family, family_of

_DECISIVE_LOGIT = 1e4
"""Outweighs any correction bias of DeepSeek-V4's router."""


def _experts(shape: MoEShape, quant_config: Any, prefix: str, dtype: torch.dtype) -> RoutedExperts:
    limit, beta, linear_beta = shape.activation
    is_v4 = family_of(shape) == Family.DEEPSEEK_V4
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
        routing_method=RoutingMethodType.DeepseekV4 if is_v4 else RoutingMethodType.DeepSeekV3,
        moe_backend=get_current_vllm_config().kernel_config.moe_backend,
    )
    placement = ExpertMapManager(
        tokens, shape.top_k, shape.experts, 0, None, parallel, "linear", False,
        rocm_aiter_enabled=bool(config.rocm_aiter_fmoe_enabled),
    )  # fmt: skip
    scoring = "sqrtsoftplus" if is_v4 else "sigmoid"
    return RoutedExperts(prefix, dtype, config, quant_config, placement, scoring_func=scoring, swiglu_limit=limit)


def lone_layer(shape: Shape, quant_config: Any, prefix: str, dtype: torch.dtype) -> Any:
    """Needs a current vLLM config. Its parameters are on the default device, and not loaded."""
    if isinstance(shape, LinearShape):
        options = {"bias": False, "params_dtype": dtype, "quant_config": quant_config, "prefix": prefix}
        return ReplicatedLinear(shape.inputs, shape.outputs, **options, disable_tp=True)
    return _experts(shape, quant_config, prefix, dtype)


def _run_with_its_router(module: Any, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    shape = len(x), module.global_num_experts
    logits = x.new_full(shape, -_DECISIVE_LOGIT, dtype=module.moe_config.router_logits_dtype)
    with overridden(module, "routed_scaling_factor", 1.0):
        return module.forward_monolithic(x, logits.scatter_(1, ids.long(), _DECISIVE_LOGIT))


def run_experts(module: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Run experts as an engine does: with a forward context, which Humming reads, and a quant config, for FlyDSL.

    For a kernel that routes by itself, the weights must be equal and sum to 1. Needs a current vLLM config.
    """
    method = module.quant_method
    if method.moe_quant_config is None:
        method.moe_quant_config = method.get_fused_moe_quant_config(module)
    # With no token count, the context asks nothing of other ranks.
    with nullcontext() if is_forward_context_available() else set_forward_context(None, get_current_vllm_config()):
        if method.is_monolithic:
            return _run_with_its_router(module, x, ids)
        return module.forward_modular(x, weights, ids.to(method.topk_indices_dtype or ids.dtype))
