"""Every environment variable of the plugin."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import NAMED_GPUS

BACKEND = "VLLM_KIMI_BACKEND"
NVFP4_BACKEND = "VLLM_NVFP4_GEMM_BACKEND"
DRY_RUN = "VLLM_KIMI_DRY_RUN"
DRY_RUN_KERNELS = "VLLM_KIMI_DRY_RUN_KERNELS"

BACKENDS = ("auto", "w4a8", "w4a16", "fp8-compute", "stock")
STOCK_NVFP4_KERNELS = (
    "marlin",
    "cutlass",
    "emulation",
    "flashinfer-cutlass",
    "flashinfer-cudnn",
    "flashinfer-trtllm",
)
"""What vLLM 0.20 took in VLLM_NVFP4_GEMM_BACKEND. They name a kernel for dense layers."""

CHOICES: dict[str, tuple[str, ...]] = {
    BACKEND: BACKENDS,
    NVFP4_BACKEND: BACKENDS + STOCK_NVFP4_KERNELS,
    DRY_RUN: tuple(NAMED_GPUS),
    DRY_RUN_KERNELS: ("interpreter", "reference"),
}

LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
"""Keeps a vLLM that we start from reporting usage or probing for its own address."""


def normalize(value: str) -> str:
    return value.strip().lower().replace("_", "-")


def read_variable(name: str, environ: Mapping[str, str] = os.environ) -> str | None:
    value = normalize(environ.get(name, ""))
    if value and value not in CHOICES[name]:
        raise PluginError(f"{name}={environ[name]!r} is not valid. Use one of: {', '.join(CHOICES[name])}.")
    return value or None


def dry_run_requested() -> bool:
    """True for a mistyped GPU too, so that vLLM starts far enough to report it."""
    return bool(normalize(os.environ.get(DRY_RUN, "")))


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    nvfp4_backend: str | None = None
    dry_run: str | None = None
    dry_run_kernels: str = "interpreter"

    def request_for(self, number_format: str) -> tuple[str, str]:
        """The variable that governs layers of a format, and its value."""
        if number_format == "nvfp4" and self.nvfp4_backend:
            return NVFP4_BACKEND, self.nvfp4_backend
        return BACKEND, self.backend


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    return Settings(
        backend=read_variable(BACKEND, environ) or Settings.backend,
        nvfp4_backend=read_variable(NVFP4_BACKEND, environ),
        dry_run=read_variable(DRY_RUN, environ),
        dry_run_kernels=read_variable(DRY_RUN_KERNELS, environ) or Settings.dry_run_kernels,
    )
