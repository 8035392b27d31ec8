"""The report as tables, for the terminal and the page alike. None holds a model's output."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm_kimi_plugin.tools.compare.command import BASELINE, PLUGIN, SIDES
from vllm_kimi_plugin.tools.compare.load import IMAGE_SIDE, TURNS
from vllm_kimi_plugin.tools.compare.record import SERVER
from vllm_kimi_plugin.tools.compare.report import PROBES, CompareReport
from vllm_kimi_plugin.tools.compare.steps import ACCURACY, AGENTS, IMAGES, TEXT
from vllm_kimi_plugin.tools.numbers import NONE, number

_LOADS = {TEXT: "Text", AGENTS: "Agents", IMAGES: f"Text and a {IMAGE_SIDE} x {IMAGE_SIDE} image"}
_COLUMNS = {
    "output_throughput": "Output tokens/s",
    "median_ttft_ms": "Median TTFT, ms",
    "p99_ttft_ms": "P99 TTFT, ms",
    "median_tpot_ms": "Median TPOT, ms",
    "p99_tpot_ms": "P99 TPOT, ms",
    "failed": "Failed",
}


class ReportTable(NamedTuple):
    """A table of the report, for the terminal and for the page."""

    title: str
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    load: str | None = None
    """The kind of load that it shows, if any."""


def _load_table(report: CompareReport, kind: str) -> ReportTable:
    sides = [{row["users"]: row for row in report[side].get(kind, ())} for side in SIDES]
    rows = []
    for users in sorted({*sides[0], *sides[1]}):
        before, after = (side.get(users, {}) for side in sides)
        has_both = after and before.get("output_throughput")
        ratio = f"{after['output_throughput'] / before['output_throughput']:.2f}" if has_both else NONE
        for side, row, speed_up in ((BASELINE, before, ""), (PLUGIN, after, ratio)):
            rows.append((number(users), side, speed_up, *(number(row.get(key)) for key in _COLUMNS)))
    lengths = "{input_len:,} tokens in, {output_len:,} out".format(**report["lengths"])
    if kind == AGENTS:
        lengths = (
            f"{TURNS} turns each on a context of {report['lengths'].get('cached_len', 0):,} tokens, with {lengths}"
        )
    warning = " (dry run: the times mean nothing)" if report["setup"]["dry_run"] else ""
    return ReportTable(
        f"{_LOADS[kind]}, {lengths}{warning}", ("Users", "Side", "Speed-up", *_COLUMNS.values()), rows, kind
    )


def _capacity_table(report: CompareReport) -> ReportTable:
    def saturates(side: dict[str, Any], kind: str) -> str:
        if not side.get(kind):
            return NONE
        users = side["saturates_at"][kind]
        return number(users) if users else f"not below {number(side[kind][-1]['users'])}"

    sides = [report[side] for side in SIDES]
    facts = {"KV cache, tokens": "kv_cache_tokens", "Longest request, tokens": "max_model_len"}
    rows = [(title, *(number((side[SERVER] or {}).get(key)) for side in sides)) for title, key in facts.items()]
    for kind in (kind for kind in _LOADS if any(side.get(kind) for side in sides)):
        rows.append((f"Users at saturation, {kind}", *(saturates(side, kind) for side in sides)))
    return ReportTable("Capacity", ("", "Baseline", "Plugin"), rows)


def _accuracy_table(report: CompareReport) -> ReportTable:
    def row_of(title: str, counts: list[dict[str, int] | None], ratios: Sequence[float] = ()) -> tuple[str, ...]:
        shares = (f"{one['right'] / one['total']:.1%}" if one else NONE for one in counts)
        changes = [f"{ratio - 1:+.1%}" for ratio in ratios] or [NONE] * 3
        return title, number(max(one["total"] for one in counts if one)), *shares, *changes

    rows = []
    for row in report[ACCURACY]:
        ratios = [row["recovery"], *row["recovery_interval"]] if row["recovery_interval"] else []
        rows.append(row_of(row["metric"], [row[side] for side in SIDES], ratios))
    for kind, title in PROBES.items():
        marks = [[answer["right"] for answer in report[side][kind]] for side in SIDES]
        if any(marks):
            rows.append(row_of(title, [{"right": sum(each), "total": len(each)} if each else None for each in marks]))
    return ReportTable("Accuracy", ("", "Questions", "Baseline", "Plugin", "Change", "95% interval from", "to"), rows)


def _choices_table(report: CompareReport) -> ReportTable:
    rows = [
        (side, one["kind"], one["format"], one["backend"], one["kernel"], one["why"])
        for side in SIDES
        for one in (report[side][SERVER] or {}).get("gauges", {}).get("choice", ())
    ]
    return ReportTable("What ran", ("Side", "Layers", "Format", "Backend", "Kernel", "Why"), rows)


def _problems(report: CompareReport, side: str) -> Iterator[tuple[str, str, str]]:
    """The step, what became of it, and why."""
    results = report[side]
    yield from ((name, "FAILED", cause) for name, cause in results["failed"].items())
    for kind in _LOADS:
        for row in results.get(kind, ()):
            for cause, count in row["errors"].items():
                yield f"{kind} x {row['users']}", f"{count:,} FAILED", cause
    yield from ((name, "not reached", "") for name in results["not_reached"])


def _problems_table(report: CompareReport) -> ReportTable:
    rows = []
    for side in SIDES:
        names: dict[tuple[str, str], list[str]] = {}
        for name, outcome, cause in _problems(report, side):
            names.setdefault((outcome, " ".join(cause.split())), []).append(name)
        for (outcome, cause), (first, *others) in names.items():
            rows.append((side, f"{first} and {len(others)} more" if others else first, outcome, cause))
    return ReportTable("Not measured", ("Side", "Step", "Outcome", "Why"), rows)


def _setup_table(report: CompareReport) -> ReportTable:
    setup = report["setup"]
    rows: list[tuple[str, ...]] = [("GPU", setup["gpu"])]
    rows.append(("Versions", ", ".join(f"{name} {version}" for name, version in setup["versions"].items())))
    for side in (BASELINE, PLUGIN):
        variables = [f"{name}={value}" for name, value in setup[side]["variables"].items()]
        rows.append((side.capitalize(), " ".join([*variables, setup[side]["command"]])))
    return ReportTable("Setup", (), rows)


def skipped_line(report: CompareReport) -> str | None:
    """Return one line with each kind of step that did not apply, and why. A side is named only if the other ran it."""
    kinds: dict[str, dict[str, str]] = {}
    for side in SIDES:
        for name, cause in report[side]["skipped"].items():
            kinds.setdefault(re.sub(r" [\d+]+ x \d+$", "", name), {})[side] = " ".join(cause.split()).rstrip(".")
    entries = [
        f"{kind}{'' if len(causes) > 1 else f' on the {side}'} ({cause})"
        for kind, causes in kinds.items()
        for side, cause in [*causes.items()][:1]
    ]
    return f"Skipped: {'; '.join(entries)}." if entries else None


def make_tables(report: CompareReport) -> list[ReportTable]:
    """Return the report's tables in the order in which they are shown."""
    tables = [_load_table(report, kind) for kind in _LOADS]
    tables += [_capacity_table(report), _accuracy_table(report), _choices_table(report), _problems_table(report)]
    return [table for table in (*tables, _setup_table(report)) if table.rows]
