"""`bench --static`: compile the shipped configs and read their machine code, or run it in the emulator."""

import argparse
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import chain, product
from typing import Any

from vllm_kimi_plugin.cli.output import print_json, print_table, progress
from vllm_kimi_plugin.cli.planning import positive
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import ARCHITECTURES
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS

_COLUMNS = (
    "arch",
    "format",
    "backend",
    "reader",
    "kernel",
    "model",
    "tokens",
    "mma",
    "alu_per_weight",
    "integer_per_weight",
    "rescale_per_weight",
    "spills",
    "wgmma_hazards",
)
_EXECUTED_MODEL = "k2-tp8"
_EXECUTED_TOKENS = [1, 64, 4096]
_EXECUTED_COLUMNS = (
    "arch",
    "tokens",
    "rows",
    "backend",
    "gemm_instructions",
    "best_gemm_instructions",
    "layer_instructions",
)
_EXECUTED_COUNTS = ("valu", "mfma", "lds", "vmem", "global_load_bytes")


class _ImpliesStatic(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        namespace.static = namespace.executed = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    static = parser.add_argument_group("without a GPU")
    static.add_argument("--static", action="store_true", help="compile the shipped configs and read their machine code")
    static.add_argument(
        "--executed",
        action=_ImpliesStatic,
        nargs=0,
        default=False,
        help=f"count what our kernels and vLLM's execute in our emulator, for {_EXECUTED_MODEL} in INT4 on AMD; "
        f"takes --tokens (default: {' '.join(map(str, _EXECUTED_TOKENS))})",
    )
    static.add_argument("--arch", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    static.add_argument(
        "--every-shape", action="store_true", help="each config at every shape that uses it, not just the shortest K"
    )
    static.add_argument(
        "--jobs", type=positive, default=min(16, len(os.sched_getaffinity(0))), help="compilers at once"
    )


def _in_workers(jobs: int, description: str, work: Callable[..., Any], cases: list[tuple[Any, ...]]) -> list[Any]:
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        return list(progress(pool.map(work, *zip(*cases, strict=True)), description, len(cases)))
    finally:
        pool.shutdown(cancel_futures=True)


def _inspect(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    from vllm_kimi_plugin.kernels.layout import Layout
    from vllm_kimi_plugin.tuning.static import inspect_gemm, shipped_gemms

    layouts = [
        Layout(FORMATS[name], backend, ARCHITECTURES[arch])
        for arch in arguments.arch
        for backend in arguments.backend
        for name in arguments.format or FORMATS
    ]
    gemms = [(gemm,) for gemm in shipped_gemms(layouts, arguments.every_shape)]
    return [asdict(report) for report in _in_workers(arguments.jobs, "Compiling", inspect_gemm, gemms)]


def _count(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    archs = [arch for arch in arguments.arch if ARCHITECTURES[arch].is_amd]
    # The timed benchmark's default is a tuple, and what the user gives is a list.
    tokens = arguments.tokens if isinstance(arguments.tokens, list) else _EXECUTED_TOKENS
    if not archs:
        raise PluginError("--executed needs --arch gfx942 or gfx950: our emulator cannot run sm90 machine code")
    if "int4" not in (arguments.format or FORMATS) or _EXECUTED_MODEL not in arguments.model or arguments.every_shape:
        raise PluginError(f"--executed compares with vLLM's INT4 kernel, and covers only {_EXECUTED_MODEL} in int4")
    if max(tokens) > TOKEN_BUCKETS[-1]:
        raise PluginError(f"--tokens goes up to {TOKEN_BUCKETS[-1]}; larger batches run in pieces of that size")
    from vllm_kimi_plugin.dryrun.executed import count_executed

    count = partial(count_executed, model=_EXECUTED_MODEL, backends=arguments.backend)
    cases = _in_workers(arguments.jobs, "Emulating", count, list(product(archs, tokens)))
    return [asdict(report) for report in chain.from_iterable(cases)]


def _print_executed(rows: list[dict[str, Any]]) -> None:
    headings = (*_EXECUTED_COLUMNS, *_EXECUTED_COUNTS)
    cells = [{**row, **row["gemm_counts"]} for row in rows]
    print_table((*headings, "error"), [[*(row[key] for key in headings), f"{row['error']:.2%}"] for row in cells])
    print(f"\nCounts from our emulator, for {rows[0]['experts']} experts of {_EXECUTED_MODEL}. They are not times.")


def run(arguments: argparse.Namespace) -> int:
    os.environ.pop("TRITON_INTERPRET", None)
    rows = _count(arguments) if arguments.executed else _inspect(arguments)
    if arguments.json:
        print_json(rows)
    elif arguments.executed:
        _print_executed(rows)
    else:
        print_table(_COLUMNS, [[row[key] for key in _COLUMNS] for row in rows])
    return 0
