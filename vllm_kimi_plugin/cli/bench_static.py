"""`bench --static`: compile the shipped configs and read their machine code."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from typing import Any

from vllm_kimi_plugin.cli.output import print_json, print_table, progress
from vllm_kimi_plugin.cli.planning import positive
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import ARCHITECTURES

_COLUMNS = (
    "arch",
    "format",
    "backend",
    "kernel",
    "model",
    "tokens",
    "mma",
    "alu_per_weight",
    "rescale_per_weight",
    "spills",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    static = parser.add_argument_group("without a GPU")
    static.add_argument("--static", action="store_true", help="compile the shipped configs and read their machine code")
    static.add_argument("--arch", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    static.add_argument("--backend", nargs="+", choices=("w4a8", "w4a16"), default=["w4a8"], help="default: w4a8")
    static.add_argument(
        "--every-shape", action="store_true", help="each config at every shape that uses it, not just the shortest K"
    )
    static.add_argument(
        "--jobs", type=positive, default=min(16, len(os.sched_getaffinity(0))), help="compilers at once"
    )


def _inspect(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    os.environ.pop("TRITON_INTERPRET", None)
    from vllm_kimi_plugin.kernels.layout import Layout
    from vllm_kimi_plugin.tuning.static import inspect_gemm, shipped_gemms

    layouts = [
        Layout(FORMATS[name], backend, ARCHITECTURES[arch])
        for arch in arguments.arch
        for backend in arguments.backend
        for name in arguments.format or FORMATS
    ]
    gemms = shipped_gemms(layouts, arguments.every_shape)
    pool = ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"))
    try:
        return [asdict(report) for report in progress(pool.map(inspect_gemm, gemms), "Compiling", len(gemms))]
    finally:
        pool.shutdown(cancel_futures=True)


def run(arguments: argparse.Namespace) -> int:
    rows = _inspect(arguments)
    if arguments.json:
        print_json(rows)
    else:
        print_table(_COLUMNS, [[row[key] for key in _COLUMNS] for row in rows])
    return 0
