"""Measure what each backend costs in accuracy, against w4a16."""

import argparse
import sys
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.arguments import positive
from vllm_kimi_plugin.cli.output import emit_report, print_table
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.storage import MAX_FILE_BYTES, read_text
from vllm_kimi_plugin.tools.evaluation.windows import ANSWER_BATCH, SHORTEST_WINDOW

_COMPARED = [settings.Backend.ADAPTIVE, settings.Backend.W4A8, settings.Backend.FP8_COMPUTE]
_HEADINGS = ("Backend", "Perplexity", "Change", "KL", "Top-1 agreement", "Answer KL")
_PASSED_ON = ("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "trust_remote_code")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument(
        "--text", type=Path, required=True, metavar="FILE", help=f"UTF-8, of at most {MAX_FILE_BYTES // 2**20} MiB"
    )
    parser.add_argument("--backend", nargs="+", type=settings.normalize, choices=settings.BACKENDS, default=_COMPARED)
    parser.add_argument("--tokens", type=positive, default=4092, help="how many to predict; default: %(default)s")
    parser.add_argument(
        "--window", type=positive, default=1024, help="context, whose last quarter is the answer; default: %(default)s"
    )
    parser.add_argument("--tensor-parallel-size", type=positive, default=1, metavar="N")
    parser.add_argument("--pipeline-parallel-size", type=positive, default=1, metavar="N")
    parser.add_argument("--enable-expert-parallel", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["backend"],
        "{:.3f} ({:.3f} to {:.3f})".format(row["perplexity"], *row["perplexity_interval"]),
        "{:+.2%} ({:+.2%} to {:+.2%})".format(row["perplexity_change"], *row["perplexity_change_interval"]),
        f"{row['kl']:.4f}",
        f"{row['top1_agreement']:.1%}",
        f"{row['answer_kl']:.4f}",
    ]


def _print(report: dict[str, Any]) -> None:
    dry_run, rows = report["dry_run"], report["backends"]
    where = f"on the CPU, by the torch reference for {dry_run}" if dry_run else "on the GPU"
    print(f"{rows[0]['tokens']} tokens, {where}. Intervals are 95%.")
    print(f"Answer KL is over {rows[0]['answer_tokens']} of them, in batches of up to {ANSWER_BATCH} after a prompt.")
    print_table(_HEADINGS, list(map(_cells, rows)))
    for note in report["notes"]:
        print(note)


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    text = read_text(arguments.text)
    if not text.strip():
        raise PluginError(f"{arguments.text} is empty")
    if arguments.window < SHORTEST_WINDOW:
        raise PluginError(f"--window must be at least {SHORTEST_WINDOW}")
    from vllm_kimi_plugin.tools.evaluation.report import evaluate

    options = {name: getattr(arguments, name) for name in _PASSED_ON}
    report = evaluate(arguments.model, text, arguments.backend, arguments.tokens, arguments.window, options)
    emit_report(arguments.json, report, _print)
    for cause in report["failed"].values():
        print(f"vllm-kimi: {cause}", file=sys.stderr)
    return int(bool(report["failed"]))
