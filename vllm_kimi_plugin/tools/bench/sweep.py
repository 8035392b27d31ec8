"""Run the cases of `bench` within a time limit, and resume an earlier run."""

import json
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.settings import Backend, data_folder
from vllm_kimi_plugin.storage import read_text, write_atomically
from vllm_kimi_plugin.tools.bench.benchmark import OUT_OF_TIME, benchmark
from vllm_kimi_plugin.tools.bench.peers import installed_source, open_peers
from vllm_kimi_plugin.tools.bench.workloads import MOE_WORKLOADS, formats_of
from vllm_kimi_plugin.tools.progress import progress
from vllm_kimi_plugin.tuning.profile import load_profile
from vllm_kimi_plugin.tuning.timing import clock as timing

_Case = tuple[str, str, str, int]


def _case(row: dict[str, Any]) -> _Case:
    return row["model"], row["format"], row["routing"], row["tokens"]


def _earlier_rows(path: Path | None, gpu: str) -> tuple[dict[_Case, dict[str, Any]], set[_Case]]:
    """The rows of an earlier run, and which of them the time limit did not cut short."""
    if path is None:
        raise PluginError("--resume needs --output")
    try:
        rows = {_case(row): row for row in json.loads(read_text(path))} if path.exists() else {}
        others = {row["gpu"] for row in rows.values()} - {gpu}
        cut = {case for case, row in rows.items() for peer in row["peers"].values() if peer["failure"] == OUT_OF_TIME}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise PluginError(f"{path} does not hold results of `bench`: {error!r}") from error
    if others:
        raise PluginError(f"{path} holds results of {min(others)}, and this GPU is {gpu}")
    return rows, rows.keys() - cut


def time_cases(sweep: Namespace, start: float) -> list[dict[str, Any]]:
    """Time the cases of `bench`'s options that its output lacks, and return all rows. Time counts from `start`."""

    def out_of_time() -> bool:
        return sweep.seconds is not None and time.monotonic() - start > sweep.seconds

    clock = timing.Clock()
    rows, done = _earlier_rows(sweep.output, clock.name) if sweep.resume else ({}, set())
    layers = [(model, name) for model in sweep.model for name in sweep.format or formats_of(model)]
    left = {
        (model, name, routing, tokens)
        for model, name in layers
        for routing in (sweep.routing if model in MOE_WORKLOADS else sweep.routing[:1])
        for tokens in sweep.tokens
    } - done
    total, profile = len(left), load_profile(data_folder(), clock.gpu, clock.name)
    with open_peers(sweep.peers or installed_source(), clock.device, all_kernels=True) as peers_of:
        cases = benchmark(
            clock, layers, sweep.tokens, sweep.routing, peers_of, profile, done=done, out_of_time=out_of_time,
            with_w4a16=Backend.W4A16 in sweep.backend, with_adaptive=Backend.ADAPTIVE in sweep.backend,
        )  # fmt: skip
        for row in progress(cases, "Timing", total):
            rows[_case(row)] = row
            left.discard(_case(row))
            if sweep.output:
                write_atomically(sweep.output, json.dumps(list(rows.values()), indent=1))
    if left:
        cause = "Out of time" if out_of_time() else "The GPU's speed did not always settle, so it ended"
        print(f"{cause} after {total - len(left)} of {total} cases.", file=sys.stderr)
    return list(rows.values())
