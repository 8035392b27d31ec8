"""Find the GEMMs of a model that AITER's tables lack, and have AITER's tuner measure them."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.processes import started
from vllm_kimi_plugin.settings import data_folder, read_settings
from vllm_kimi_plugin.storage import write_atomically
from vllm_kimi_plugin.tools.aiter_tables.imports import import_table
from vllm_kimi_plugin.tools.aiter_tables.shapes import fp8_shapes
from vllm_kimi_plugin.tools.configs import find_config, read_config
from vllm_kimi_plugin.tools.planner.machine import find_machine
from vllm_kimi_plugin.tuning.aiter_tables.installed import Aiter
from vllm_kimi_plugin.tuning.aiter_tables.merge import COVERED_MODELS, STATES, merge
from vllm_kimi_plugin.tuning.aiter_tables.table import (
    KINDS,
    POWERS_OF_TWO,
    PRESHUFFLED,
    Key,
    TableKind,
    imported_path,
    read_tables,
    to_csv,
)


def find_aiter(folder: Path | None) -> Aiter:
    """Return the AITER in that checkout or package folder, or else the installed one."""
    if folder is None:
        if installed := Aiter.find():
            return installed
        raise PluginError("AITER is not installed; give --aiter")
    for package in (folder, folder / "aiter"):
        if (package / "configs").is_dir():
            return Aiter(package)
    raise PluginError(f"{folder} has no configs folder of AITER's")


def coverage(
    location: str, gpu_name: str | None, sizes: Sequence[int], folder: Path | None
) -> Iterator[dict[str, Any]]:
    """Yield each of a model's FP8 GEMMs, with the token counts that are measured, predicted or missing."""
    gpu = find_machine(gpu_name).gpu
    if not gpu.arch.is_amd:
        raise PluginError("AITER's tables are for AMD GPUs")
    aiter, model = find_aiter(folder), describe_model(read_config(find_config(location)))
    for kind in KINDS:
        merged = merge(
            kind, aiter, gpu.arch.name, read_settings().aiter_tables if model.family in COVERED_MODELS else "measured"
        )
        for n, k in fp8_shapes(model, kind, sizes):
            states: dict[str, list[int]] = {state: [] for state in STATES}
            for m in POWERS_OF_TWO:
                states[merged.state(Key(gpu.arch.name, gpu.units, m, n, k))].append(m)
            yield {"table": kind.name, "N": n, "K": k, **states}


def _run_tuner(tuner: Path, kind: TableKind, gaps: list[dict[str, int]], output: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        write_atomically(Path(folder, "gaps.csv"), to_csv(gaps, ()))
        options = ["--preshuffle"] if kind == PRESHUFFLED else ["--libtype", "both"]
        command = [sys.executable, str(tuner), "-i", f"{folder}/gaps.csv", "-o", str(output), *options]
        with started(command, {}, None, cwd=tuner.parents[2]) as child:
            return child.wait()


def tune_gaps(
    location: str, gpu_name: str | None, sizes: Sequence[int], folder: Path | None
) -> Iterator[dict[str, Any]]:
    """Run AITER's tuner on the GEMMs that are not measured, import its rows, and yield a summary for each table."""
    covered, tuner = list(coverage(location, gpu_name, sizes, folder)), find_aiter(folder).tuner()
    for kind in KINDS:
        shapes = [one for one in covered if one["table"] == kind.name]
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
