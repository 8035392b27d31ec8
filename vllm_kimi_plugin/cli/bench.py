"""Time the plugin's kernels beside vLLM's on this GPU, or with --static count their instructions without one."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.cli import bench_static
from vllm_kimi_plugin.cli.output import print_json, print_table, progress
from vllm_kimi_plugin.cli.peers import SOURCES, installed_source, open_peers
from vllm_kimi_plugin.cli.planning import positive
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.settings import TRITON_BACKENDS, Backend, data_folder
from vllm_kimi_plugin.storage import read_text, write_atomically
from vllm_kimi_plugin.tuning.profile import load_profile
from vllm_kimi_plugin.tuning.workloads import MOE_WORKLOADS, WORKLOADS, formats_of

_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192, 16384)
_ROUTINGS = ("uniform", "skewed")

_Case = tuple[str, str, str, int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", nargs="+", choices=FORMATS, help="default: those that each model is published in")
    parser.add_argument(
        "--backend",
        nargs="+",
        choices=TRITON_BACKENDS,
        default=[Backend.W4A8],
        help="default: w4a8. On a GPU, w4a8 is always timed, and the others join its peers",
    )
    timed = parser.add_argument_group("on a GPU")
    timed.add_argument(
        "--model", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME", help=", ".join(WORKLOADS)
    )
    timed.add_argument("--tokens", nargs="+", type=positive, default=_TOKENS, metavar="N")
    timed.add_argument("--routing", nargs="+", choices=_ROUTINGS, default=_ROUTINGS)
    timed.add_argument("--peers", choices=SOURCES, help="default: the first that is installed")
    timed.add_argument("--output", type=Path, metavar="FILE", help="keep the JSON here, rewritten after each case")
    timed.add_argument("--resume", action="store_true", help="keep the finished cases in --output, and time the rest")
    timed.add_argument("--seconds", type=positive, help="start no further case or kernel after this long")
    bench_static.add_arguments(parser)


def _case(row: dict[str, Any]) -> _Case:
    return row["model"], row["format"], row["routing"], row["tokens"]


def _earlier_rows(path: Path | None, gpu: str) -> tuple[dict[_Case, dict[str, Any]], set[_Case]]:
    """The rows of an earlier run, and which of them the time limit did not cut short."""
    from vllm_kimi_plugin.tuning.timing.benchmark import OUT_OF_TIME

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


def _timed(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    start = time.monotonic()
    from vllm_kimi_plugin.tuning.timing.benchmark import benchmark
    from vllm_kimi_plugin.tuning.timing.clock import Clock

    def out_of_time() -> bool:
        return bool(arguments.seconds) and time.monotonic() - start > arguments.seconds

    if max(arguments.tokens) > TOKEN_BUCKETS[-1]:
        raise PluginError(f"--tokens goes up to {TOKEN_BUCKETS[-1]}; larger batches run in pieces of that size")
    clock = Clock()
    rows, done = _earlier_rows(arguments.output, clock.name) if arguments.resume else ({}, set())
    layers = [(model, name) for model in arguments.model for name in arguments.format or formats_of(model)]
    left = {
        (model, name, routing, tokens)
        for model, name in layers
        for routing in (arguments.routing if model in MOE_WORKLOADS else arguments.routing[:1])
        for tokens in arguments.tokens
    } - done
    total, profile = len(left), load_profile(data_folder(), clock.gpu, clock.name)
    with open_peers(arguments.peers or installed_source(), clock.device, all_kernels=True) as peers_of:
        cases = benchmark(
            clock,
            layers,
            arguments.tokens,
            arguments.routing,
            peers_of,
            profile,
            done=done,
            out_of_time=out_of_time,
            with_w4a16=Backend.W4A16 in arguments.backend,
            with_adaptive=Backend.ADAPTIVE in arguments.backend,
        )
        for row in progress(cases, "Timing", total):
            rows[_case(row)] = row
            left.discard(_case(row))
            if arguments.output:
                write_atomically(arguments.output, json.dumps(list(rows.values()), indent=1))
    if left:
        cause = "Out of time" if out_of_time() else "The GPU's speed did not always settle, so it ended"
        print(f"{cause} after {total - len(left)} of {total} cases.", file=sys.stderr)
    return list(rows.values())


def _print_timed(rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[object]:
        peers = ", ".join(f"{name} {peer['us']:.1f}" for name, peer in row["peers"].items() if peer["us"])
        numbers = [
            row[key] and f"{row[key]:.{digits}f}" for key, digits in (("us", 1), ("floor_us", 1), ("speedup", 2))
        ]
        return [row["model"], row["format"], row["routing"], row["tokens"], *numbers, peers]

    print_table(
        ("Model", "Format", "Routing", "Tokens", "w4a8 us", "Floor us", "Over stock", "Peers us"),
        list(map(cells, rows)),
    )
    failures = (
        f"{name} did not run {row['model']} in {row['format']}: {timing['failure']}"
        for row in rows
        for name, timing in {"w4a8": row, **row["peers"]}.items()
        if timing["failure"]
    )
    print(*dict.fromkeys(failures), sep="\n")


def run(arguments: argparse.Namespace) -> int:
    if arguments.static:
        return bench_static.run(arguments)
    rows = _timed(arguments)
    if arguments.json:
        print_json(rows)
    else:
        _print_timed(rows)
    return int(any(row["failure"] for row in rows))
