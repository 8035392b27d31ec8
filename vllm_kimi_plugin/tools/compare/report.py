"""From the steps' results to the report: both sides' figures, and what follows from them."""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm_kimi_plugin.tools.compare.command import BASELINE, PLUGIN, SIDES
from vllm_kimi_plugin.tools.compare.record import ERROR, SERVER, SKIPPED, SavedResults
from vllm_kimi_plugin.tools.compare.run import START, kernels_of
from vllm_kimi_plugin.tools.compare.session import Result
from vllm_kimi_plugin.tools.compare.statistics import recovery, saturation
from vllm_kimi_plugin.tools.compare.steps import ACCURACY, LOADS, RECALL, TOOLS, CompareStep
from vllm_kimi_plugin.tools.compare.verdict import speed_findings, verdict_of

FORMAT_VERSION = 1
PROBES = {RECALL: "Facts recalled from long prompts", TOOLS: "Tool calls that parse"}
_EXAMPLES = 10

CompareReport = dict[str, Any]


def _measured(results: dict[str, Result], steps: Sequence[CompareStep], kind: str) -> list[Result]:
    found = (results.get(step.name) for step in steps if step.kind == kind)
    return [result for result in found if result and not {ERROR, SKIPPED} & set(result)]


def _side(results: dict[str, Result], steps: Sequence[CompareStep]) -> dict[str, Any]:
    side: dict[str, Any] = {SERVER: results.get(SERVER), "saturates_at": {}}
    for kind in LOADS:
        side[kind] = rows = _measured(results, steps, kind)
        side["saturates_at"][kind] = (
            saturation({row["users"]: row["output_throughput"] for row in rows}) if rows else None
        )
    for kind in PROBES:
        side[kind] = [answer for result in _measured(results, steps, kind) for answer in result["answers"]]
    names = [name for name in (START, *(step.name for step in steps)) if name in results]
    for outcome, key in ((ERROR, "failed"), (SKIPPED, "skipped")):
        side[key] = {name: results[name][outcome] for name in names if outcome in results[name]}
    side["not_reached"] = [step.name for step in steps if step.name not in results]
    return side


def _accuracy(record: SavedResults, steps: Sequence[CompareStep]) -> Iterator[dict[str, Any]]:
    results = {side: one for side in SIDES for one in _measured(record.results[side], steps, ACCURACY)}
    for metric in dict.fromkeys(metric for result in results.values() for metric in result["scores"]):
        scores = {side: result["scores"][metric] for side, result in results.items() if metric in result["scores"]}
        row: dict[str, Any] = {"metric": metric, **dict.fromkeys((*SIDES, "recovery", "recovery_interval"))}
        row |= {side: {"right": round(sum(each.values())), "total": len(each)} for side, each in scores.items()}
        row["examples"] = []
        if len(scores) == len(SIDES) and scores[BASELINE].keys() == scores[PLUGIN].keys():
            pairs = {question: (score, scores[PLUGIN][question]) for question, score in scores[BASELINE].items()}
            row["recovery"], row["recovery_interval"] = recovery(*zip(*pairs.values(), strict=True)) or (None, None)
            for question in [question for question, (one, other) in pairs.items() if one != other][:_EXAMPLES]:
                answers = {side: results[side]["answers"][question] for side in SIDES}
                marked = {side: {**answers[side], "right": bool(scores[side][question])} for side in SIDES}
                row["examples"].append({"question": question, **marked})
        yield row


def _gains(report: CompareReport) -> Iterator[str]:
    baseline, plugin = report[BASELINE], report[PLUGIN]
    yield from speed_findings(report)
    if baseline[SERVER] and plugin[SERVER]:
        if kernels_of(baseline[SERVER]) == kernels_of(plugin[SERVER]):
            yield "Both sides run the same kernels for the quantized layers."
        before, after = (side[SERVER]["kv_cache_tokens"] for side in (baseline, plugin))
        if before and after and not report["setup"]["dry_run"]:
            yield f"The plugin's KV cache holds {after / before:.2f} times the baseline's tokens."
    for row in report[ACCURACY]:
        if row["recovery"] is not None:
            yield "Recovery on {} is {:.1%} ({:.1%} to {:.1%}).".format(
                row["metric"], row["recovery"], *row["recovery_interval"]
            )


def _warnings(report: CompareReport) -> Iterator[str]:
    if report["setup"]["dry_run"]:
        yield (
            f"This is a dry run on a CPU, as {report['setup']['dry_run']}. Its times and KV capacity mean nothing, "
            "and its accuracy leaves out the rounding of vLLM's GPU kernels."
        )
    for name in SIDES:
        side = report[name]
        if START in side["failed"]:
            yield f"The {name}'s server could not be started or used."
        if lacking := len({*side["failed"], *side["not_reached"]} - {START}):
            yield f"The {name} lacks {lacking} of its results. Run the same command again to resume."
        if failed := sum(row["failed"] for kind in LOADS for row in side[kind]):
            yield f"The {name} failed {failed:,} of its requests."
        gauges = (side[SERVER] or {}).get("gauges", {})
        if any(one["value"] for one in gauges.get("fallback", ())):
            yield f"The {name} fell back from a better choice of kernel."
        if not all(one["value"] for one in gauges.get("active", ())):
            yield f"In the {name}'s server the plugin stepped aside."
    for row in report[ACCURACY]:
        if row["recovery"] is not None and row["recovery_interval"][1] < 1:
            yield f"The plugin is less accurate on {row['metric']}, by more than chance explains."
        elif row[BASELINE] and not row[BASELINE]["right"]:
            yield f"The baseline has no right answer on {row['metric']}, so there is no recovery."
    for kind, title in PROBES.items():
        before, after = ({one["question"]: one["right"] for one in report[side][kind]} for side in SIDES)
        if lost := sum(right and after.get(question) is False for question, right in before.items()):
            yield f"{title}: the plugin gets {lost} wrong that the baseline gets right."
        elif after and not any(after.values()):
            yield f"{title}: the plugin gets none right."


def make_report(record: SavedResults, steps: Sequence[CompareStep], notes: Sequence[str] = ()) -> CompareReport:
    """Return both sides' figures, with the findings and warnings that follow from them."""
    report: CompareReport = {"version": FORMAT_VERSION, "setup": record.setup, ACCURACY: list(_accuracy(record, steps))}
    report |= {side: _side(record.results[side], steps) for side in SIDES}
    complete = not any(report[side]["failed"] or report[side]["not_reached"] for side in SIDES)
    report |= {"complete": complete, "warnings": [*_warnings(report), *notes], "findings": list(_gains(report))}
    dates = [date for side in SIDES if (date := (report[side][SERVER] or {}).get("date"))]
    return {**report, "date": max(dates, default=None), "verdict": verdict_of(report)}
