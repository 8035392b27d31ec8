"""The report as one HTML page that loads nothing and runs nothing."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.tools.compare import plots
from vllm_kimi_plugin.tools.compare.command import SIDES
from vllm_kimi_plugin.tools.compare.report import PROBES, CompareReport
from vllm_kimi_plugin.tools.compare.steps import ACCURACY
from vllm_kimi_plugin.tools.compare.tables import make_tables, skipped_line
from vllm_kimi_plugin.tools.compare.verdict import verdict_of

_PLOTTED = {
    "output_throughput": "Output tokens a second",
    "median_ttft_ms": "Median time to first token, ms",
    "median_tpot_ms": "Median time per token, ms",
}


def _plots(report: CompareReport, kind: str) -> Iterator[plots.Plot]:
    for key, title in _PLOTTED.items():
        yield plots.make_plot(
            title, {side: {row["users"]: row[key] for row in report[side].get(kind, ())} for side in SIDES}
        )


def _outputs(report: CompareReport) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Each row has a question, and the answer of each side that has one."""
    for kind, title in PROBES.items():
        rows: dict[str, dict[str, Any]] = {}
        for side in SIDES:
            for answer in report[side][kind]:
                rows.setdefault(answer["question"], {"question": answer["question"]})[side] = answer
        yield title, list(rows.values())
    for row in report[ACCURACY]:
        yield f"{row['metric']}: the first questions that only one side gets right", row["examples"]


def render_page(report: CompareReport) -> str:
    """Return the report as one page of HTML."""
    from jinja2 import Environment, StrictUndefined

    # Escaping is on for every value, so a model's output stays text.
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        report=report,
        verdict=verdict_of(report),
        skipped=skipped_line(report),
        sides=SIDES,
        frame=plots,
        tables=[(table, list(_plots(report, table.load)) if table.load else []) for table in make_tables(report)],
        outputs=[(title, rows) for title, rows in _outputs(report) if rows],
    )
    # JSON can carry half of a surrogate pair, and UTF-8 cannot.
    return page.encode(errors="replace").decode()
