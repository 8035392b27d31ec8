"""Describe vLLM's engine to the selector."""

from dataclasses import replace
from typing import Any

import torch

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.patches import probes, versions
from vllm_kimi_plugin.integration.pending import Changes
from vllm_kimi_plugin.models.describe import describe_model, is_known
from vllm_kimi_plugin.models.parts import Parallelism
from vllm_kimi_plugin.selection.features import FOR_LAYERS, Feature
from vllm_kimi_plugin.selection.memory import Sizer, as_stored, expanded
from vllm_kimi_plugin.selection.request import DECODE, PREFILL, SWITCHES, Deployment
from vllm_kimi_plugin.settings import data_folder, read_settings
from vllm_kimi_plugin.tuning.profile import load_profile

_EXPANDED_BYTES = "kimi_plugin_expanded_bytes"
_STORED_BYTES = "kimi_plugin_stored_bytes"


def parallelism_of(config: Any) -> Parallelism:
    parallel = config.parallel_config
    return Parallelism(
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.enable_expert_parallel,
        parallel.data_parallel_size,
    )  # fmt: skip


def sizer_of(config: Any) -> Sizer | None:
    """Return the model's sizer, or None for a model that we cannot size, which vLLM may well run."""
    hf_config, arch = config.model_config.hf_config, Device.current.arch()
    try:
        model = describe_model(hf_config.to_dict(), is_amd=arch is not None and arch.is_amd)
    except PluginError as error:
        if is_known(hf_config.model_type) or read_settings().names_a_backend:
            logger.warning(
                "vllm-kimi: cannot size %s (%s). So `auto` does not choose fp8-compute, and nothing checks that "
                "converted weights fit.",
                config.model_config.model, error,
            )  # fmt: skip
        return None
    speculation = config.speculative_config
    # Other methods, such as EAGLE3, leave the checkpoint's draft layers unread.
    with_drafts = speculation is not None and speculation.method in ("mtp", "dspark")
    return Sizer(model, config.model_config.dtype.itemsize, with_drafts=with_drafts)


def architecture_of(config: Any) -> Sizer | None:
    """Describe the model as if it were not quantized, which is all that attention depends on."""
    fields, arch = config.model_config.hf_config.to_dict(), Device.current.arch()
    for level in filter(None, (fields, fields.get("text_config"))):
        level.pop("quantization_config", None)
    try:
        return Sizer(describe_model(fields, arch is not None and arch.is_amd), config.model_config.dtype.itemsize)
    except PluginError as error:
        logger.debug("vllm-kimi: attention and AITER keep vLLM's defaults: %s", error)
        return None


def note_size(config: Any, sizer: Sizer, changes: Changes) -> None:
    """Note the weights' sizes on the config for the workers, where a wrapped model's layers see only its text part."""
    changes.assign(config.model_config, _EXPANDED_BYTES, sizer.fullest(parallelism_of(config), expanded))
    changes.assign(config.model_config, _STORED_BYTES, sizer.fullest(parallelism_of(config), as_stored))


def vllm_switches() -> dict[str, bool]:
    """Return vLLM's reading of the variables that a deployment depends on."""
    return {name: versions.variable(name) for name in SWITCHES}


def captures_routes(config: Any) -> bool:
    """Return whether the server was started with `--enable-return-routed-experts`."""
    return bool(config.aux_output_config.enable_return_routed_experts)


def _phase(transfer: Any) -> str | None:
    if transfer is None or probes.gap(Feature.LONE_LAYER) or transfer.is_kv_producer == transfer.is_kv_consumer:
        return None
    return PREFILL if transfer.is_kv_producer else DECODE


def configured_deployment(config: Any, gpu: Gpu, pending: Changes | None = None) -> Deployment:
    """Describe the engine as it will be once `pending` is applied, with no profile and no vendor's library imported."""
    device, settings, pending = Device.current, read_settings(), pending or Changes()
    is_fused = config.compilation_config.pass_config.fuse_allreduce_rms
    return Deployment.of(
        gpu,
        settings,
        device.has_aiter(),
        vllm_switches() | {name: value == "1" for name, value in pending.variables.items() if name in SWITCHES},
        bfloat16=config.model_config.dtype == torch.bfloat16,
        memory_bytes=device.memory_bytes(),
        expanded_bytes=pending.value_of(config.model_config, _EXPANDED_BYTES, None),
        stored_bytes=pending.value_of(config.model_config, _STORED_BYTES, 0),
        memory_share=config.cache_config.gpu_memory_utilization,
        phase=_phase(config.kv_transfer_config),
        fused_allreduce=bool(is_fused) and config.parallel_config.tensor_parallel_size > 1,
        captures_routes=captures_routes(config),
        takes_updates=config.weight_transfer_config is not None or config.model_config.enable_sleep_mode,
        gaps=probes.gaps(FOR_LAYERS),
    )


def describe_deployment(config: Any, gpu: Gpu | None, pending: Changes | None = None) -> Deployment:
    """Return the deployment as a worker sees it, with its device's libraries and measurements."""
    if gpu is None:
        return Deployment(None, read_settings())
    device = Device.current
    profile = load_profile(data_folder(), gpu, device.name())
    return replace(configured_deployment(config, gpu, pending), deep_gemm=device.has_deep_gemm(), profile=profile)
