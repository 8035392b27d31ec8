"""Rehearse in about a second: vLLM is imported once for each architecture, and each call runs in a fork of that."""

import atexit
import gc
import os
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from unittest import mock

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.tools.rehearsal.platform import pretend_card
from vllm_kimi_plugin.tools.rehearsal.process import fork_server, rehearse_in_fork

_PRELOADED = (
    "vllm_kimi_plugin.tools.rehearsal.run", "vllm_kimi_plugin.integration.takeover",
    "vllm_kimi_plugin.integration.preflight", "vllm.v1.worker.gpu.model_runner", "vllm.model_executor.models.kimi_k25",
    "vllm.models.kimi_k3", "vllm.models.deepseek_v4", "vllm.models.deepseek_v41.quant_config",
    "vllm.model_executor.layers.quantization.modelopt", "vllm.model_executor.layers.quantization.quark.quark",
    "vllm.distributed.device_communicators.flashinfer_all_reduce", "vllm.compilation.backends",
)  # fmt: skip
_PRELOADED_FOR_HOPPER = (
    "vllm.model_executor.kernels.mhc.tilelang_kernels", "vllm.models.deepseek_v4.nvidia.ops.fused_indexer_q_cutedsl",
)  # fmt: skip

_servers = ExitStack()
atexit.register(_servers.close)


def _prepare(gpu_name):
    for module in _PRELOADED + (() if NAMED_GPUS[gpu_name].arch.is_amd else _PRELOADED_FOR_HOPPER):
        import_module(module)
    from vllm_kimi_plugin.tools.rehearsal.command import make_parser

    # Each fork loads the plugin for itself, or does not.
    with mock.patch("vllm.plugins.plugins_loaded", True):
        make_parser()
    gc.collect = lambda *_generation: 0  # A fork is too short-lived to need it, and each would take a second.


def _call(gpu_name, variables, function, arguments):
    from vllm._aiter_ops import rocm_aiter_ops

    pretend_card(gpu_name)
    os.environ.update(variables)
    rocm_aiter_ops.refresh_env_variables()
    return function(*arguments)


@cache
def _stage(gpu_name):
    variables = {**dict.fromkeys(settings.VARIABLES), "VLLM_LOGGING_LEVEL": "ERROR"}
    return _servers.enter_context(fork_server(gpu_name, variables, partial(_prepare, gpu_name), verbose=True))


def on_stage(gpu_name, function, *arguments, **variables):
    """Call a function on that GPU, with the caller's settings and these variables. The plugin is not loaded yet."""
    inherited = {name: os.environ[name] for name in settings.VARIABLES if name in os.environ}
    alike = next(name for name, gpu in NAMED_GPUS.items() if gpu == NAMED_GPUS[gpu_name])
    return _stage(alike)(_call, gpu_name, inherited | variables, function, arguments)


def rehearse(gpu_name, *arguments, **variables):
    """The report of `vllm-kimi rehearse`. VLLM_PLUGINS="" leaves the plugin out."""
    return on_stage(gpu_name, rehearse_in_fork, gpu_name, list(map(str, arguments)), **variables)
