"""The gauges in which a running server says what it chose, and how to read them back."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm_kimi_plugin.settings import Backend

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
    "fallback": Definition(_CHOICE, "1 if a better choice failed its self-check, or vLLM refused it."),
    "measured_speedup": Definition(_CHOICE, "The speed of the chosen kernel over that of vLLM's own choice."),
    "self_check_error": Definition(
        ("kind", "format", "backend"), "The largest relative error against the reference at start-up."
    ),
    "fp8_from_tokens": Definition(("kind", "format", "backend"), "The smallest batch that `adaptive` reads as FP8."),
    "exact_layers": Definition(("kind", "format", "backend"), "Layers that stay exact, as FP8 would distort them."),
    "overlay": Definition(("name", "target", "state"), "1 if the overlay is applied."),
}


def samples_of(exposition: str, name_starts: str) -> Gauges:
    """From the text of a `/metrics` page."""
    from prometheus_client.parser import text_string_to_metric_families

    return {
        family.name.removeprefix(name_starts): [{**one.labels, "value": one.value} for one in family.samples]
        for family in text_string_to_metric_families(exposition)
        if family.name.startswith(name_starts) and family.samples
    }


def choices_in(gauges: Gauges) -> list[dict[str, str]]:
    """Each worker's."""
    return [{label: sample[label] for label in _CHOICE} for sample in gauges.get("choice", [])]


def merge_workers(gauges: Gauges) -> Gauges:
    """One sample for all the workers that agree, with their number as `workers`. Errors differ, so the largest."""
    merged: Gauges = {}
    for name in filter(gauges.__contains__, DEFINITIONS):
        groups: dict[tuple[object, ...], dict[str, Any]] = {}
        for sample in gauges[name]:
            labels = {label: sample.get(label, "") for label in DEFINITIONS[name].labels}
            key = (*labels.values(), name == "self_check_error" or sample["value"])
            group = groups.setdefault(key, {**labels, "value": sample["value"], "workers": 0})
            group.update(value=max(group["value"], sample["value"]), workers=group["workers"] + 1)
        merged[name] = list(groups.values())
    return merged


def fp8_switches(workers: Iterable[Gauges]) -> dict[str, int]:
    """For each kind of layer on `adaptive`, the number of tokens in a batch from which it is read as FP8."""
    switches: dict[str, int] = {}
    for gauges in workers:
        for sample in gauges.get("fp8_from_tokens", []):
            if sample["backend"] == Backend.ADAPTIVE:
                first = int(sample["value"])
                switches[sample["kind"]] = max(first, switches.get(sample["kind"], first))
    return switches
