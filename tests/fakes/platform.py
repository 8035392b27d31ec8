"""vLLM's own CUDA and ROCm platforms, on hardware that is only pretended. Nothing can be computed on it."""

import importlib.abc
import importlib.machinery
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

from vllm_kimi_plugin.hardware import MEMORY_BYTES, NAMED_GPUS


class _Pretender(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes compiled packages importable."""

    def __init__(self, *packages):
        self.packages = packages

    def find_spec(self, name, *_where):
        if any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(
            __name__=spec.name, __path__=[], __spec__=spec, __version__="0.1.30", __file__="/dev/null"
        )

    def exec_module(self, module):
        pass


def _pretend_nvidia():
    sys.meta_path.insert(
        0, _Pretender("vllm._C_stable_libtorch", "vllm.vllm_flash_attn", "vllm.third_party.deep_gemm", "flashinfer")
    )
    from vllm.platforms.cuda import CudaPlatformBase

    return CudaPlatformBase, (9, 0)


def _pretend_nvidia_libraries():
    from humming import device
    from vllm import _custom_ops
    from vllm.utils import deep_gemm
    from vllm.v1.attention.ops import flashmla

    for name in (
        "cutlass_scaled_mm_supports_block_fp8",
        "cutlass_scaled_mm_supports_fp8",
        "cutlass_group_gemm_supported",
    ):
        setattr(_custom_ops, name, lambda *_: True)
    _custom_ops.cutlass_scaled_mm_supports_fp4 = lambda *_: False
    hopper = SimpleNamespace(
        index=0, name="NVIDIA H100", sm_version=90, sm_major=9, sm_minor=0, sm_count=132, is_ppu=False
    )
    device._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=lambda _index: hopper)
    deep_gemm.get_mk_alignment_for_contiguous_layout = lambda: [128, 128]
    deep_gemm.is_deep_gemm_supported = lambda: True
    flashmla.is_flashmla_dense_supported = flashmla.is_flashmla_sparse_supported = lambda: (True, None)


def _pretend_amd(arch, aiter):
    sys.meta_path.insert(0, _Pretender("amdsmi", "quark", *(["aiter", "flydsl"] if aiter else [])))
    import amdsmi

    amdsmi.amdsmi_get_processor_handles = lambda: [0]
    amdsmi.amdsmi_get_gpu_asic_info = lambda _handle: {"target_graphics_version": arch}
    from vllm.platforms.rocm import RocmPlatform

    return RocmPlatform, (9, int(arch[4]))


def pretend(gpu_name, aiter=False):
    """Call it before anything has asked vLLM for its platform."""
    import torch
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability

    gpu = NAMED_GPUS[gpu_name]
    base, capability = _pretend_amd(gpu.arch.name, aiter) if gpu.arch.is_amd else _pretend_nvidia()
    answers = {
        "get_device_capability": DeviceCapability(*capability),
        "get_device_total_memory": MEMORY_BYTES[gpu_name],
        "get_device_name": gpu_name,
        "num_compute_units": gpu.units,
        "device_count": 8,
        "import_kernels": None,
    }
    for name, answer in answers.items():
        setattr(base, name, classmethod(lambda *_, answer=answer, **_named: answer))
    vllm.platforms._current_platform = base()
    torch.cuda.get_device_capability = lambda *_: capability
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    if not gpu.arch.is_amd:
        _pretend_nvidia_libraries()

    from vllm_kimi_plugin import hardware

    hardware.detect_gpu = lambda: gpu


def _run(gpu_name, aiter, function, arguments):
    pretend(gpu_name, aiter)
    return function(*arguments)


def on_platform(gpu_name, aiter, function, *arguments):
    """Call a function in a new process. Its module must not import vLLM at the top."""
    with mock.patch.dict(os.environ), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        del os.environ["VLLM_TARGET_DEVICE"]
        # With no device visible, vLLM keeps Triton though it finds no driver.
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        return pool.submit(_run, gpu_name, aiter, function, arguments).result()
