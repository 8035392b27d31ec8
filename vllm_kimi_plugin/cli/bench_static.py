"""`bench --static`: compile the shipped configs and read their machine code, or run it in the emulator."""

import argparse
import os
from dataclasses import asdict
from functools import partial
from itertools import product
from typing import Any

from vllm_kimi_plugin.cli.arguments import positive
from vllm_kimi_plugin.cli.output import emit_report, print_table
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import ARCHITECTURES

_COLUMNS = (
    "arch", "format", "backend", "reader", "kernel", "model", "tokens", "mma", "alu_per_weight", "integer_per_weight",
    "rescale_per_weight", "spills", "wgmma_hazards",
)  # fmt: skip
_EXECUTED_MODEL = "k2-tp8"
_EXECUTED_TOKENS = [1, 64, 4096]
_EXECUTED_COLUMNS = (
    "arch", "tokens", "rows", "backend", "gemm_instructions", "best_gemm_instructions", "layer_instructions",
    "valu", "mfma", "lds", "vmem", "global_load_bytes",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    static = parser.add_argument_group("without a GPU")
    static.add_argument("--static", action="store_true", help="compile the shipped configs and read their machine code")
    static.add_argument(
        "--executed",
        action="store_true",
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


def _count(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    archs = [arch for arch in arguments.arch if ARCHITECTURES[arch].is_amd]
    # The timed benchmark's default is a tuple, and what the user gives is a list.
    tokens = arguments.tokens if isinstance(arguments.tokens, list) else _EXECUTED_TOKENS
    if not archs:
        raise PluginError("--executed needs --arch gfx942 or gfx950: our emulator cannot run sm90 machine code")
    if "int4" not in (arguments.format or FORMATS) or _EXECUTED_MODEL not in arguments.model or arguments.every_shape:
        raise PluginError(f"--executed compares with vLLM's INT4 kernel, and covers only {_EXECUTED_MODEL} in int4")
    from vllm_kimi_plugin.tools.analysis.executed import count_each

    return [*map(asdict, count_each(archs, tokens, _EXECUTED_MODEL, arguments.backend, arguments.jobs))]


def _inspect(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    from vllm_kimi_plugin.tools.analysis.static import inspect_shipped

    cases = product(arguments.arch, arguments.backend, arguments.format or FORMATS)
    return [*map(asdict, inspect_shipped(cases, arguments.every_shape, arguments.jobs))]


def _print_columns(columns: tuple[str, ...], rows: list[dict[str, Any]]) -> None:
    print_table(columns, [[row[key] for key in columns] for row in rows])


def _print_executed(rows: list[dict[str, Any]]) -> None:
    cells = [{**row, **row["gemm_counts"], "error": f"{row['error']:.2%}"} for row in rows]
    _print_columns((*_EXECUTED_COLUMNS, "error"), cells)
    print(f"\nCounts from our emulator, for {rows[0]['experts']} experts of {_EXECUTED_MODEL}. They are not times.")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    os.environ.pop("TRITON_INTERPRET", None)
    rows = _count(arguments) if arguments.executed else _inspect(arguments)
    emit_report(arguments.json, rows, _print_executed if arguments.executed else partial(_print_columns, _COLUMNS))
    return 0
