"""Serve a tiny 4-bit checkpoint with the w4a8 kernels and compare it with transformers, or ask a trained model."""

import argparse
from functools import partial
from typing import Any

from vllm_kimi_plugin.cli.output import emit_report
from vllm_kimi_plugin.tools.demo.chat import check_text
from vllm_kimi_plugin.tools.demo.place import REFERENCE, RUNNERS, find_place
from vllm_kimi_plugin.tools.demo.tiny import run_tiny
from vllm_kimi_plugin.tools.demo.trained import run_chat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "--chat",
        metavar="QUESTION",
        help="download a small trained MoE (2.7 GB), quantize it once, serve it on adaptive and stream its answer",
    )
    parser.add_argument("--format", choices=("nvfp4", "mxfp4", "int4"), default="nvfp4", help="default: %(default)s")
    parser.add_argument(
        "--kernels",
        choices=RUNNERS,
        help="make it a dry run on this; without a GPU the default is the emulator, or for Hopper the interpreter, "
        "or with --chat the torch reference",
    )


def print_choices(choices: list[dict[str, str]]) -> None:
    """Print the backend that each kind of layer got."""
    for choice in choices:
        print("{kind}: format={format} backend={backend} ({why})".format(**choice))


def _print_chat(where: str, report: dict[str, Any]) -> None:
    print("\n")
    if report["finish_reason"] == "length":
        print(f"The answer was cut off after {report['answer_tokens']} tokens.")
    print(f"Computed by {report['model']} in vllm serve, {where}.")
    print_choices(report["layers"])
    for kind, first in report["fp8_from_tokens"].items():
        how = "in FP8" if report["prompt_tokens"] >= first else "exactly"
        print(f"{kind} multiplied the prompt's {report['prompt_tokens']} tokens {how}, and each later token exactly.")


def _print_tiny(where: str, count: int, report: dict[str, Any]) -> None:
    print(f"Ran {where}.")
    print_choices(report["layers"])
    print("Median gap to transformers over {} logprobs: {gap:.4f} (allowed: {allowed_gap})".format(count, **report))
    print("PASSED" if report["passed"] else "FAILED: the gap is too large")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    if arguments.chat is not None:
        check_text(arguments.chat)
        place = find_place(arguments.kernels, REFERENCE)
        show = (lambda _piece: None) if arguments.json else partial(print, end="", flush=True)
        report = run_chat(arguments.chat, arguments.format, place, show)
        emit_report(arguments.json, report, partial(_print_chat, place.words))
        return 0
    place = find_place(arguments.kernels)
    report, count = run_tiny(arguments.format, place)
    emit_report(arguments.json, report, partial(_print_tiny, place.words, count))
    return int(not report["passed"])
