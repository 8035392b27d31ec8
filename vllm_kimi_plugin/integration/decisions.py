"""What this process chose."""

import hashlib
import logging
from collections.abc import Mapping

from vllm_kimi_plugin.selection.choices import append_choice
from vllm_kimi_plugin.settings import Backend, read_settings

# Under vLLM's logger, for its handlers and format.
logger = logging.getLogger("vllm.kimi_plugin")

_lines: set[str] = set()
_kernels: set[str] = set()


def announce(kind: str, number_format: str, backend: str, kernel: str, reason: str) -> None:
    """Log a choice the first time that it is made. vLLM's `info_once` would log on one rank only."""
    line = f"{kind}: format={number_format} backend={backend} kernel={kernel} ({reason})"
    if line not in _lines:
        _lines.add(line)
        logger.info("vllm-kimi: %s", line)
        if path := read_settings().choices_file:
            choice = {"kind": kind, "format": number_format, "backend": backend, "kernel": kernel, "why": reason}
            append_choice(path, choice)


def warn_of_lost_groups(kind: str, number_format: str, backend: str, lost_by_layer: Mapping[str, int]) -> None:
    """Silent if the conversion lost none."""
    if total := sum(lost_by_layer.values()):
        worst = max(lost_by_layer, key=lost_by_layer.__getitem__)
        way_out = Backend.STOCK if number_format == "mxfp8" or backend == Backend.W4A16 else Backend.W4A16
        logger.warning(
            "vllm-kimi: converting %s from %s to %s lost %d groups of weights, %d of them in %s. They are too small "
            "beside their neighbours, and are now over 25%% off. VLLM_KIMI_BACKEND=%s keeps them.",
            kind, number_format, backend, total, lost_by_layer[worst], worst, way_out,
        )  # fmt: skip


def record_kernel(key: str) -> None:
    _kernels.add(key)


def fingerprint() -> str:
    return hashlib.sha256(repr((sorted(_lines), sorted(_kernels))).encode()).hexdigest()


def forget() -> None:
    _lines.clear()
    _kernels.clear()
