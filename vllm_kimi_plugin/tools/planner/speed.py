"""How fast a replica could be, and how fast it is likely to be. Both are modelled, and neither is a measurement."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vllm_kimi_plugin.models.parts import Family
from vllm_kimi_plugin.tools.planner.layouts import nodes_for
from vllm_kimi_plugin.tools.planner.roofline import Limit, Roofline, TimeFloor, Workload

USABLE_TOKENS_PER_SECOND = 10
"""For one user. An answer that comes more slowly is hardly faster than people read."""
_LONGEST_FITTED = 36_000
_FITTED_FAMILIES = Family.KIMI_K2, Family.KIMI_K3, Family.DEEPSEEK_V4


class Efficiency(NamedTuple):
    """The shares of the peak rates that tuned servers reach, and the time that each layer adds to each step."""

    bandwidth: float
    arithmetic: float
    layer_seconds: float

    def shares(self, floors: Iterable[TimeFloor]) -> dict[Limit, float]:
        """Return the seconds that each kind of work takes."""
        seconds = dict.fromkeys(Limit, 0.0)
        for limit, moving, multiplying, layers in floors:
            seconds[limit] += max(moving / self.bandwidth, multiplying / self.arithmetic) + layers * self.layer_seconds
        return seconds

    def seconds(self, floors: Iterable[TimeFloor]) -> float:
        """Return the estimated time of this work."""
        return sum(self.shares(floors).values())


class Calibration(NamedTuple):
    """What `benchmarks/speed_fit.py` finds for one vendor. A test holds these figures to it."""

    efficiency: Efficiency
    error: tuple[float, float]
    """The least and the most of estimated over published speed, where a point's source was left out of the fit."""
    gpus: tuple[str, ...]
    most_users: int
    """This and the last are those of the points."""


AMD = Calibration(Efficiency(0.9, 0.175, 220e-6), (0.75, 1.53), ("mi300x", "mi325x", "mi355x"), 128)
NVIDIA = Calibration(Efficiency(1.0, 0.15, 100e-6), (0.4, 1.25), ("h200",), 252)


def ceiling_seconds(floors: Iterable[TimeFloor]) -> float:
    """Return the time at the peak rates, with launches and communication hidden entirely."""
    return Efficiency(1, 1, 0).seconds(floor for floor in floors if floor.limit != Limit.COMMUNICATION)


class Replica(NamedTuple):
    """One replica under a workload. Requests beyond its `capacity` wait for a place."""

    roofline: Roofline
    gpu_name: str
    calibration: Calibration
    workload: Workload
    capacity: int
    generic_kernel: str | None = None
    """vLLM's kernel for the experts, if it is only a fallback. The estimate does not hold for such a one."""

    def per_user(self, users: int) -> float:
        """Return the output tokens a second that each of so many users is estimated to get."""
        running = min(users, self.capacity)
        floors, _ = self.roofline.round_of_requests(self.workload, running)
        return running * self.workload.output_len / self.calibration.efficiency.seconds(floors) / users

    def most_users(self, tokens_per_second: float, limit: int) -> int:
        """Return how many users, up to the limit, are each estimated to get this speed."""
        return bisect_left(range(1, limit + 1), True, key=lambda users: self.per_user(users) < tokens_per_second)

    def _extrapolations(self, running: int) -> Iterator[str]:
        layout, sizer, fitted = self.roofline.layout, self.roofline.sizer, self.calibration
        facts = {
            f"the {self.gpu_name}": self.gpu_name not in fitted.gpus,
            "a draft, whose gain is left out": sizer.with_drafts,
            "this model": sizer.model.family not in _FITTED_FAMILIES,
            f"requests of over {_LONGEST_FITTED:,} tokens": self.workload.length > _LONGEST_FITTED,
            "a cached prefix": self.workload.cached_len > 0,
            f"over {fitted.most_users} requests at once": running > fitted.most_users,
            "expert parallelism, whose speed the model overrates": layout.expert,
            "data parallelism": layout.data > 1,
            "pipeline stages": layout.pipeline > 1,
            "several nodes": nodes_for(layout) > 1,
            "an FP8 KV cache": self.roofline.value_bytes < 2 and sizer.model.family != Family.DEEPSEEK_V4,
            "--fp8-dense": bool(sizer.fp8_parents),
        }
        return (fact for fact, holds in facts.items() if holds)

    def report(self, users: int) -> dict[str, Any]:
        """Return the `speed` of `plan --json`. A user's speed counts the waits for a place and for the first token."""
        running, efficiency = min(users, self.capacity), self.calibration.efficiency
        whole, prompt = self.roofline.round_of_requests(self.workload, running)
        report: dict[str, Any] = {**self.workload._asdict(), "max_concurrency": users, "running_requests": running}
        for name, seconds in (("ceiling", ceiling_seconds), ("estimated", efficiency.seconds)):
            speed = running * self.workload.output_len / seconds(whole)
            report[f"{name}_tokens_per_second"] = speed
            report[f"{name}_tokens_per_second_per_user"] = speed / users
            report[f"{name}_seconds_to_first_token"] = seconds(prompt) + (users / running - 1) * seconds(whole)
        shares = Counter(efficiency.shares(whole))
        return report | {
            "limited_by": shares.most_common(1)[0][0].value,
            "time_shares": {limit.value: round(seconds / shares.total(), 3) for limit, seconds in shares.items()},
            "estimate_over_published": list(self.calibration.error),
            "generic_kernel": self.generic_kernel,
            "extrapolates_to": list(self._extrapolations(running)),
        }
