"""Stand-ins for the compiled libraries of vLLM's official images. They import, and compute nothing."""

import importlib.abc
import importlib.machinery
import inspect
import sys
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.integration.patches import versions

_CUDA_PACKAGES = (
    "vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm._flashmla_C", "vllm._flashmla_extension_C",
    "vllm._flashkda_C", "vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C",
    "vllm.third_party.deep_gemm", "flashinfer", "flashinfer_cubin", "deep_ep",
)  # fmt: skip
_ROCM_PACKAGES = ("vllm._C", "vllm._C_stable_libtorch", "vllm._rocm_C", "amdsmi", "quark", "flash_attn", "mori")
_AITER_PACKAGES = ("aiter", "flydsl")
# vLLM tells what a library can do from the parameters of these functions.
_PARAMETERS: dict[str, dict[str, tuple[str, ...]]] = {
    "flashinfer.mla": {"BatchMLAPagedAttentionWrapper.run": ("ckv_scale_arr",)},
    "flashinfer.msa_ops": {"msa_sparse_attention": ("out",), "msa_sparse_decode_attention": ("out",)},
    "aiter.mla": {"mla_decode_fwd": ("causal", "q_scale", "kv_scale")},
    "aiter.fused_moe": {"fused_moe": ("gate_mode",)},
}


class _Packages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: tuple[str, ...]) -> None:
        self.prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name: str, *_where: Any) -> importlib.machinery.ModuleSpec | None:
        if f"{name}.".startswith(self.prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return mock.MagicMock(
            __name__=spec.name, __path__=[], __spec__=spec, __version__="0.1.30", __file__="/dev/null"
        )

    def exec_module(self, module: ModuleType) -> None:
        for function, names in _PARAMETERS.get(module.__name__, {}).items():
            parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
            attrgetter(function)(module).__signature__ = inspect.Signature(parameters)


class _AnyOps(torch._ops._OpNamespace):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        op = mock.MagicMock(name=name)
        if "support" in name:
            # A mock would say yes, and so bring kernels that this GPU cannot run.
            op.side_effect = NotImplementedError(f"the rehearsal has no answer to torch.ops._C.{name}")
        setattr(self, name, op)
        return op


def _answer(library: str, op: str, answer: object) -> None:
    setattr(getattr(torch.ops, library), op, lambda *_: answer)


def install_ops(gpu: Gpu) -> None:
    """Layers look their compiled ops up as they are built."""
    # These tell torch about every op that they find, so they have to find none.
    versions.import_op_modules()
    torch.ops._C.__class__ = _AnyOps
    _answer("_C_cuda_utils", "get_max_shared_memory_per_block_device_attribute", gpu.arch.shared_memory_bytes)


def install_rocm_packages(gpu: Gpu, aiter: bool) -> None:
    sys.meta_path.insert(0, _Packages(_ROCM_PACKAGES + _AITER_PACKAGES * aiter))
    amdsmi = importlib.import_module("amdsmi")
    amdsmi.amdsmi_get_processor_handles.return_value = [0]
    amdsmi.amdsmi_get_gpu_asic_info.return_value = {"target_graphics_version": gpu.arch.name}


def install_cuda_packages() -> None:
    sys.meta_path.insert(0, _Packages(_CUDA_PACKAGES))


def answer_for_hopper(gpu: Gpu, name: str) -> None:
    """What compiled code would say of the device. It imports vLLM's layers, so the platform comes first."""
    from humming import device
    from vllm import _custom_ops
    from vllm.utils import deep_gemm

    for query in ("scaled_mm_supports_block_fp8", "scaled_mm_supports_fp8", "group_gemm_supported"):
        setattr(_custom_ops, f"cutlass_{query}", lambda *_: True)
    _custom_ops.cutlass_scaled_mm_supports_fp4 = _custom_ops.mxfp4_experts_quant_supported = lambda *_: False
    _answer("_moe_C", "moe_permute_unpermute_supported", True)
    _answer("_flashkda_C", "get_workspace_size", 0)
    hopper = SimpleNamespace(
        index=0, name=name, sm_version=90, sm_major=9, sm_minor=0, sm_count=gpu.units, is_ppu=False
    )
    device._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=lambda _index: hopper)
    # The image has a CUDA toolkit, which this machine may lack.
    deep_gemm._deep_gemm_nvcc_path, deep_gemm._nvcc_version = lambda: "nvcc", lambda _: None
    deep_gemm.is_deep_gemm_supported.cache_clear()
    deep_gemm.get_mk_alignment_for_contiguous_layout = lambda: [128, 128]
