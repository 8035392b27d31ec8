"""Try a `vllm serve` command on a GPU that is not there: does it build, and with which kernels?"""

import argparse
from dataclasses import asdict

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.output import emit_report, print_table
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.tools.rehearsal.process import rehearse
from vllm_kimi_plugin.tools.rehearsal.report import COULD_NOT_REHEARSE, DOES_NOT_START, STARTS, Report

_STATUS = {STARTS: 0, DOES_NOT_START: 1, COULD_NOT_REHEARSE: 3}
"""argparse ends with 2."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.usage = "%(prog)s --gpu GPU [--json] [--verbose] -- MODEL [flags of vllm serve]"
    parser.add_argument("--gpu", required=True, type=settings.normalize, choices=NAMED_GPUS)
    parser.add_argument("--verbose", action="store_true", help="show vLLM's log, and the traceback of an error")
    parser.add_argument(
        "serve", nargs="+", metavar="MODEL", help="a folder, a config.json or a hub id; then the flags of vllm serve"
    )


def _print(report: Report, verbose: bool) -> None:
    if report.layers:
        columns = ("model", "kind", "count", "class", "backend", "kernel", "example")
        print_table(columns, [[layer[column] for column in columns] for layer in report.layers])
    sections = {
        "The plugin logged:": [line for line in report.log if line not in report.warnings],
        "The plugin set:": [f"{name}={value}" for name, value in report.environment.items()],
        "A rehearsal cannot show:": report.cannot_show,
        "The plugin WARNED:": report.warnings,
    }
    for heading, lines in sections.items():
        if lines:
            print(f"\n{heading}", *lines, sep="\n  ")
    print()
    if report.weight_bytes_per_gpu:
        print(f"Weights: {report.weight_bytes_per_gpu / 1e9:.1f} GB on the fullest GPU")
    if report.kv_cache_tokens:
        print(
            f"KV cache: {report.kv_cache_tokens:,} tokens in blocks of {report.block_size}, "
            f"or {report.max_concurrency:.2f} requests of {report.max_model_len:,} tokens"
        )
    if report.starts:
        print(f"It builds on {report.gpu}.")
    else:
        verdict = "It DOES NOT START" if report.outcome == DOES_NOT_START else "It COULD NOT BE REHEARSED"
        print(f"{verdict} on {report.gpu}: {(verbose and report.traceback) or report.error}")
        print(f"Fix: {report.fix}")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    words = arguments.serve[2:] if arguments.serve[:2] == ["vllm", "serve"] else arguments.serve
    report = rehearse(arguments.gpu, words, arguments.verbose)
    emit_report(arguments.json, asdict(report), lambda _: _print(report, arguments.verbose))
    return _STATUS[report.outcome]
