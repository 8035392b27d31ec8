"""Settle what concerns the whole engine, and refuse what cannot work, before any weight is read."""

import os
from pathlib import Path
from typing import Any

from vllm import envs

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Scheme
from vllm_kimi_plugin.hardware import Architecture
from vllm_kimi_plugin.integration import compat
from vllm_kimi_plugin.integration.decisions import logger
from vllm_kimi_plugin.integration.deployment import note_size, parallelism_of, sizer_of
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.kernels.shapes import Shape
from vllm_kimi_plugin.models.files import stored_bytes
from vllm_kimi_plugin.selection.attention import AITER, AITER_MLA, AttentionRequest, select_attention
from vllm_kimi_plugin.selection.memory import MEMORY_SHARE, Sizer
from vllm_kimi_plugin.settings import AITER_TABLES, Settings, read_settings
from vllm_kimi_plugin.tuning.aiter_tables.imports import imported_path
from vllm_kimi_plugin.tuning.aiter_tables.installed import Aiter
from vllm_kimi_plugin.tuning.aiter_tables.merge import merge
from vllm_kimi_plugin.tuning.aiter_tables.shapes import COVERED_MODELS
from vllm_kimi_plugin.tuning.aiter_tables.table import KINDS


def _choose_attention(config: Any, arch: Architecture, sizer: Sizer, settings: Settings) -> None:
    model, cache, speculation = sizer.model, config.cache_config, config.speculative_config
    backend = config.attention_config.backend
    request = AttentionRequest(
        arch,
        model.attention,
        model.heads // config.parallel_config.tensor_parallel_size,
        model.is_moe,
        cache.cache_dtype,
        speculative_method=speculation and speculation.method,
        speculative_tokens=speculation.num_speculative_tokens if speculation else 0,
        context_parallel=config.parallel_config.decode_context_parallel_size > 1,
        aiter_installed=Device.current.has_aiter(),
        may_switch=settings.backend != "stock" and not envs.VLLM_BATCH_INVARIANT,
        switches={name: getattr(envs, name) for name in (AITER, AITER_MLA) if name in os.environ},
        backend=backend and backend.name,
        block_size=cache.block_size if cache.user_specified_block_size else None,
    )
    choice = select_attention(request)
    for name, value in choice.switches.items():
        # Workers inherit it, and it keys the compile cache.
        os.environ[name] = str(int(value))
        logger.info("vllm-kimi: set %s=%d for this model; set it yourself to override that", name, value)
        compat.refresh_aiter_flags()
    if choice.backend:
        logger.info(
            "vllm-kimi: attention: backend=%s block_size=%s (%s)", choice.backend, choice.block_size, choice.reason
        )


def _check_that_fp8_fits(config: Any, sizer: Sizer, settings: Settings) -> None:
    def size_with(backend: str) -> int:
        def backend_of(scheme: Scheme, _shape: Shape) -> str:
            is_converted = isinstance(scheme, Dialect) and settings.request_for(scheme.name)[1] == "fp8-compute"
            return backend if is_converted else "stock"

        return sizer.fullest(parallelism_of(config), backend_of)

    needed, memory = size_with("fp8-compute"), Device.current.memory_bytes()
    allowed = memory * (config.cache_config.gpu_memory_utilization or MEMORY_SHARE)
    offloads = config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size
    if needed > max(allowed, size_with("stock")) and not offloads:
        packed = size_with("w4a8")
        advice = (
            "which fits"
            if packed < allowed
            else "which is too much as well; `vllm-kimi plan` tells how many GPUs it takes"
        )
        raise PluginError(
            f"fp8-compute does not fit: the weights would take {needed / 1e9:.1f} GB on each GPU, and vLLM may use "
            f"{allowed / 1e9:.1f} of its {memory / 1e9:.1f} GB. With the w4a8 backend they take "
            f"{packed / 1e9:.1f} GB, {advice}."
        )


def _merge_aiter_tables(arch: Architecture, settings: Settings, is_covered: bool) -> None:
    aiter = Aiter.find()
    if aiter is None or settings.aiter_tables == "off":
        return
    mode = settings.aiter_tables if is_covered and settings.backend != "stock" else "measured"
    for kind in KINDS:
        if mode == "measured" and not imported_path(kind).exists():
            continue
        merged = merge(kind, aiter, arch.name, mode)
        if merged.predicted or merged.users:
            logger.info(
                "vllm-kimi: AITER's %s table is %s, with %d rows of yours and %d predicted ones "
                "(%s=off leaves it alone)",
                kind.name, merged.install(), len(merged.users), len(merged.predicted), AITER_TABLES,
            )  # fmt: skip


def preflight(config: Any) -> None:
    arch = Device.current.arch()
    if arch is None:
        return
    settings, sizer, folder = read_settings(), sizer_of(config), Path(config.model_config.model)
    if arch.is_amd:
        _merge_aiter_tables(arch, settings, is_covered=sizer is not None and sizer.model.name in COVERED_MODELS)
    if sizer is None:
        return
    is_covered = any(isinstance(part.scheme, Dialect) for part in sizer.model.weights)
    if is_covered and config.load_config.load_format in ("auto", "safetensors") and folder.is_dir():
        stored_bytes(folder)
    _choose_attention(config, arch, sizer, settings)
    _check_that_fp8_fits(config, sizer, settings)
    note_size(config, sizer)
