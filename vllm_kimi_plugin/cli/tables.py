"""AITER's tuning tables: what a model has, tuning what it lacks, and importing measured rows."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.cli.arguments import add_command, positive
from vllm_kimi_plugin.cli.output import emit_report, print_table
from vllm_kimi_plugin.tools.aiter_tables.coverage import coverage, find_aiter, tune_gaps
from vllm_kimi_plugin.tools.aiter_tables.imports import import_table
from vllm_kimi_plugin.tools.aiter_tables.shapes import TENSOR_SIZES
from vllm_kimi_plugin.tuning.aiter_tables.table import KINDS, imported_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    action = partial(add_command, parser.add_subparsers(dest="action", required=True))
    coverage = action("coverage", "which of a model's FP8 GEMMs have measured rows, predicted rows, or none")
    tune = action("tune", "run AITER's tuner on what is not measured, and import the result")
    for command in (coverage, tune):
        command.add_argument("model", metavar="MODEL", help="a folder, a config.json or a hub id")
        command.add_argument("--gpu", help="mi300x, mi325x or mi355x; default: this machine's")
        command.add_argument("--tensor-parallel-size", type=positive, nargs="+", default=TENSOR_SIZES, metavar="N")
    load = action("import", "keep the rows of a CSV file that AITER's tuner wrote")
    load.add_argument("file", type=Path, metavar="FILE")
    load.add_argument("--table", choices=[kind.name for kind in KINDS], help="default: as its kernels' names say")
    predict = action("predict", "write the tables that ship in tuning_tables/aiter")
    predict.add_argument("output", type=Path, metavar="FOLDER")
    for command in (coverage, tune, predict):
        command.add_argument(
            "--aiter", type=Path, metavar="FOLDER", help="AITER's checkout or package; default: the installed one"
        )


def _import(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    kind, count = import_table(arguments.file, next((kind for kind in KINDS if kind.name == arguments.table), None))
    yield {"table": kind.name, "rows": count, "file": str(imported_path(kind))}


def _predict(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from vllm_kimi_plugin.tools.aiter_tables.predict import write_tables

    return write_tables(find_aiter(arguments.aiter), arguments.output)


def _print(rows: list[dict[str, Any]]) -> None:
    if not rows:
        return print("Nothing to do: there is no FP8 GEMM here that lacks a measured row.")
    print_table(list(rows[0]), [[len(one) if isinstance(one, list) else one for one in row.values()] for row in rows])


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    if action := {"coverage": coverage, "tune": tune_gaps}.get(arguments.action):
        rows = list(action(arguments.model, arguments.gpu, arguments.tensor_parallel_size, arguments.aiter))
    else:
        rows = list((_import if arguments.action == "import" else _predict)(arguments))
    emit_report(arguments.json, rows, _print)
    return int(any(row.get("failed") for row in rows))
