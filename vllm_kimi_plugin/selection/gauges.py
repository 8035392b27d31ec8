"""The gauges in which a running server says what it chose."""

from typing import Any, NamedTuple

PREFIX = "vllm_kimi_"
WORKER_LABELS = ("model_name", "engine", "rank")
"""Every gauge has these too. The first two are as in vLLM's own."""

Gauges = dict[str, list[dict[str, Any]]]
"""By name without the prefix: each sample's labels, and its `value`."""


class Definition(NamedTuple):
    labels: tuple[str, ...]
    meaning: str


_CHOICE = ("kind", "format", "backend", "kernel", "why")
DEFINITIONS = {
    "active": Definition(("version", "dry_run"), "1, or 0 if the plugin stepped aside."),
    "choice": Definition(_CHOICE, "1 for what runs a kind of layer."),
    "fallback": Definition(_CHOICE, "1 if a better choice failed its self-check, was refused, or was ruled out."),
    "measured_speedup": Definition(_CHOICE, "The speed of the chosen kernel over that of vLLM's own choice."),
    "self_check_error": Definition(
        ("kind", "format", "backend"), "The largest relative error against the reference at start-up."
    ),
    "fp8_from_tokens": Definition(("kind", "format", "backend"), "The smallest batch that `adaptive` reads as FP8."),
    "exact_layers": Definition(("kind", "format", "backend"), "Layers that stay exact, as FP8 would distort them."),
    "overlay": Definition(("name", "target", "state"), "1 if the overlay is applied."),
}
