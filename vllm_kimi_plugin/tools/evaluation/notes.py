"""What a row of the report leaves out."""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm_kimi_plugin.settings import Backend
from vllm_kimi_plugin.tools.evaluation.windows import prompt_tokens, window_for_prompt


def stand_in_notes(rows: list[dict[str, Any]]) -> Iterator[str]:
    """For a dry run. The first row is the baseline's."""

    def on_stock(row: dict[str, Any]) -> set[tuple[str, str]]:
        return {(one["format"], one["kernel"]) for one in row["layers"] if one["backend"] == Backend.STOCK}

    for row in rows:
        if kernels := sorted({kernel for _, kernel in on_stock(row) - on_stock(rows[0])}):
            yield (
                f"The row of {row['backend']} leaves out the rounding of vLLM's kernels ({', '.join(kernels)}): they "
                "cannot run on a CPU, so exact arithmetic computed their layers. Measure it on a GPU."
            )


def short_prompt_notes(row: dict[str, Any], window: int, switches: Mapping[str, int]) -> Iterator[str]:
    """`switches` has the first token count that each kind of layer reads as FP8."""
    longest = min(window, row["tokens"] + 1)
    prompt = prompt_tokens(longest)
    unreached = {kind: first for kind, first in switches.items() if first > prompt}
    if not unreached:
        return
    needed = window_for_prompt(max(unreached.values()))
    kinds = " and ".join(f"{kind} (FP8 from {first} tokens)" for kind, first in unreached.items())
    columns = "The whole row" if longest < min(unreached.values()) else "The answer KL"
    advice = [f"--window {needed}"] if window < needed else []
    if row["tokens"] < needed - 1:
        advice.append(f"--tokens {needed - 1} or more, with a text that long")
    yield (
        f"{columns} of {row['backend']} leaves out FP8's rounding in {kinds}: a prompt of {prompt} tokens is too "
        f"short for adaptive to use FP8 there. Pass {' and '.join(advice)}."
    )
