"""Describe a layer to the selector, either from the engine's config alone or as vLLM builds it.

Both ways go through `_configured`, which holds every option that sends a layer to vLLM's own kernels.
"""

import os
from dataclasses import replace
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.integration.deployment import parallelism_of
from vllm_kimi_plugin.integration.methods.steering import HUMMING_INPUTS
from vllm_kimi_plugin.integration.patches import versions
from vllm_kimi_plugin.integration.patches.probes import call_if_it_fits, gap
from vllm_kimi_plugin.kernels.shapes import Activation, LinearShape, MoEShape, Shape
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.selection.memory import Sizer
from vllm_kimi_plugin.selection.obstacles import OTHER_VLLM
from vllm_kimi_plugin.selection.request import Layer, layers_of
from vllm_kimi_plugin.settings import AUTO

# These hand the experts plain rows of unquantized tokens, with global expert ids.
_COVERED_ALL2ALL = ("allgather_reducescatter", "deepep_high_throughput")
# These add rows of padding, or in DeepEP's low latency, give each expert a padded batch of its own.
_PADDING_ALL2ALL = (
    "deepep_v2", "flashinfer_nvlink_one_sided", "mori_high_throughput", "mori_low_latency", "deepep_low_latency"
)  # fmt: skip
# These hand a checkpoint's tensors to the model's loader. Others write into a layer's tensors as they lie, or may.
_COVERED_TRANSFERS = ("nccl", "ipc", "inproc")


def _first_present(features: dict[str, object]) -> str | None:
    return next((name for name, present in features.items() if present), None)


def activation_of(moe: Any, swiglu_limit: float | None) -> Activation:
    """Return the gated activation that a MoE config describes."""
    if moe.activation == MoEActivation.SITU:
        linear_beta = moe.activation_situ_linear_beta or 0
        beta = float(moe.activation_situ_beta)
        return Activation(beta=beta, linear_beta=float(linear_beta) if linear_beta > 0 else None)
    # DeepSeek-V4's clamp arrives as plain SiLU with a limit beside it.
    limit = swiglu_limit or moe.swiglu_limit
    return Activation(limit=float(limit) if limit else None)


