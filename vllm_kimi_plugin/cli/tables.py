"""AITER's tuning tables: what a model has, tuning what it lacks, and importing measured rows."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.cli.output import print_json, print_table
from vllm_kimi_plugin.cli.planning import find_machine, positive
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.models.files import find_config, read_config
from vllm_kimi_plugin.settings import data_folder, read_settings
from vllm_kimi_plugin.storage import write_atomically
from vllm_kimi_plugin.tuning.aiter_tables.imports import import_table, imported_path
from vllm_kimi_plugin.tuning.aiter_tables.installed import Aiter
from vllm_kimi_plugin.tuning.aiter_tables.merge import STATES, merge
from vllm_kimi_plugin.tuning.aiter_tables.shapes import COVERED_MODELS, TENSOR_SIZES, fp8_shapes
from vllm_kimi_plugin.tuning.aiter_tables.table import KINDS, POWERS_OF_TWO, PRESHUFFLED, Key, Kind, read_tables, to_csv


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the report as JSON")
        return command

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


def _aiter(folder: Path | None) -> Aiter:
    if folder is None:
        if installed := Aiter.find():
            return installed
        raise PluginError("AITER is not installed; give --aiter")
    for package in (folder, folder / "aiter"):
        if (package / "configs").is_dir():
            return Aiter(package)
    raise PluginError(f"{folder} has no configs folder of AITER's")


def _coverage(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    gpu = find_machine(arguments.gpu).gpu
    if not gpu.arch.is_amd:
        raise PluginError("AITER's tables are for AMD GPUs")
    aiter, model = _aiter(arguments.aiter), describe_model(read_config(find_config(arguments.model)))
    for kind in KINDS:
        merged = merge(
            kind, aiter, gpu.arch.name, read_settings().aiter_tables if model.family in COVERED_MODELS else "measured"
        )
        for n, k in fp8_shapes(model, kind, arguments.tensor_parallel_size):
            states: dict[str, list[int]] = {state: [] for state in STATES}
            for m in POWERS_OF_TWO:
                states[merged.state(Key(gpu.arch.name, gpu.units, m, n, k))].append(m)
            yield {"table": kind.name, "N": n, "K": k, **states}


def _run_tuner(tuner: Path, kind: Kind, gaps: list[dict[str, int]], output: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        write_atomically(Path(folder, "gaps.csv"), to_csv(gaps, ()))
        options = ["--preshuffle"] if kind == PRESHUFFLED else ["--libtype", "both"]
        command = [sys.executable, str(tuner), "-i", f"{folder}/gaps.csv", "-o", str(output), *options]
        return subprocess.run(command, cwd=tuner.parents[2], stdout=2).returncode


def _tune(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    coverage, tuner = list(_coverage(arguments)), _aiter(arguments.aiter).tuner()
    for kind in KINDS:
        shapes = [one for one in coverage if one["table"] == kind.name]
        gaps = [
            {"M": m, "N": one["N"], "K": one["K"]} for one in shapes for m in POWERS_OF_TWO if m not in one["measured"]
        ]
        if not gaps:
            continue
        # Not a temporary file: it may hold hours of work by the time that something goes wrong.
        output = data_folder().absolute() / "aiter" / f"tuner-output-{kind.name}.csv"
        output.parent.mkdir(parents=True, exist_ok=True)
        status = _run_tuner(tuner, kind, gaps, output)
        # It fails if a single shape does, but has written the others.
        done = {(key.m, key.n, key.k) for key in read_tables(filter(Path.exists, [output]))}
        rows = import_table(output, kind)[1] if done else 0
        output.unlink(missing_ok=True)
        if failed := [gap for gap in gaps if tuple(gap.values()) not in done]:
            print(
                f"AITER's tuner ended with status {status}, and left {len(failed)} of {len(gaps)} {kind.name} GEMMs "
                "unmeasured, such as M={M} N={N} K={K}. Another run tries only those.".format(**failed[0]),
                file=sys.stderr,
            )
        yield {"table": kind.name, "rows": rows, "failed": len(failed), "file": str(imported_path(kind))}


def _import(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    kind, count = import_table(arguments.file, next((kind for kind in KINDS if kind.name == arguments.table), None))
    yield {"table": kind.name, "rows": count, "file": str(imported_path(kind))}


def _predict(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from vllm_kimi_plugin.tuning.aiter_tables.predict import generate

    for name, text in generate(_aiter(arguments.aiter)):
        write_atomically(arguments.output / name, text)
        yield {"rows": text.count("\n") - 1, "file": str(arguments.output / name)}


def run(arguments: argparse.Namespace) -> int:
    rows = list(
        {"coverage": _coverage, "tune": _tune, "import": _import, "predict": _predict}[arguments.action](arguments)
    )
    if arguments.json:
        print_json(rows)
    elif not rows:
        print("Nothing to do: there is no FP8 GEMM here that lacks a measured row.")
    else:
        print_table(
            list(rows[0]), [[len(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows]
        )
    return int(any(row.get("failed") for row in rows))
