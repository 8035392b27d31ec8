"""Report what the engine chose: in the log, in the gauges, and in the key of vLLM's compile cache."""

import hashlib
import logging
from collections.abc import Mapping

from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.selection.gauges import DEFINITIONS, Gauges
from vllm_kimi_plugin.settings import Backend


def _keep_largest(gauge: str, labels: tuple[str, ...], value: float) -> None:
    """Layers of several shapes may share their labels."""
    values, labels = state.gauges.setdefault(gauge, {}), tuple(map(str, labels))
    values[labels] = max(float(value), values.get(labels, 0.0))


def say_once(level: int, cause: str, line: str) -> None:
    """Log one line for a cause in each engine. vLLM's `info_once` would log on one rank only."""
    if cause not in state.log_lines:
        state.log_lines.add(cause)
        logger.log(level, "vllm-kimi: %s", line)


def announce(
    kind: str,
    number_format: str,
    backend: str,
    kernel: str,
    reason: str,
    *,
    fallback: bool = False,
    speedup: float | None = None,
    exact_tokens: int | None = None,
) -> None:
    """Log a choice the first time that it is made, and keep it for the gauges and the compile cache's key."""
    line = f"{kind}: format={number_format} backend={backend} kernel={kernel} ({reason})"
    say_once(logging.INFO, line, line)
    record_choice(kind, number_format, backend, kernel)
    for gauge, value in {"choice": 1, "fallback": fallback, "measured_speedup": speedup}.items():
        if value is not None:
            _keep_largest(gauge, (kind, number_format, backend, kernel, reason), value)
    if exact_tokens:
        _keep_largest("fp8_from_tokens", (kind, number_format, backend), exact_tokens + 1)


def record_self_check(kind: str, number_format: str, backend: str, error: float) -> None:
    _keep_largest("self_check_error", (kind, number_format, backend), error)


def announce_exact_layer(kind: str, number_format: str, backend: str, name: str, groups: int) -> None:
    """Warn that a layer stays exact. That keys the compile cache too, since a graph holds each dense layer's kernel."""
    logger.warning(
        "vllm-kimi: %s stays exact at every batch size, so its prefill is slower. FP8 would distort %d of its groups "
        "of weights, whose scales are over 1,000 times below their row's largest.",
        name, groups,
    )  # fmt: skip
    record_choice(name, "exact")
    counts, labels = state.gauges.setdefault("exact_layers", {}), (kind, number_format, str(backend))
    counts[labels] = counts.get(labels, 0.0) + 1


def gauges() -> Gauges:
    """Return this worker's gauges of its choices, with each sample's labels."""
    return {
        name: [dict(zip(DEFINITIONS[name].labels, labels, strict=True), value=value) for labels, value in each.items()]
        for name, each in state.gauges.items()
    }


def warn_of_lost_groups(kind: str, number_format: str, backend: str, lost_by_layer: Mapping[str, int]) -> None:
    """Warn of the groups of weights that a conversion lost, if it lost any."""
    if total := sum(lost_by_layer.values()):
        worst = max(lost_by_layer, key=lost_by_layer.__getitem__)
        # On AMD, the exact reader too loses INT4 groups that are far enough below their neighbours.
        is_beyond_us = number_format.startswith(("mxfp8", "int4")) or backend in (Backend.W4A16, Backend.ADAPTIVE)
        way_out = Backend.STOCK if is_beyond_us else Backend.W4A16
        logger.warning(
            "vllm-kimi: converting %s from %s to %s lost %d groups of weights, %d of them in %s. They are too small "
            "beside their neighbours, and are now over 25%% off. VLLM_KIMI_BACKEND=%s keeps them.",
            kind, number_format, backend, total, lost_by_layer[worst], worst, way_out,
        )  # fmt: skip


def record_choice(*facts: str) -> None:
    """Add something that a compiled graph depends on to the compile cache's key."""
    state.choices.add(tuple(map(str, facts)))


def fingerprint() -> str:
    """Return a hash of the engine's choices. The reasons for them do not count."""
    return hashlib.sha256(repr(sorted(state.choices)).encode()).hexdigest()
