"""Settle what concerns the whole engine, and refuse what cannot work, before any weight is read."""

import os
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.quantization import get_quantization_config

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Scheme
from vllm_kimi_plugin.hardware import GFX950, Architecture, usual_gpu
from vllm_kimi_plugin.integration.attention import settle_attention
from vllm_kimi_plugin.integration.configs.base import Takeover
from vllm_kimi_plugin.integration.deployment import (
    architecture_of,
    describe_deployment,
    note_size,
    parallelism_of,
    sizer_of,
)
from vllm_kimi_plugin.integration.describe import configured_layers
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.measure.first_start import measure_once
from vllm_kimi_plugin.integration.patches import compat, probes, versions
from vllm_kimi_plugin.integration.patches.ray_workers import hand_over
from vllm_kimi_plugin.integration.pending import Changes
from vllm_kimi_plugin.kernels.shapes import Shape
from vllm_kimi_plugin.models.files import stored_bytes
from vllm_kimi_plugin.models.parts import Family
from vllm_kimi_plugin.selection.aiter import SITU_ACTIVATIONS, precision_variables, runs_flydsl, situ_activations
from vllm_kimi_plugin.selection.features import FEATURE_OF_METHOD, SERVING, Feature, describe_gap
from vllm_kimi_plugin.selection.memory import MEMORY_SHARE, Sizer
from vllm_kimi_plugin.selection.request import AITER
from vllm_kimi_plugin.settings import AITER_TABLES, Backend, Settings, read_settings
from vllm_kimi_plugin.tuning.aiter_tables.installed import Aiter
from vllm_kimi_plugin.tuning.aiter_tables.merge import COVERED_MODELS, merge, or_aiters_own, write_table
from vllm_kimi_plugin.tuning.aiter_tables.table import KINDS, imported_path


def _keep_aiter_accurate(config: Any, arch: Architecture, sizer: Sizer, changes: Changes) -> None:
    # Counting this device's compute units would initialize it. A worker's choice still follows what is settled here.
    deployment, layers = describe_deployment(config, usual_gpu(arch), changes), configured_layers(config, sizer)
    passes = config.compilation_config.pass_config
    if config.parallel_config.tensor_parallel_size > 1 and runs_flydsl(layers, deployment):
        if passes.fuse_allreduce_rms is None:
            changes.assign(passes, "fuse_allreduce_rms", False)
            changes.log_lines.append("turned fuse_allreduce_rms off: FlyDSL's results are reported to be wrong with it")
        elif passes.fuse_allreduce_rms:
            logger.warning("vllm-kimi: FlyDSL's results are reported to be wrong with fuse_allreduce_rms, which is on")
    # K3's specialized decode reads the weights as AITER's 4-bit kernel lays them out.
    if versions.has_monokernel(config.kernel_config) or probes.gap(Feature.AITER):
        return
    changes.variables |= precision_variables(layers, deployment, os.environ)
    # Where the quantization could not be read, K3's experts may still be MXFP4.
    is_unread_k3 = not layers and config.model_config.quantization and sizer.model.family == Family.KIMI_K3
    if is_unread_k3 and arch == GFX950 and AITER in changes.variables and SITU_ACTIVATIONS not in os.environ:
        changes.variables[SITU_ACTIVATIONS] = situ_activations(deployment)


def _check_that_fp8_fits(config: Any, sizer: Sizer, settings: Settings) -> None:
    def size_with(backend: str) -> int:
        def backend_of(scheme: Scheme, _shape: Shape) -> str:
            is_converted = isinstance(scheme, Dialect) and settings.request_for(scheme.name)[1] == Backend.FP8_COMPUTE
            return backend if is_converted else Backend.STOCK

        return sizer.fullest(parallelism_of(config), backend_of)

    needed, memory = size_with(Backend.FP8_COMPUTE), Device.current.memory_bytes()
    allowed = memory * (config.cache_config.gpu_memory_utilization or MEMORY_SHARE)
    offloads = config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size
    if needed > max(allowed, size_with(Backend.STOCK)) and not offloads:
        packed = size_with(Backend.ADAPTIVE)
        too_much = "which is too much as well; `vllm-kimi plan` tells how many GPUs it takes"
        raise PluginError(
            f"fp8-compute does not fit: the weights would take {needed / 1e9:.1f} GB on each GPU, and vLLM may use "
            f"{allowed / 1e9:.1f} of its {memory / 1e9:.1f} GB. With the adaptive backend they take "
            f"{packed / 1e9:.1f} GB, {'which fits' if packed < allowed else too_much}."
        )


