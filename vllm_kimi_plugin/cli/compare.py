"""Serve a model without the plugin's choices and with them, and report speed and accuracy side by side."""

import argparse
import sys
import textwrap
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.arguments import positive, tokens
from vllm_kimi_plugin.cli.output import emit_report, print_table
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.storage import expand_home
from vllm_kimi_plugin.tools.compare.report import CompareReport
from vllm_kimi_plugin.tools.compare.sides import compare_sides
from vllm_kimi_plugin.tools.compare.steps import plan_steps
from vllm_kimi_plugin.tools.compare.tables import make_tables, skipped_line
from vllm_kimi_plugin.tools.progress import say

_NO_LM_EVAL = "Accuracy is not measured: lm-eval is not installed. The plugin's `eval` extra has it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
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
    parser.add_argument(
        "--cached-len",
        type=partial(tokens, least=0),
        default=32768,
        metavar="N",
        help=f"each agent's context, or 0 for no agents; {default}",
    )
    parser.add_argument("--task", default="gsm8k", help=f"of lm-eval: a name, a YAML file or `none`; {default}")
    parser.add_argument("--limit", type=positive, metavar="N", help="ask only the task's first N questions")
    parser.add_argument(
        "--baseline-flags", default="", metavar="FLAGS", help="for the baseline only: ='--moe-backend marlin'"
    )
    parser.add_argument("serve", nargs="+", metavar="MODEL", help="a folder or a hub id; then the flags of vllm serve")


def _print(report: CompareReport) -> None:
    verdict = report["verdict"]
    print(f"{report['model']} on {report['setup']['gpu']}, {report['date'] or 'undated'}", end="\n\n")
    for text in filter(
        None, (verdict["sentence"], verdict["detail"], *(f"WARNING: {one}" for one in report["warnings"]))
    ):
        print(textwrap.fill(text, 120))
    print()
    for table in make_tables(report):
        print(table.title)
        print_table(table.headings or table.rows[0], table.rows if table.headings else table.rows[1:])
        print()
    print(*filter(None, (*report["findings"], skipped_line(report))), sep="\n")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    if arguments.output_len < 2:
        raise PluginError("--output-len must be at least 2, or there is no time per token")
    task, notes = None if settings.normalize(arguments.task) in ("", "none") else arguments.task.strip(), []
    if task and task.endswith(".yaml") and not Path(task).is_file():
        raise PluginError(f"--task {task}: no such file")
    if task and not find_spec("lm_eval"):
        task, notes = None, [_NO_LM_EVAL]
        say(_NO_LM_EVAL)
    folder = expand_home(arguments.output)
    steps = plan_steps(
        arguments.users, arguments.input_len, arguments.output_len, task, arguments.limit, arguments.cached_len
    )
    lengths = {name: getattr(arguments, name) for name in ("input_len", "output_len", "cached_len")}
    report = compare_sides(arguments.serve, arguments.baseline_flags, steps, folder, lengths, notes)
    emit_report(arguments.json, report, _print)
    print(f"The page is {folder / 'report.html'}", file=sys.stderr)
    return int(not report["complete"])
