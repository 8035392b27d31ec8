"""vLLM's own CUDA and ROCm platforms, on hardware that is only pretended. Nothing can be computed on it."""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm_kimi_plugin import hardware, settings
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.tools.catalog import MEMORY_BYTES
from vllm_kimi_plugin.tools.planner.layouts import GPUS_PER_NODE

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def _constant(answer: Any) -> Callable[..., Any]:
    return lambda *_, **_named: answer


def _pretend_runtime(name: str, gpu_name: str, capability: tuple[int, int]) -> None:
    import torch

    gpu, memory = NAMED_GPUS[gpu_name], MEMORY_BYTES[gpu_name]
    properties = SimpleNamespace(
        name=name, major=capability[0], minor=capability[1], gcnArchName=gpu.arch.name, total_memory=memory,
        multi_processor_count=gpu.units, warp_size=gpu.arch.warp_size,
        shared_memory_per_block_optin=gpu.arch.shared_memory_bytes,
    )  # fmt: skip
    answers = {
        torch.cuda: {
            "get_device_properties": properties, "get_device_capability": capability, "get_device_name": name,
            "current_device": 0, "current_stream": mock.MagicMock(), "synchronize": None, "set_stream": None,
        },
        torch.accelerator: {
            "current_device_index": 0, "current_stream": mock.MagicMock(), "synchronize": None, "empty_cache": None,
        },
    }  # fmt: skip
    for module, functions in answers.items():
        for function, answer in functions.items():
            setattr(module, function, _constant(answer))


def _name_of(gpu_name: str) -> str:
    return f"{'AMD_Instinct_' if NAMED_GPUS[gpu_name].arch.is_amd else 'NVIDIA '}{gpu_name.upper()}"


def pretend_card(gpu_name: str) -> None:
    """Of the architecture that is being pretended."""
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability

    gpu, name = NAMED_GPUS[gpu_name], _name_of(gpu_name)
    capability = (9, int(gpu.arch.name[4]) if gpu.arch.is_amd else 0)
    answers = {
        "get_device_capability": DeviceCapability(*capability),
        "get_device_total_memory": MEMORY_BYTES[gpu_name],
        "get_device_name": name,
        "get_current_memory_usage": 0,
        "num_compute_units": gpu.units,
        "device_count": GPUS_PER_NODE,
        "is_cumem_allocator_available": True,
        "is_fully_connected": True,
        "is_integrated_gpu": False,
        "import_kernels": None,
    }
    for method, answer in answers.items():
        setattr(type(vllm.platforms.current_platform), method, staticmethod(_constant(answer)))
    _pretend_runtime(name, gpu_name, capability)


def pretend(gpu_name: str, aiter: bool = True) -> None:
    """Pretend this GPU for the rest of the process. Call it before anything has asked vLLM for its platform."""
    for variable in ("VLLM_TARGET_DEVICE", settings.DRY_RUN):
        os.environ.pop(variable, None)
    os.environ[settings.MEASURE] = "off"
    # With no device visible, vLLM keeps Triton though it finds no driver.
    os.environ.update(settings.LOOPBACK, **dict.fromkeys(_VISIBILITY, ""))

    import vllm.platforms

    from vllm_kimi_plugin.tools.rehearsal import libraries

    gpu = NAMED_GPUS[gpu_name]
    if gpu.arch.is_amd:
        libraries.install_rocm_packages(gpu, aiter)
        from vllm.platforms.rocm import RocmPlatform as Platform
    else:
        libraries.install_cuda_packages()
        from vllm.platforms.cuda import CudaPlatformBase as Platform
    vllm.platforms._current_platform = Platform()
    pretend_card(gpu_name)
    libraries.install_ops(gpu)
    hardware.detect_gpu = lambda: gpu
    if not gpu.arch.is_amd:
        libraries.answer_for_hopper(gpu, _name_of(gpu_name))

    import vllm.triton_utils

    for variable in _VISIBILITY:
        del os.environ[variable]
