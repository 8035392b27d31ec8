"""Read back the gauges in which a server says what it chose."""

from collections.abc import Iterable
from typing import Any

from vllm_kimi_plugin.selection.gauges import DEFINITIONS, Gauges
from vllm_kimi_plugin.settings import Backend


def samples_of(exposition: str, name_starts: str) -> Gauges:
    """Return the gauges with that prefix from the text of a `/metrics` page."""
    from prometheus_client.parser import text_string_to_metric_families

    return {
        family.name.removeprefix(name_starts): [{**one.labels, "value": one.value} for one in family.samples]
        for family in text_string_to_metric_families(exposition)
        if family.name.startswith(name_starts) and family.samples
    }


def choices_in(gauges: Gauges) -> list[dict[str, str]]:
    """Return the labels of each worker's choices."""
    return [{label: sample[label] for label in DEFINITIONS["choice"].labels} for sample in gauges.get("choice", [])]


def merge_workers(gauges: Gauges) -> Gauges:
    """Merge the samples of workers that agree, and count them as `workers`. Of the errors, keep the largest."""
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
    """Return, for each kind of layer on `adaptive`, the smallest batch that is read as FP8."""
    switches: dict[str, int] = {}
    for gauges in workers:
        for sample in gauges.get("fp8_from_tokens", []):
            if sample["backend"] == Backend.ADAPTIVE:
                switches[sample["kind"]] = max(int(sample["value"]), switches.get(sample["kind"], 0))
    return switches
