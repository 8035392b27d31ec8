"""Serve a model without the plugin's choices and with them, and report speed and accuracy side by side."""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import __version__, settings
from vllm_kimi_plugin.cli.output import print_json, print_table, progress, say
from vllm_kimi_plugin.cli.planning import Machine, find_machine, positive
from vllm_kimi_plugin.comparison.command import PLUGIN, Side, make_sides
from vllm_kimi_plugin.comparison.page import render_page
from vllm_kimi_plugin.comparison.record import Record
from vllm_kimi_plugin.comparison.report import Report, make_report
from vllm_kimi_plugin.comparison.run import run_side
from vllm_kimi_plugin.comparison.steps import plan_steps
from vllm_kimi_plugin.comparison.tables import make_tables
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import detect_gpu
from vllm_kimi_plugin.storage import expand_home, locked, write_atomically
from vllm_kimi_plugin.tuning.profile import installed_versions

_NO_LM_EVAL = "Accuracy is not measured: lm-eval is not installed. The plugin's `eval` extra has it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- MODEL [flags of vllm serve]"
    default = "default: %(default)s"
    parser.add_argument(
        "--output", type=Path, default="vllm-kimi-compare", metavar="DIR", help=f"a run resumes from it; {default}"
    )
    parser.add_argument(
        "--users", type=positive, nargs="+", default=[1, 4, 16, 64, 256, 1000], metavar="N", help=default
    )
    parser.add_argument("--input-len", type=positive, default=1024, metavar="N", help=default)
    parser.add_argument("--output-len", type=positive, default=256, metavar="N", help=default)
    parser.add_argument("--task", default="gsm8k", help=f"of lm-eval: a name, a YAML file or `none`; {default}")
    parser.add_argument("--limit", type=positive, metavar="N", help="ask only the task's first N questions")
    parser.add_argument(
        "--baseline-flags", default="", metavar="FLAGS", help="for the baseline only: ='--moe-backend marlin'"
    )
    parser.add_argument("serve", nargs="+", metavar="MODEL", help="a folder or a hub id; then the flags of vllm serve")


def _machine(dry_run: str | None) -> Machine:
    if not dry_run and detect_gpu() is None:
        raise PluginError(f"this machine has no sm90, gfx942 or gfx950 GPU; {settings.DRY_RUN} tries it on the CPU")
    return find_machine(dry_run)


def _setup(machine: Machine, dry_run: str | None, sides: dict[str, Side]) -> dict[str, Any]:
    return {
        "gpu": f"none, as {dry_run}" if dry_run else f"{machine.gpus} x {machine.name}",
        "dry_run": dry_run,
        "versions": {"vllm-kimi-plugin": __version__, **installed_versions()},
        **{name: side.describe() for name, side in sides.items()},
    }


def _print(report: Report) -> None:
    for table in make_tables(report):
        print(table.title)
        print_table(table.headings or table.rows[0], table.rows if table.headings else table.rows[1:])
        print()
    print(*report["findings"], *(f"WARNING: {warning}" for warning in report["warnings"]), sep="\n")


def run(arguments: argparse.Namespace) -> int:
    if arguments.output_len < 2:
        raise PluginError("--output-len must be at least 2, or there is no time per token")
    task, notes = None if settings.normalize(arguments.task) in ("", "none") else arguments.task.strip(), []
    if task and task.endswith(".yaml") and not Path(task).is_file():
        raise PluginError(f"--task {task}: no such file")
    if task and not find_spec("lm_eval"):
        task, notes = None, [_NO_LM_EVAL]
        say(_NO_LM_EVAL)
    dry_run = settings.read_settings().dry_run
    machine, folder = _machine(dry_run), expand_home(arguments.output)
    sides = make_sides(arguments.serve, arguments.baseline_flags, machine.gpu.arch, machine.has_aiter)
    steps = plan_steps(arguments.users, arguments.input_len, arguments.output_len, task, arguments.limit)
    lengths = {"input_len": arguments.input_len, "output_len": arguments.output_len}

    with locked(folder / "results.json"):
        record = Record.open(folder / "results.json", _setup(machine, dry_run, sides))
        try:
            for name, side in sides.items():
                run_side(name, side, steps, record, say, progress)
        finally:
            report = {"model": sides[PLUGIN].command.model, "lengths": lengths, **make_report(record, steps, notes)}
            write_atomically(folder / "report.json", json.dumps(report, indent=2))
            write_atomically(folder / "report.html", render_page(report))
    if arguments.json:
        print_json(report)
    else:
        _print(report)
    print(f"The page is {folder / 'report.html'}", file=sys.stderr)
    return int(not report["complete"])
