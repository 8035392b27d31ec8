"""Describe vLLM's engine to the selector."""

from typing import Any

import torch
from vllm import envs

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.models.parts import Parallelism
from vllm_kimi_plugin.selection.memory import Sizer, expanded
from vllm_kimi_plugin.selection.request import Deployment
from vllm_kimi_plugin.settings import data_folder, read_settings
from vllm_kimi_plugin.tuning.profile import load_profile

_EXPANDED_BYTES = "kimi_plugin_expanded_bytes"


def parallelism_of(config: Any) -> Parallelism:
    parallel = config.parallel_config
    return Parallelism(
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.enable_expert_parallel,
        parallel.data_parallel_size,
    )  # fmt: skip


def sizer_of(config: Any) -> Sizer | None:
    """None for a model that we cannot size, which vLLM may well run."""
    try:
        model = describe_model(config.model_config.hf_config.to_dict())
    except PluginError:
        return None
    return Sizer(model, config.model_config.dtype.itemsize, with_drafts=config.speculative_config is not None)


def note_size(config: Any, sizer: Sizer) -> None:
    """It travels to the workers with the config. There, a wrapped model's layers see only its text config."""
    setattr(config.model_config, _EXPANDED_BYTES, sizer.fullest(parallelism_of(config), expanded))


def describe_deployment(config: Any) -> Deployment:
    device, settings = Device.current, read_settings()
    gpu = device.gpu()
    if gpu is None:
        return Deployment(None, settings)
    aiter = device.has_aiter() and envs.VLLM_ROCM_USE_AITER
    return Deployment(
        gpu,
        settings,
        aiter_installed=device.has_aiter(),
        aiter_moe=aiter and envs.VLLM_ROCM_USE_AITER_MOE,
        aiter_linear=aiter and envs.VLLM_ROCM_USE_AITER_LINEAR,
        deep_gemm=device.has_deep_gemm(),
        strict_precision=getattr(envs, "VLLM_STRICT_QUANT_SCHEME", False),
        repeatable=envs.VLLM_BATCH_INVARIANT,
        bfloat16=config.model_config.dtype == torch.bfloat16,
        memory_bytes=device.memory_bytes(),
        expanded_bytes=getattr(config.model_config, _EXPANDED_BYTES, None),
        profile=load_profile(data_folder(), gpu),
    )
