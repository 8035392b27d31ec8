"""What this process chose."""

import hashlib
import logging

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


def record_kernel(key: str) -> None:
    _kernels.add(key)


def fingerprint() -> str:
    return hashlib.sha256(repr((sorted(_lines), sorted(_kernels))).encode()).hexdigest()


def forget() -> None:
    _lines.clear()
    _kernels.clear()
