"""Describe vLLM's layers and options to the selector."""

import os
from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.integration.methods.steering import HUMMING_INPUTS
from vllm_kimi_plugin.kernels.shapes import Activation, LinearShape, MoEShape, Shape
from vllm_kimi_plugin.selection.request import Layer

# These hand the experts plain rows of unquantized tokens, with global expert ids.
_COVERED_ALL2ALL = ("allgather_reducescatter", "deepep_high_throughput")
# These add rows of padding, or in DeepEP's low latency, give each expert a padded batch of its own.
_PADDING_ALL2ALL = (
    "deepep_v2", "flashinfer_nvlink_one_sided", "mori_high_throughput", "mori_low_latency", "deepep_low_latency"
)  # fmt: skip


def _first_present(features: dict[str, object]) -> str | None:
    return next((name for name, present in features.items() if present), None)


def _engine_features(config: Any = None) -> dict[str, object]:
    config = config or get_current_vllm_config()
    return {
        "LoRA": config.lora_config is not None,
        "weight reload": config.weight_transfer_config is not None or envs.VLLM_RELOAD_MODE == "direct",
        "--monokernel": getattr(config.kernel_config, "monokernel", False),
        "weights saved in another kernel's layout": "sharded" in config.load_config.load_format,
    }


def left_to_auto(config: Any, is_moe: bool) -> bool:
    """Whether no option sends experts, or linear layers, to stock. As far as is known before a layer is built."""
    parallel, kernels = config.parallel_config, config.kernel_config
    options = getattr(config.model_config, "quantization_config", None)
    if getattr(options, "moe" if is_moe else "linear", None) is not None or os.environ.get(HUMMING_INPUTS):
        return False
    if _first_present(_engine_features(config)):
        return False
    if not is_moe:
        return kernels.linear_backend == "auto" and not kernels.linear_backend_per_quant
    dispatches = parallel.enable_expert_parallel and parallel.data_parallel_size > 1
    is_covered = not dispatches or parallel.all2all_backend in (*_COVERED_ALL2ALL, *_PADDING_ALL2ALL)
    # No measurement applies to the batched format, nor to a layer with more experts than its model has.
    is_as_measured = not (parallel.use_batched_dp_moe or parallel.eplb_config.num_redundant_experts)
    return kernels.moe_backend == "auto" and is_covered and is_as_measured and not parallel.enable_elastic_ep


def _layer(
    scheme: Scheme, shape: Shape, features: dict[str, object], option: str, backend: str, other_choice: str | None
) -> Layer:
    if other_choice or backend == "auto":
        return Layer(scheme, shape, _first_present(features), other_choice)
    return Layer(scheme, shape, _first_present(features), f"{option}={backend}", backend.replace("_", "-"))


def activation_of(moe: Any, swiglu_limit: float | None) -> Activation:
    if moe.activation == MoEActivation.SITU:
        linear_beta = moe.activation_situ_linear_beta or 0
        return Activation(
            beta=float(moe.activation_situ_beta), linear_beta=float(linear_beta) if linear_beta > 0 else None
        )
    # DeepSeek-V4's clamp arrives as plain SiLU with a limit beside it.
    limit = swiglu_limit or moe.swiglu_limit
    return Activation(limit=float(limit) if limit else None)


def _width(moe: Any) -> int:
    """The checkpoint's own. K3's model pads a narrow slice to 256 before any method sees it."""
    config = get_current_vllm_config().model_config.hf_text_config
    whole = config.moe_intermediate_size if config.model_type == "kimi_linear" else moe.intermediate_size
    return int(whole // moe.tp_size)


def _describe_experts(layer: RoutedExperts, scheme: Scheme, other_choice: str | None) -> Layer:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    dispatch = parallel.all2all_backend if parallel.use_all2all_kernels else None
    features = {
        **_engine_features(),
        f"the {moe.activation.value} activation": moe.activation not in (MoEActivation.SILU, MoEActivation.SITU),
        "swiglu_alpha or swiglu_beta": layer.swiglu_alpha not in (None, 1) or layer.swiglu_beta not in (None, 0),
        "expert biases": moe.has_bias,
        "elastic expert parallelism": get_current_vllm_config().parallel_config.enable_elastic_ep,
        f"--all2all-backend={dispatch}": dispatch not in (None, *_COVERED_ALL2ALL, *_PADDING_ALL2ALL),
        "batched expert dispatch": moe.use_batched_activation_format and not parallel.use_deepep_ll_kernels,
        "shared experts fused with the routed ones": layer.expert_map_manager.num_fused_shared_experts,
    }
    shape = MoEShape(
        moe.num_experts,
        moe.experts_per_token,
        moe.hidden_dim,
        _width(moe),
        activation_of(moe, layer.swiglu_limit),
        parallel.ep_size,
    )
    described = _layer(scheme, shape, features, "--moe-backend", moe.moe_backend, other_choice)
    return replace(described, padded_dispatch=dispatch) if dispatch in _PADDING_ALL2ALL else described


def _describe_linear(layer: Any, scheme: Scheme, other_choice: str | None) -> Layer:
    # Parallel layers know their shard by now; a replicated one is whole.
    outputs = sum(getattr(layer, "output_partition_sizes", [layer.output_size]))
    shape = LinearShape(outputs, getattr(layer, "input_size_per_partition", layer.input_size))
    kernels = get_current_vllm_config().kernel_config
    keys = {"nvfp4": ("nvfp4_w4a16", "nvfp4_w4a4"), "int4": ("mixed_precision",)}.get(scheme.name, (scheme.name,))
    for key in keys:
        if override := (getattr(kernels, "linear_backend_per_quant", None) or {}).get(key):
            return _layer(scheme, shape, _engine_features(), f"linear_backend_per_quant.{key}", override, other_choice)
    return _layer(scheme, shape, _engine_features(), "--linear-backend", kernels.linear_backend, other_choice)


def describe_layer(quant_config: Any, layer: Any, prefix: str, scheme: Scheme) -> Layer:
    is_moe = isinstance(layer, RoutedExperts)
    options = getattr(get_current_vllm_config().model_config, "quantization_config", None)
    online = quant_config.online_quantization_config
    configured = getattr(options, "moe" if is_moe else "linear", None) is not None or (
        online is not None and online.resolve_quant_method_cls(type(layer), prefix) is not None
    )
    describe = _describe_experts if is_moe else _describe_linear
    choices: dict[str, object] = {"--quantization-config": configured, HUMMING_INPUTS: os.environ.get(HUMMING_INPUTS)}
    return describe(layer, scheme, _first_present(choices))
