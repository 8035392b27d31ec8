"""What is measured on each side, and in which order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from vllm_kimi_plugin.tools.compare.accuracy import measure_accuracy
from vllm_kimi_plugin.tools.compare.load import Load, measure_load
from vllm_kimi_plugin.tools.compare.probes import measure_recall, measure_tools
from vllm_kimi_plugin.tools.compare.session import Result, Session

TEXT, IMAGES, ACCURACY, RECALL, TOOLS = "text", "images", "accuracy", "recall", "tools"
AGENTS = "agents"
LOADS = TEXT, AGENTS, IMAGES
MOST_AGENTS = 64
"""Each takes a long prefill of its own, and room for it in the KV cache."""


class CompareStep(NamedTuple):
    """One measurement, which is taken on both sides."""

    kind: str
    name: str
    """Results are stored under it, so it holds every option that the step depends on."""
    measure: Callable[[Session], Result]


def plan_steps(
    users: Sequence[int], input_len: int, output_len: int, task: str | None, limit: int | None, cached_len: int = 0
) -> list[CompareStep]:
    """Return the steps of a comparison. The heaviest load comes last, since it may bring a server down."""
    steps = [CompareStep(RECALL, "recall", measure_recall), CompareStep(TOOLS, "tool calls", measure_tools)]
    if task:
        name = f"lm-eval {task}" + (f", first {limit}" if limit else "")
        steps.append(CompareStep(ACCURACY, name, partial(measure_accuracy, task, limit)))
    for count in sorted(set(users)):
        for kind in (TEXT, IMAGES):
            load = Load(count, input_len, output_len, images=kind == IMAGES)
            steps.append(CompareStep(kind, f"{kind} {input_len}+{output_len} x {count}", partial(measure_load, load)))
        if cached_len and (count <= MOST_AGENTS or count == min(users)):
            load, name = Load(count, input_len, output_len, False, cached_len), f"{cached_len}+{input_len}+{output_len}"
            steps.append(CompareStep(AGENTS, f"{AGENTS} {name} x {count}", partial(measure_load, load)))
    return steps