def _width(moe: Any) -> int:
    """The checkpoint's own. K3's model pads a narrow slice to 256 before any method sees it."""
    config = get_current_vllm_config().model_config.hf_text_config
    whole = config.moe_intermediate_size if config.model_type == "kimi_linear" else moe.intermediate_size
    return int(whole // moe.tp_size)


def _kernel_option(kernels: Any, scheme: Scheme, is_moe: bool) -> tuple[str, str]:
    """Return the option of vLLM's that names this layer's kernel, and its value."""
    if is_moe:
        return "--moe-backend", kernels.moe_backend
    overrides = getattr(kernels, "linear_backend_per_quant", None) or {}  # Only `Feature.FP8_LINEAR` depends on it.
    name = "mixed_precision" if scheme.name.startswith("int4") else scheme.name
    keys = ("nvfp4_w4a16", "nvfp4_w4a4") if name == "nvfp4" else (name,)
    found = ((f"linear_backend_per_quant.{key}", overrides[key]) for key in keys if overrides.get(key))
    return next(found, ("--linear-backend", kernels.linear_backend))


def _configured(
    config: Any, scheme: Scheme, shape: Shape, dispatch: str | None, kernels: Any, is_online: bool = False
) -> Layer:
    """Describe a layer with what the engine's options say about it. `kernels` has the options that name a kernel."""
    is_moe, parallel = isinstance(shape, MoEShape), config.parallel_config
    transfer = config.weight_transfer_config and config.weight_transfer_config.backend
    is_direct, no_updates = versions.variable("VLLM_RELOAD_MODE") == "direct", transfer and gap(Feature.UPDATES)
    # Each feature, whether it is in use, and the way out.
    features = (
        ("LoRA", config.lora_config is not None, "Merge the adapter into the checkpoint, and leave out --enable-lora"),
        (f"weight updates through {transfer}", transfer not in (None, *_COVERED_TRANSFERS),
         "Name the nccl or ipc backend in --weight-transfer-config"),
        ("VLLM_RELOAD_MODE=direct", is_direct, "Unset VLLM_RELOAD_MODE"),
        (f"--weight-transfer-config where {no_updates}", no_updates, OTHER_VLLM),
        ("--monokernel", versions.has_monokernel(config.kernel_config), "Leave out --monokernel"),
        ("weights saved in another kernel's layout", "sharded" in config.load_config.load_format,
         f"Serve the original checkpoint, without --load-format={config.load_config.load_format}"),
        ("elastic expert parallelism", is_moe and parallel.enable_elastic_ep, "Leave out --enable-elastic-ep"),
        (f"--all2all-backend={dispatch}", dispatch not in (None, *_COVERED_ALL2ALL, *_PADDING_ALL2ALL),
         "Choose another --all2all-backend"),
    )  # fmt: skip
    feature, way_out = next(((name, way) for name, is_used, way in features if is_used), (None, None))
    padded_dispatch = dispatch if dispatch in _PADDING_ALL2ALL else None
    layer = Layer(scheme, shape, feature, padded_dispatch=padded_dispatch, way_out=way_out)
    options = getattr(config.model_config, "quantization_config", None)
    is_online = is_online or getattr(options, "moe" if is_moe else "linear", None) is not None
    choices: dict[str, object] = {"--quantization-config": is_online, HUMMING_INPUTS: os.environ.get(HUMMING_INPUTS)}
    choices["--quantization=moe_wna16"] = config.model_config.quantization == "moe_wna16"
    if choice := _first_present(choices):
        return replace(layer, user_choice=choice)
    option, kernel = _kernel_option(kernels, scheme, is_moe)
    if kernel == AUTO:
        return layer
    return replace(layer, user_choice=f"{option}={kernel}", user_kernel=kernel.replace("_", "-"))


def configured_layers(config: Any, sizer: Sizer) -> list[Layer]:
    """Return each distinct quantized layer of the model, as far as is known before any is built."""
    parallel = config.parallel_config
    ranks = parallel.data_parallel_size * parallel.prefill_context_parallel_size
    dispatch = parallel.all2all_backend if parallel.enable_expert_parallel and ranks > 1 else None
    return [
        _configured(config, layer.scheme, layer.shape, dispatch if layer.is_moe else None, config.kernel_config)
        for layer in layers_of(sizer.weights, parallelism_of(config))
    ]


def describe_layer(quant_config: Any, layer: Any, prefix: str, scheme: Scheme) -> Layer:
    """Describe a layer that vLLM is building, whose weights follow `scheme`."""
    config, online = get_current_vllm_config(), quant_config.online_quantization_config
    is_online = online is not None and call_if_it_fits(online.resolve_quant_method_cls, type(layer), prefix) is not None
    if not isinstance(layer, RoutedExperts):
        # Parallel layers know their shard by now; a replicated one is whole.
        outputs = sum(getattr(layer, "output_partition_sizes", [layer.output_size]))
        matrix = LinearShape(outputs, getattr(layer, "input_size_per_partition", layer.input_size))
        return _configured(config, scheme, matrix, None, config.kernel_config, is_online)
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    activation = activation_of(moe, layer.swiglu_limit)
    shape = MoEShape(moe.num_experts, moe.experts_per_token, moe.hidden_dim, _width(moe), activation, parallel.ep_size)
    dispatch = parallel.all2all_backend if parallel.use_all2all_kernels else None
    described = _configured(config, scheme, shape, dispatch, moe, is_online)
    features = {
        f"the {moe.activation.value} activation": moe.activation not in (MoEActivation.SILU, MoEActivation.SITU),
        "swiglu_alpha or swiglu_beta": layer.swiglu_alpha not in (None, 1) or layer.swiglu_beta not in (None, 0),
        "expert biases": moe.has_bias,
    }
    if described.uncovered_feature:
        return described
    if versions.is_batched(moe) and not parallel.use_deepep_ll_kernels:
        way_out = "Choose another --all2all-backend"
        return replace(described, uncovered_feature="batched expert dispatch", way_out=way_out)
    if layer.expert_map_manager.num_fused_shared_experts:
        way_out = "Set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0"
        return replace(described, uncovered_feature="shared experts fused with the routed ones", way_out=way_out)
    return replace(described, uncovered_feature=_first_present(features))
