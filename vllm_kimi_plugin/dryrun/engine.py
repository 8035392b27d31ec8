"""Make vLLM's engine run on a CPU from a GPU wheel."""

from functools import cache, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_kimi_plugin.dryrun.cpu_ops import STAND_INS
from vllm_kimi_plugin.dryrun.device import DryRunDevice
from vllm_kimi_plugin.dryrun.environment import enter_dry_run
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration.after_import import after_import
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.settings import DRY_RUN

_KV_CACHE_BYTES = 2**28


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
        return create_engine_config(arguments, *args, **kwargs)

    module.EngineArgs.create_engine_config = with_defaults


def _use_fp8_references(_module: ModuleType) -> None:
    import_module("vllm_kimi_plugin.dryrun.fp8_kernels").register_fp8_references()


@cache
def install_dry_run() -> None:
    if not current_platform.is_cpu():
        raise PluginError(f"{DRY_RUN} was set after vLLM chose its device. Set it before importing vLLM.")
    enter_dry_run()
    for name, stand_in in STAND_INS.items():
        setattr(torch.ops._C, name, stand_in)
    # With AMX, vLLM would take other paths and need other ops.
    torch.cpu._is_amx_tile_supported = lambda: False
    after_import("vllm.engine.arg_utils", _default_engine_arguments)
    after_import("vllm.v1.sample.ops.topk_topp_sampler", lambda module: setattr(module, "HAS_TRITON", False))
    Device.current = DryRunDevice()
    after_import("vllm.model_executor.model_loader", _use_fp8_references)
