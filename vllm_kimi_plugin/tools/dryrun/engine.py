"""Make vLLM's engine run on a CPU from a GPU wheel."""

import os
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.patches import versions
from vllm_kimi_plugin.integration.patches.after_import import after_import
from vllm_kimi_plugin.settings import DRY_RUN
from vllm_kimi_plugin.tools.dryrun import linear_attention, parallel, sleep
from vllm_kimi_plugin.tools.dryrun.cpu_ops import STAND_INS
from vllm_kimi_plugin.tools.dryrun.device import DryRunDevice
from vllm_kimi_plugin.tools.dryrun.emulator_process import redirect_launches
from vllm_kimi_plugin.tools.dryrun.environment import enter_dry_run

_KV_CACHE_BYTES = 2**28
_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_REPLACEMENTS: dict[str, dict[str, Any]] = {
    **parallel.REPLACEMENTS,
    # vLLM starts a process for it so as not to initialize a GPU.
    "vllm.model_executor.models.registry": {"_run_in_subprocess": lambda inspect: inspect()},
    "vllm.v1.sample.ops.topk_topp_sampler": {"HAS_TRITON": False},
    # K3's linear attention needs larger blocks, and vLLM cuts them into the kernel's own.
    "vllm.v1.attention.backends.mla.cpu_mla": {
        "CPUMLABackend.supports_block_size": staticmethod(lambda size: size is None or size % 16 == 0)
    },
    "vllm.models.kimi_k3.nvidia.ops.third_party.kda": linear_attention.SCANS,
    "vllm.models.kimi_k3.nvidia.kda": linear_attention.STATE_OPS,
    # In the interpreter, vLLM's kernel takes 0.1 seconds a token for a real vocabulary.
    "vllm.v1.worker.gpu.sample.logprob": {
        "compute_token_logprobs": lambda logits, ids: logits.float().log_softmax(-1).gather(1, ids.long())
    },
}
"""By module of vLLM's: each name or class attribute, and what takes its place."""


def _replace(values: dict[str, Any], module: ModuleType) -> None:
    for path, value in values.items():
        owner, _, name = path.rpartition(".")
        setattr(getattr(module, owner) if owner else module, name, value)


def _default_engine_arguments(module: ModuleType) -> None:
    create_engine_config = module.EngineArgs.create_engine_config

    @wraps(create_engine_config)
    def with_defaults(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        # Neither Inductor nor vLLM's compiled layer ops can run here. A given cache size
        # skips the profiling run, which would push thousands of tokens through the interpreter.
        arguments.enforce_eager = True
        arguments.compilation_config.custom_ops = arguments.compilation_config.custom_ops or ["none"]
        arguments.kv_cache_memory_bytes = arguments.kv_cache_memory_bytes or _KV_CACHE_BYTES
        arguments.kernel_config.enable_jit_warmup = False
        arguments.eplb_config.use_async = False  # It needs a GPU's streams.
        return create_engine_config(arguments, *args, **kwargs)

    module.EngineArgs.create_engine_config = with_defaults


def _keep_process_layout(module: Any) -> None:
    """vLLM's CPU platform forces spawned workers, even for one rank. On a GPU it does not, and each costs an import."""
    update = module.CpuPlatform.check_and_update_config

    def update_but_for_processes(config: Any) -> None:
        executor, start_method = config.parallel_config.distributed_executor_backend, os.environ.get(_START_METHOD)
        update(config)
        config.parallel_config.distributed_executor_backend = executor
        os.environ[_START_METHOD] = start_method or "spawn"

    module.CpuPlatform.check_and_update_config = staticmethod(update_but_for_processes)


@cache
def install_dry_run() -> None:
    """Arrange for the stand-ins to take effect as vLLM's modules are imported."""
    if not current_platform.is_cpu():
        raise PluginError(f"{DRY_RUN} was set after vLLM chose its device. Set it before importing vLLM.")
    enter_dry_run()
    # First, because they would try to register the ops that they find with torch.
    versions.import_op_modules()
    for name, stand_in in STAND_INS.items():
        library, _, op = name.rpartition(".")
        setattr(getattr(torch.ops, library or "_C"), op, stand_in)
    # With AMX, vLLM would take other paths and need other ops.
    torch.cpu._is_amx_tile_supported = lambda: False
    after_import("vllm.engine.arg_utils", _default_engine_arguments)
    after_import("vllm.platforms.cpu", _keep_process_layout)
    after_import("vllm.v1.worker.cpu_worker", versions.share_memory_nodes)
    after_import("vllm.v1.worker.cpu_worker", sleep.add_to_worker)
    after_import("vllm.platforms.cpu", sleep.add_to_platform)
    for target, values in _REPLACEMENTS.items():
        after_import(target, partial(_replace, values))
    Device.current = DryRunDevice()
    after_import("triton.runtime.interpreter", redirect_launches)
    references = "vllm_kimi_plugin.tools.dryrun.fp8_kernels"
    after_import("vllm.v1.worker.cpu_worker", lambda _: import_module(references).register_fp8_references())
