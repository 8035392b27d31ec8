"""Describe vLLM's layers and options to the selector."""

from importlib.util import find_spec
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Uncovered
from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.kernels.activation import Activation
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.settings import read_settings

# These hand the experts plain rows of unquantized tokens, with global expert ids.
_COVERED_ALL2ALL = ("allgather_reducescatter", "deepep_high_throughput")


def describe_deployment(gpu: Gpu | None) -> Deployment:
    return Deployment(gpu, read_settings(), find_spec("aiter") is not None, envs.VLLM_STRICT_QUANT_SCHEME)


def _first_present(features: dict[str, object]) -> str | None:
    return next((name for name, present in features.items() if present), None)


def _engine_features() -> dict[str, object]:
    config = get_current_vllm_config()
    return {
        "LoRA": config.lora_config is not None,
        "weight reload": config.weight_transfer_config is not None,
        "weights saved in another kernel's layout": "sharded" in config.load_config.load_format,
    }


def _activation(layer: RoutedExperts) -> Activation:
    moe = layer.moe_config
    if moe.activation == MoEActivation.SITU:
        linear_beta = moe.activation_situ_linear_beta or 0
        return Activation(
            beta=float(moe.activation_situ_beta), linear_beta=float(linear_beta) if linear_beta > 0 else None
        )
    # DeepSeek-V4's clamp arrives as plain SiLU with a limit beside it.
    limit = layer.swiglu_limit or moe.swiglu_limit
    return Activation(limit=float(limit) if limit else None)


def _describe_experts(layer: RoutedExperts, scheme: Dialect | Uncovered, requantized: str | None) -> Layer:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    features = {
        **_engine_features(),
        f"the {moe.activation.value} activation": moe.activation not in (MoEActivation.SILU, MoEActivation.SITU),
        "swiglu_alpha or swiglu_beta": layer.swiglu_alpha not in (None, 1) or layer.swiglu_beta not in (None, 0),
        "expert biases": moe.has_bias,
        "EPLB": parallel.enable_eplb,
        "elastic expert parallelism": get_current_vllm_config().parallel_config.enable_elastic_ep,
        "batched expert dispatch": moe.use_batched_activation_format,
        f"--all2all-backend={parallel.all2all_backend}": (
            parallel.use_all2all_kernels and parallel.all2all_backend not in _COVERED_ALL2ALL
        ),
        "shared experts fused with the routed ones": layer.expert_map_manager.num_fused_shared_experts,
    }
    shape = MoEShape(
        moe.num_experts,
        moe.experts_per_token,
        moe.hidden_dim,
        moe.intermediate_size_per_partition,
        _activation(layer),
        parallel.ep_size,
    )
    choice = None if moe.moe_backend == "auto" else f"--moe-backend={moe.moe_backend}"
    return Layer(scheme, shape, _first_present(features), choice or requantized)


def _describe_linear(layer: Any, scheme: Dialect | Uncovered, requantized: str | None) -> Layer:
    # Parallel layers know their shard by now; a replicated one is whole.
    outputs = sum(getattr(layer, "output_partition_sizes", [layer.output_size]))
    shape = LinearShape(outputs, getattr(layer, "input_size_per_partition", layer.input_size))
    kernels = get_current_vllm_config().kernel_config
    name = scheme.format.name if isinstance(scheme, Dialect) else scheme.format
    keys = {"nvfp4": ("nvfp4_w4a16", "nvfp4_w4a4"), "int4": ("mixed_precision",)}.get(name, (name,))
    overrides = kernels.linear_backend_per_quant or {}
    choices = {
        "linear_backend_per_quant": any(overrides.get(key, "auto") != "auto" for key in keys),
        f"--linear-backend={kernels.linear_backend}": kernels.linear_backend != "auto",
    }
    return Layer(scheme, shape, _first_present(_engine_features()), _first_present(choices) or requantized)


def describe_layer(quant_config: Any, layer: Any, prefix: str, scheme: Dialect | Uncovered) -> Layer:
    is_moe = isinstance(layer, RoutedExperts)
    options = getattr(get_current_vllm_config().model_config, "quantization_config", None)
    online = quant_config.online_quantization_config
    configured = getattr(options, "moe" if is_moe else "linear", None) is not None or (
        online is not None and online.resolve_quant_method_cls(type(layer), prefix) is not None
    )
    describe = _describe_experts if is_moe else _describe_linear
    return describe(layer, scheme, "--quantization-config" if configured else None)
