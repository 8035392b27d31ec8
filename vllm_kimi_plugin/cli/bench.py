"""Time the plugin's kernels beside vLLM's on this GPU, or with --static count their instructions without one."""

import argparse
import time
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.cli import bench_static
from vllm_kimi_plugin.cli.arguments import positive
from vllm_kimi_plugin.cli.output import emit_report, print_table
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import KERNEL_FORMATS
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.settings import TRITON_BACKENDS, Backend
from vllm_kimi_plugin.tools.bench.peers import SOURCES
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS

_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 8192, 16384)
_ROUTINGS = ("uniform", "skewed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "--format", nargs="+", choices=KERNEL_FORMATS, help="default: those that each model is published in"
    )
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
    """Run the command, print its report, and return the exit status."""
    start = time.monotonic()
    if (arguments.executed or not arguments.static) and max(arguments.tokens) > TOKEN_BUCKETS[-1]:
        raise PluginError(f"--tokens goes up to {TOKEN_BUCKETS[-1]}; larger batches run in pieces of that size")
    if arguments.static or arguments.executed:
        return bench_static.run(arguments)
    from vllm_kimi_plugin.tools.bench.sweep import time_cases

    rows = time_cases(arguments, start)
    emit_report(arguments.json, rows, _print_timed)
    return int(any(row["failure"] for row in rows))
