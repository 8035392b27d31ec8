"""Whether the plugin helped, in one sentence: how much faster, at what cost in accuracy, and saving how many GPUs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm_kimi_plugin.tools.compare.command import BASELINE, PLUGIN, SIDES
from vllm_kimi_plugin.tools.compare.record import SERVER
from vllm_kimi_plugin.tools.compare.steps import ACCURACY, AGENTS, IMAGES, LOADS, TEXT
from vllm_kimi_plugin.tools.numbers import counted

FASTER, SLOWER, MIXED, CANNOT_TELL = "faster", "slower", "mixed", "cannot tell"
NOISE = 0.05
"""Each load runs once, so a smaller difference in throughput is taken for chance."""
_TOLERATED_FAILURES = 0.01


class Level(NamedTuple):
    """A load that both sides served with hardly a failed request, with their throughputs."""

    kind: str
    users: int
    baseline: float
    plugin: float

    @property
    def ratio(self) -> float:
        """Return the plugin's throughput as a multiple of the baseline's."""
        return self.plugin / self.baseline

    def __str__(self) -> str:
        users = counted(self.users, "agent" if self.kind == AGENTS else "user")
        return users + {TEXT: " of text", IMAGES: " with images", AGENTS: ""}[self.kind]


def _counts(row: dict[str, Any]) -> bool:
    return bool(row["failed"] <= _TOLERATED_FAILURES * row["completed"])


def _levels(report: dict[str, Any]) -> list[Level]:
    levels = []
    for kind in () if report["setup"]["dry_run"] else LOADS:
        before, after = (
            {row["users"]: row["output_throughput"] for row in report[side].get(kind, ()) if _counts(row)}
            for side in SIDES
        )
        levels += [
            Level(kind, users, before[users], after[users]) for users in before if before[users] and after.get(users)
        ]
    return levels


def _differs(ratio: float) -> bool:
    return abs(ratio - 1) > NOISE


def _gpus(side: dict[str, Any]) -> int | None:
    """Each worker has one GPU, and one sample of this gauge."""
    samples = (side[SERVER] or {}).get("gauges", {}).get("active", ())
    return sum(sample.get("workers", 1) for sample in samples) or None


def _accuracy(report: dict[str, Any]) -> tuple[dict[str, Any] | None, str]:
    """Return the change on the metric where the plugin does worst, and a clause that says it."""
    rows = [row for row in report[ACCURACY] if row["recovery"] is not None]
    if not rows:
        return None, "accuracy was not compared"
    row = min(rows, key=lambda row: row["recovery_interval"][1])
    change, low, high = (ratio - 1 for ratio in (row["recovery"], *row["recovery_interval"]))
    how = "FALLS" if high < 0 else "rises" if low > 0 else "is the same within chance"
    words = f"accuracy {how} ({change:+.1%} right answers on {row['metric']}, 95% interval {low:+.1%} to {high:+.1%})"
    return {"metric": row["metric"], "change": change, "interval": [low, high]}, words


def _why_no_speed(report: dict[str, Any]) -> str:
    if report["setup"]["dry_run"]:
        return "a dry run's times mean nothing"
    if down := [side for side in SIDES if not report[side][SERVER]]:
        return "neither server ran" if down[1:] else f"the {down[0]}'s server did not run"
    return "no load ran on both sides without failing requests"


def _lost_peak(report: dict[str, Any], kind: str, levels: list[Level]) -> str | None:
    """Say why these loads, which are all of that kind, do not hold both sides' peaks, if they do not."""
    for side in (side for side in SIDES if report[side].get(kind)):
        best = max(report[side][kind], key=lambda row: row["output_throughput"])
        if not levels or _differs(best["output_throughput"] / max(getattr(level, side) for level in levels)):
            served = {name: {row["users"] for row in report[name].get(kind, ()) if _counts(row)} for name in SIDES}
            lacking = " and the ".join(name for name in SIDES if best["users"] not in served[name])
            load = Level(kind, best["users"], 0, 0)
            return f"the {side} peaks at {load}, where the {lacking} failed requests or did not run"
    return None


def _peak_ratio(levels: list[Level]) -> float:
    return max(level.plugin for level in levels) / max(level.baseline for level in levels)


def speed_findings(report: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence for each kind of load whose peak both sides served. It counts the same runs as the verdict."""
    for kind in LOADS:
        alike = [level for level in _levels(report) if level.kind == kind]
        if alike and not _lost_peak(report, kind, alike):
            worst = min(alike, key=lambda level: level.ratio)
            yield (
                f"With {kind}, the plugin's peak throughput is {_peak_ratio(alike):.2f} times the baseline's. "
                f"It does worst at {counted(worst.users, 'user')}: {worst.ratio:.2f} times."
            )


def _saving(saved: float, gpus: int | None) -> str:
    if not _differs(1 / (1 - saved)):
        return "no GPUs are saved"
    share = f"the same throughput takes {abs(saved):.0%} {'fewer' if saved > 0 else 'more'} GPUs"
    return share + (f" ({gpus} with it do the work of {gpus / (1 - saved):.3g} without)" if gpus else "")


def _range_of(levels: list[Level]) -> str | None:
    if len({round(level.ratio, 2) for level in levels}) < 2:
        return f"It is {levels[0].ratio:.2f} times as fast at every load that both sides served." if levels else None
    worst, best = (pick(levels, key=lambda level: level.ratio) for pick in (min, max))
    return (
        f"Load by load, it ranges from {worst.ratio:.2f} times as fast at {worst} to {best.ratio:.2f} times at {best}."
    )


def verdict_of(report: dict[str, Any]) -> dict[str, Any]:
    """Return the report's `verdict`. It goes by the peak throughput, since that sets the size of a fleet."""
    accuracy, accuracy_words = _accuracy(report)
    verdict: dict[str, Any] = {"outcome": CANNOT_TELL, "accuracy": accuracy}
    verdict |= dict.fromkeys(("speed_up", "load", "gpus_saved"))
    levels = _levels(report)
    kind = next((kind for kind in LOADS if any(report[side].get(kind) for side in SIDES)), TEXT)
    alike, detail = [level for level in levels if level.kind == kind], _range_of(levels)
    if cause := _lost_peak(report, kind, alike) if levels else _why_no_speed(report):
        sentence = f"These runs cannot tell whether the plugin is faster, since {cause}; {accuracy_words}."
        return {**verdict, "sentence": sentence, "detail": detail}

    peak = max(alike, key=lambda level: level.plugin)
    ratio, gpus = _peak_ratio(alike), [_gpus(report[side]) for side in (BASELINE, PLUGIN)]
    saved = 1 - (gpus[1] / gpus[0] if gpus[0] and gpus[1] else 1) / ratio
    verdict |= {"speed_up": ratio, "load": {"kind": peak.kind, "users": peak.users}, "gpus_saved": saved}
    measured = f"peak throughput is {ratio:.2f} times the baseline's, at {peak}"
    if _differs(ratio):
        verdict["outcome"] = FASTER if ratio > 1 else SLOWER
        opening = f"The plugin is {verdict['outcome']}: its {measured}"
    elif any(_differs(level.ratio) for level in levels):
        verdict["outcome"] = MIXED
        opening = f"The plugin changes the speed only at some loads: its {measured}, which is within noise"
    else:
        opening = f"These runs cannot tell the two apart in speed: the plugin's {measured}, which is within noise"
    sentence = f"{opening}; {accuracy_words}; and {_saving(saved, gpus[1])}."
    return {**verdict, "sentence": sentence, "detail": detail}
