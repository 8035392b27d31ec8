"""The report as tables, for the terminal and the page alike. None holds a model's output."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm_kimi_plugin.tools.compare.command import BASELINE, PLUGIN, SIDES
from vllm_kimi_plugin.tools.compare.load import IMAGE_SIDE
from vllm_kimi_plugin.tools.compare.record import SERVER
from vllm_kimi_plugin.tools.compare.report import PROBES, CompareReport
from vllm_kimi_plugin.tools.compare.steps import ACCURACY, IMAGES, TEXT

_NONE = "-"
_LOADS = {TEXT: "Text", IMAGES: f"Text and a {IMAGE_SIDE} x {IMAGE_SIDE} image"}
_COLUMNS = {
    "output_throughput": "Output tokens/s",
    "median_ttft_ms": "First token, ms",
    "p99_ttft_ms": "p99",
    "median_tpot_ms": "Per token, ms",
    "p99_tpot_ms": "p99",
    "failed": "Failed",
}


class ReportTable(NamedTuple):
    """A table of the report, for the terminal and for the page."""

    title: str
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    load: str | None = None
    """The kind of load that it shows, if any."""


def number(value: float | None) -> str:
    if value is None:
        return _NONE
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"


def _load_table(report: CompareReport, kind: str) -> ReportTable:
    sides = [{row["users"]: row for row in report[side][kind]} for side in SIDES]
    rows = []
    for users in sorted({*sides[0], *sides[1]}):
        before, after = (side.get(users, {}) for side in sides)
        cells = [f"{number(before.get(key))} / {number(after.get(key))}" for key in _COLUMNS]
        has_both = after and before.get("output_throughput")
        ratio = f"{after['output_throughput'] / before['output_throughput']:.2f}" if has_both else _NONE
        rows.append((number(users), ratio, *cells))
    lengths = "{input_len:,} tokens in, {output_len:,} out".format(**report["lengths"])
    warning = " (dry run: the times mean nothing)" if report["setup"]["dry_run"] else ""
    title = f"{_LOADS[kind]}, {lengths}: baseline / plugin{warning}"
    return ReportTable(title, ("Users", "Speed-up", *_COLUMNS.values()), rows, kind)


def _capacity_table(report: CompareReport) -> ReportTable:
    def saturates(side: dict[str, Any], kind: str) -> str:
        if not side[kind]:
            return _NONE
        users = side["saturates_at"][kind]
        return number(users) if users else f"not below {number(side[kind][-1]['users'])}"

    sides = [report[side] for side in SIDES]
    facts = {"KV cache, tokens": "kv_cache_tokens", "Longest request, tokens": "max_model_len"}
    rows = [(title, *(number((side[SERVER] or {}).get(key)) for side in sides)) for title, key in facts.items()]
    for kind in (kind for kind in _LOADS if any(side[kind] for side in sides)):
        rows.append((f"Users at saturation, {kind}", *(saturates(side, kind) for side in sides)))
    return ReportTable("Capacity", ("", "Baseline", "Plugin"), rows)


def _accuracy_table(report: CompareReport) -> ReportTable:
    def share(right: int, total: int) -> str:
        return f"{right / total:.1%} ({right:,} of {total:,})" if total else _NONE

    rows: list[tuple[str, ...]] = []
    for row in report[ACCURACY]:
        interval = row["recovery_interval"]
        recovery = "{:.1%} ({:.1%} to {:.1%})".format(row["recovery"], *interval) if interval else _NONE
        rows.append((row["metric"], *(share(**row[side]) if row[side] else _NONE for side in SIDES), recovery))
    for kind, title in PROBES.items():
        marks = [[answer["right"] for answer in report[side][kind]] for side in SIDES]
        if any(marks):
            rows.append((title, *(share(sum(each), len(each)) for each in marks), _NONE))
    return ReportTable("Accuracy", ("", "Baseline", "Plugin", "Recovery (95% interval)"), rows)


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
        for row in results[kind]:
            for cause, count in row["errors"].items():
                yield f"{kind} x {row['users']}", f"{count:,} FAILED", cause
    yield from ((name, "skipped", cause) for name, cause in results["skipped"].items())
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


def make_tables(report: CompareReport) -> list[ReportTable]:
    """Return the report's tables in the order in which they are shown."""
    tables = [_load_table(report, kind) for kind in _LOADS]
    tables += [_capacity_table(report), _accuracy_table(report), _choices_table(report), _problems_table(report)]
    return [table for table in (*tables, _setup_table(report)) if table.rows]