def _merge_aiter_tables(arch: Architecture, settings: Settings, is_covered: bool, changes: Changes) -> None:
    aiter = Aiter.find()
    if aiter is None or settings.aiter_tables == "off":
        return
    mode = settings.aiter_tables if is_covered and settings.backend != Backend.STOCK else "measured"
    for kind in KINDS:
        with or_aiters_own(kind):
            if mode == "measured" and not imported_path(kind).exists():
                continue
            merged = merge(kind, aiter, arch.name, mode)
            if merged.predicted or merged.users:
                path = changes.tables[kind] = write_table(kind, merged.text())
                changes.log_lines.append(
                    f"AITER's {kind.name} table is {path}, with {len(merged.users)} rows of yours and "
                    f"{len(merged.predicted)} predicted ones ({AITER_TABLES}=off leaves it alone)"
                )


def _is_a_drafts(config: Any) -> bool:
    """A worker makes such a config. What it settled would replace what was settled for the target."""
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config is speculation.target_model_config:
        return False
    return config.model_config is speculation.draft_model_config


def _is_taken_over(method: str | None) -> bool:
    return method is not None and issubclass(get_quantization_config(method), Takeover)


def _warn_if_not_taken_over(method: str | None) -> None:
    if not _is_taken_over(method):
        logger.warning(
            "vllm-kimi: the backend that was asked for serves no layer: vLLM runs %s checkpoints itself",
            method or "unquantized",
        )


def _report_gaps(method: str | None) -> None:
    """Probe all that this checkpoint can need. DCP's probe imports an attention backend, so it waits for a need."""
    needed = FEATURE_OF_METHOD.get(str(method))
    unneeded = {*FEATURE_OF_METHOD.values(), Feature.DCP_DRAFTS} - {needed}
    features = [one for one in SERVING if one not in unneeded] if needed else [Feature.AITER]
    for feature, cause in probes.gaps(features).items():
        if feature == needed:
            compat.refuse_stock(describe_gap(feature, cause))
        compat.warn_of_gap(feature, cause)


def _work_out(config: Any, arch: Architecture, settings: Settings) -> Changes:
    changes, sizer, folder = Changes(), sizer_of(config), Path(config.model_config.model)
    architecture = sizer or architecture_of(config)
    if arch.is_amd:
        has_tables = architecture is not None and architecture.model.family in COVERED_MODELS
        _merge_aiter_tables(arch, settings, has_tables, changes)
    is_covered = sizer is not None and any(isinstance(part.scheme, Dialect) for part in sizer.weights)
    if sizer is not None:
        if is_covered and config.load_config.load_format in ("auto", "safetensors") and folder.is_dir():
            stored_bytes(folder)
        if not probes.gap(Feature.FP8_EXPERTS):
            _check_that_fp8_fits(config, sizer, settings)
        note_size(config, sizer, changes)
    if architecture is not None:
        settle_attention(config, arch, architecture, settings, changes)
        # With AITER's switches, and before the fusions are settled for the kernel that wins.
        may_measure = is_covered and settings.measure and Device.current.racer and not probes.gap(Feature.LONE_LAYER)
        if may_measure and _is_taken_over(config.model_config.quantization):
            measure_once(config, arch, architecture, changes)
        if arch.is_amd:
            _keep_aiter_accurate(config, arch, architecture, changes)
    hand_over(config, changes)
    return changes


def preflight(config: Any) -> None:
    """Check a new engine's config, and set the variables and options that its workers need: all of them, or none."""
    if _is_a_drafts(config):
        return
    arch, settings = Device.current.arch(), read_settings()
    if arch is not None:
        _report_gaps(config.model_config.quantization)
    if settings.names_a_backend:
        _warn_if_not_taken_over(config.model_config.quantization)
    if arch is not None:
        _work_out(config, arch, settings).apply()
