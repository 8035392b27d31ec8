"""Read back from an engine's gauges where the adaptive backend starts to use FP8."""

from collections.abc import Iterable

from vllm_kimi_plugin.selection.gauges import Gauges
from vllm_kimi_plugin.settings import Backend


def fp8_switches(workers: Iterable[Gauges]) -> dict[str, int]:
    """For each kind of layer on `adaptive`, the number of tokens in a batch from which it is read as FP8."""
    switches: dict[str, int] = {}
    for gauges in workers:
        for sample in gauges.get("fp8_from_tokens", []):
            if sample["backend"] == Backend.ADAPTIVE:
                first = int(sample["value"])
                switches[sample["kind"]] = max(first, switches.get(sample["kind"], first))
    return switches
