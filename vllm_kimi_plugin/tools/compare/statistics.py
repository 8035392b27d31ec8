"""Where a server saturates, and how much of the baseline's accuracy is left."""

import math
from collections.abc import Mapping, Sequence

from vllm_kimi_plugin.tools.numbers import Z_95

SATURATED = 0.9


def saturation(throughput_by_users: Mapping[int, float]) -> int | None:
    """The fewest users that get nearly the peak throughput. None if it still grew at the last level."""
    enough = SATURATED * max(throughput_by_users.values())
    users = min(users for users, throughput in throughput_by_users.items() if throughput >= enough)
    return None if users == max(throughput_by_users) else users


def _wilson(right: int, total: int, z: float) -> tuple[float, float]:
    """Both ends, but for a factor that depends only on `total` and `z`."""
    centre, margin = right + z * z / 2, z * math.sqrt(right * (1 - right / total) + z * z / 4)
    return max(0.0, centre - margin), centre + margin


def recovery(baseline: Sequence[float], plugin: Sequence[float]) -> tuple[float, tuple[float, float]] | None:
    """The ratio of right answers to the same questions, and its 95% interval. None if the baseline has none.

    The interval combines the two Wilson intervals, narrowed by as much as the answers agree. Unlike a bootstrap's,
    it does not shrink to a point when a few questions all get the same marks.
    """
    before, after = round(sum(baseline)), round(sum(plugin))
    if not before:
        return None
    differing = sum(one != other for one, other in zip(baseline, plugin, strict=True))
    either = (before + after + differing) // 2
    together = math.sqrt((differing + 2) / ((before + 1) * (after + 1)))
    apart = sum(math.sqrt((1 - (right + 1) / (either + 2)) / (right + 1)) for right in (before, after))
    (low, high), (base_low, base_high) = (_wilson(right, either, Z_95 * together / apart) for right in (after, before))
    return after / before, (low / base_high, high / base_low)
