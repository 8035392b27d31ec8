"""Every environment variable of the plugin."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.storage import expand_home

BACKEND = "VLLM_KIMI_BACKEND"
NVFP4_BACKEND = "VLLM_NVFP4_GEMM_BACKEND"
DRY_RUN = "VLLM_KIMI_DRY_RUN"
DRY_RUN_KERNELS = "VLLM_KIMI_DRY_RUN_KERNELS"
SELF_CHECK = "VLLM_KIMI_SELF_CHECK"
PRECISION = "VLLM_KIMI_PRECISION"
MEASURE = "VLLM_KIMI_MEASURE"
AITER_TABLES = "VLLM_KIMI_AITER_TABLES"
DISABLED_OVERLAYS = "VLLM_KIMI_DISABLED_OVERLAYS"
RECEIPT = "VLLM_KIMI_RECEIPT"
DATA_DIR = "VLLM_KIMI_DATA_DIR"


class Backend(StrEnum):
    """What runs a layer. Each is equal to its name in settings, logs and profiles."""

    W4A8 = "w4a8"
    W4A16 = "w4a16"
    FP8_COMPUTE = "fp8-compute"
    STOCK = "stock"
    ADAPTIVE = "adaptive"

    __repr__ = str.__repr__


AUTO = "auto"
FP8, EXACT = "fp8", "exact"
TRITON_BACKENDS = (Backend.W4A8, Backend.W4A16, Backend.ADAPTIVE)
"""Those that run the plugin's own kernels."""
OWN_BACKENDS = (*TRITON_BACKENDS, Backend.FP8_COMPUTE)
BACKENDS = (AUTO, *Backend)
STOCK_NVFP4_KERNELS = ("marlin", "cutlass", "emulation", "flashinfer-cutlass", "flashinfer-cudnn", "flashinfer-trtllm")
"""What vLLM 0.20 took in VLLM_NVFP4_GEMM_BACKEND. They name a kernel for dense layers."""

CHOICES: dict[str, tuple[str, ...]] = {
    BACKEND: BACKENDS,
    NVFP4_BACKEND: BACKENDS + STOCK_NVFP4_KERNELS,
    DRY_RUN: tuple(NAMED_GPUS),
    DRY_RUN_KERNELS: ("interpreter", "reference", "emulator"),
    SELF_CHECK: ("on", "strict", "off", "1", "0"),
    PRECISION: (FP8, EXACT),
    MEASURE: ("on", "off", "1", "0"),
    AITER_TABLES: ("predicted", "all", "measured", "off"),
}
OVERLAYS = ("v4-indexer-fnuz", "modelopt-fp8-fnuz", "nvfp4-global-scales")
PATHS = (RECEIPT, DATA_DIR)
VARIABLES = (*CHOICES, DISABLED_OVERLAYS, *PATHS)

LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
"""Keeps a vLLM that we start from reporting usage or probing for its own address."""


def normalize(value: str) -> str:
    return value.strip().lower().replace("_", "-")


def read_variable(name: str, environ: Mapping[str, str] = os.environ) -> str | None:
    value = normalize(environ.get(name, ""))
    if value and value not in CHOICES[name]:
        raise PluginError(f"{name}={environ[name]!r} is not valid. Use one of: {', '.join(CHOICES[name])}.")
    return value or None


def _read_overlays(environ: Mapping[str, str]) -> frozenset[str]:
    names = frozenset(filter(None, map(normalize, environ.get(DISABLED_OVERLAYS, "").split(","))))
    if not names <= {*OVERLAYS, "all"}:
        valid = f"Use all, or some of these with commas between: {', '.join(OVERLAYS)}"
        raise PluginError(f"{DISABLED_OVERLAYS}={environ[DISABLED_OVERLAYS]!r} is not valid. {valid}.")
    return frozenset(OVERLAYS) if "all" in names else names


def _read_dry_run_kernels(environ: Mapping[str, str]) -> str:
    kernels, gpu = read_variable(DRY_RUN_KERNELS, environ), read_variable(DRY_RUN, environ)
    if kernels == "emulator" and gpu and not NAMED_GPUS[gpu].arch.is_amd:
        amd = ", ".join(name for name, other in NAMED_GPUS.items() if other.arch.is_amd)
        raise PluginError(f"The emulator runs only AMD machine code, not an {gpu}'s. Set {DRY_RUN} to one of: {amd}.")
    return kernels or Settings.dry_run_kernels


def _read_path(name: str, environ: Mapping[str, str]) -> Path | None:
    value = environ.get(name, "").strip()
    return expand_home(value) if value else None


def _in_home(name: str) -> Path:
    """As vLLM does it. pathlib would raise in a container whose user has no home."""
    return Path(os.path.expanduser("~"), name)


def data_folder(environ: Mapping[str, str] = os.environ) -> Path:
    """Holds tuning profiles and imported tables. It is no cache: they take GPU time to make."""
    shared = _read_path("XDG_DATA_HOME", environ) or _in_home(".local/share")
    return _read_path(DATA_DIR, environ) or shared / "vllm-kimi"


def cache_folder(environ: Mapping[str, str] = os.environ) -> Path:
    caches = _read_path("XDG_CACHE_HOME", environ) or _in_home(".cache")
    return (_read_path("VLLM_CACHE_ROOT", environ) or caches / "vllm") / "kimi"


def dry_run_requested() -> bool:
    """True for a mistyped GPU too, so that vLLM starts far enough to report it."""
    return bool(normalize(os.environ.get(DRY_RUN, "")))


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    nvfp4_backend: str | None = None
    dry_run: str | None = None
    dry_run_kernels: str = "interpreter"
    self_check: bool = True
    aiter_tables: str = "predicted"
    disabled_overlays: frozenset[str] = frozenset()
    receipt: Path | None = None
    precision: str = FP8
    measure: bool = True
    strict_self_check: bool = False
    """Start-up stops where `auto` would fall back."""

    @property
    def names_a_backend(self) -> bool:
        """Return whether the user has named one of the plugin's own backends."""
        return bool({self.backend, self.nvfp4_backend} & set(OWN_BACKENDS))

    def request_for(self, number_format: str) -> tuple[str, str]:
        """Return the variable that governs layers of a format, and its value."""
        if number_format == "nvfp4" and self.nvfp4_backend:
            return NVFP4_BACKEND, self.nvfp4_backend
        return BACKEND, self.backend


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    return Settings(
        backend=read_variable(BACKEND, environ) or Settings.backend,
        nvfp4_backend=read_variable(NVFP4_BACKEND, environ),
        dry_run=read_variable(DRY_RUN, environ),
        dry_run_kernels=_read_dry_run_kernels(environ),
        self_check=read_variable(SELF_CHECK, environ) not in ("off", "0"),
        aiter_tables=read_variable(AITER_TABLES, environ) or Settings.aiter_tables,
        disabled_overlays=_read_overlays(environ),
        receipt=_read_path(RECEIPT, environ),
        precision=read_variable(PRECISION, environ) or Settings.precision,
        measure=read_variable(MEASURE, environ) not in ("off", "0"),
        strict_self_check=read_variable(SELF_CHECK, environ) == "strict",
    )
