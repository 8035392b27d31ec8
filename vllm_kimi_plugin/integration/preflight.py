"""Settle what concerns the whole engine, and refuse what cannot work, before any weight is read."""

import os
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.model_executor.layers.quantization import get_quantization_config

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Scheme
from vllm_kimi_plugin.hardware import Architecture, usual_gpu
from vllm_kimi_plugin.integration.configs.base import Takeover
from vllm_kimi_plugin.integration.deployment import describe_deployment, note_size, parallelism_of, sizer_of
from vllm_kimi_plugin.integration.describe import configured_layers
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.measure.first_start import measure_once
from vllm_kimi_plugin.integration.patches import compat
from vllm_kimi_plugin.integration.patches.ray_workers import hand_over
from vllm_kimi_plugin.kernels.shapes import Shape
from vllm_kimi_plugin.models.files import stored_bytes
from vllm_kimi_plugin.selection.aiter import precision_variables, runs_flydsl
from vllm_kimi_plugin.selection.attention import AITER_MLA, AttentionRequest, select_attention
from vllm_kimi_plugin.selection.memory import MEMORY_SHARE, Sizer, shared_page
from vllm_kimi_plugin.selection.request import AITER
from vllm_kimi_plugin.settings import AITER_TABLES, Backend, Settings, read_settings
from vllm_kimi_plugin.tuning.aiter_tables.installed import Aiter
from vllm_kimi_plugin.tuning.aiter_tables.merge import COVERED_MODELS, merge, or_aiters_own
from vllm_kimi_plugin.tuning.aiter_tables.table import KINDS, TableKind, imported_path


def _set(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        # Workers inherit it, and it keys the compile cache.
        os.environ[name] = value
        logger.info("vllm-kimi: set %s=%s for this model; set it yourself to override that", name, value)
    if variables:
        compat.refresh_aiter_flags()
    return variables


def _choose_attention(config: Any, arch: Architecture, sizer: Sizer, settings: Settings) -> dict[str, str]:
    """Returns the variables that it set."""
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
        may_switch=settings.backend != Backend.STOCK and not envs.VLLM_BATCH_INVARIANT,
        switches={name: getattr(envs, name) for name in (AITER, AITER_MLA) if name in os.environ},
        backend=backend and backend.name,
        block_size=cache.block_size if cache.user_specified_block_size else None,
        repeatable=envs.VLLM_BATCH_INVARIANT,
    )
    try:
        choice = select_attention(request)
    except PluginError as error:
        # With no setting to blame on Hopper, vLLM may know a backend that we do not, and it refuses in time.
        if settings.backend != Backend.STOCK and (arch.is_amd or request.backend or request.block_size):
            raise
        logger.warning("vllm-kimi: vLLM is likely to fail: %s", error)
        return {}
    if choice.backend:
        value_bytes = 1 if cache.cache_dtype.startswith("fp8") else sizer.itemsize
        tensor = config.parallel_config.tensor_parallel_size
        least, _ = shared_page(sizer.caches(1)[0], tensor, value_bytes, request.speculative_tokens)
        block_size = max(least, choice.block_size or 0)
        logger.info("vllm-kimi: attention: backend=%s block_size=%s (%s)", choice.backend, block_size, choice.reason)
    return _set({name: str(int(value)) for name, value in choice.switches.items()})


def _keep_aiter_accurate(config: Any, arch: Architecture, sizer: Sizer) -> dict[str, str]:
    """Returns the variables that it set."""
    # Counting this device's compute units would initialize it. A worker's choice still follows what is settled here.
    deployment, layers = describe_deployment(config, usual_gpu(arch)), configured_layers(config, sizer)
    passes = config.compilation_config.pass_config
    if config.parallel_config.tensor_parallel_size > 1 and runs_flydsl(layers, deployment):
        if passes.fuse_allreduce_rms is None:
            passes.fuse_allreduce_rms = False
            logger.info("vllm-kimi: turned fuse_allreduce_rms off: FlyDSL's results are reported to be wrong with it")
        elif passes.fuse_allreduce_rms:
            logger.warning("vllm-kimi: FlyDSL's results are reported to be wrong with fuse_allreduce_rms, which is on")
    # K3's specialized decode reads the weights as AITER's 4-bit kernel lays them out.
    if config.kernel_config.monokernel:
        return {}
    return _set(precision_variables(layers, deployment, os.environ))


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


def _merge_aiter_tables(arch: Architecture, settings: Settings, is_covered: bool) -> dict[TableKind, Path]:
    aiter, paths = Aiter.find(), dict[TableKind, Path]()
    if aiter is None or settings.aiter_tables == "off":
        return paths
    mode = settings.aiter_tables if is_covered and settings.backend != Backend.STOCK else "measured"
    for kind in KINDS:
        with or_aiters_own(kind):
            if mode == "measured" and not imported_path(kind).exists():
                continue
            merged = merge(kind, aiter, arch.name, mode)
            if merged.predicted or merged.users:
                paths[kind] = merged.install()
                logger.info(
                    "vllm-kimi: AITER's %s table is %s, with %d rows of yours and %d predicted ones "
                    "(%s=off leaves it alone)",
                    kind.name, paths[kind], len(merged.users), len(merged.predicted), AITER_TABLES,
                )  # fmt: skip
    return paths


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


def preflight(config: Any) -> None:
    """Check a new engine's config, and set the variables and options that its workers need."""
    if _is_a_drafts(config):
        return
    arch, settings = Device.current.arch(), read_settings()
    if settings.names_a_backend:
        _warn_if_not_taken_over(config.model_config.quantization)
    if arch is None:
        return
    sizer, folder = sizer_of(config), Path(config.model_config.model)
    has_tables = sizer is not None and sizer.model.family in COVERED_MODELS
    tables, variables = _merge_aiter_tables(arch, settings, has_tables) if arch.is_amd else {}, {}
    if sizer is not None:
        is_covered = any(isinstance(part.scheme, Dialect) for part in sizer.weights)
        if is_covered and config.load_config.load_format in ("auto", "safetensors") and folder.is_dir():
            stored_bytes(folder)
        _check_that_fp8_fits(config, sizer, settings)
        note_size(config, sizer)
        variables = _choose_attention(config, arch, sizer, settings)
        # With AITER's switches set, and before the fusions are settled for the kernel that wins.
        may_measure = is_covered and settings.measure and Device.current.racer
        if may_measure and _is_taken_over(config.model_config.quantization):
            measure_once(config, arch, sizer)
        if arch.is_amd:
            variables |= _keep_aiter_accurate(config, arch, sizer)
    hand_over(config, variables, tables)
