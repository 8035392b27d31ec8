"""Serve a tiny 4-bit checkpoint with the w4a8 kernels and compare it with transformers, or ask a trained model."""

import argparse
import sys
import tempfile
from pathlib import Path

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli import demo_chat
from vllm_kimi_plugin.cli.demo_output import print_choices, waiting_bar
from vllm_kimi_plugin.cli.output import print_json
from vllm_kimi_plugin.demo.place import RUNNERS, find_place, plugin_choices

_PROMPT = "Keep it 4-bit, multiply in FP8."
# FP8 and bfloat16 rounding each give 0.07 on this model, and swapping its experts' gate and up gives 0.4.
_ALLOWED_GAP = 0.2
_SERVE_ARGUMENTS = ("--enforce-eager", "--max-model-len=128", "--max-num-seqs=4", f"--kv-cache-memory-bytes={2**26}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(arguments: argparse.Namespace) -> int:
    if arguments.chat is not None:
        return demo_chat.run(arguments)
    place = find_place(arguments.kernels)
    environment = place.environment(settings.Backend.W4A8)  # Refuse before the slow part.

    from transformers.utils import logging

    from vllm_kimi_plugin.demo.checkpoint import make_checkpoint
    from vllm_kimi_plugin.demo.compare import ask
    from vllm_kimi_plugin.demo.server import serve

    logging.disable_progress_bar()
    what = f"a tiny {arguments.format} checkpoint with Kimi K2's architecture"
    print(f"Serving {what} {place.words} ...", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = make_checkpoint(Path(folder), arguments.format)
        with serve(checkpoint.folder, [*_SERVE_ARGUMENTS, *place.serve_options], environment, waiting_bar) as server:
            answer, choices = ask(server, _PROMPT, new_tokens=4), plugin_choices(server.gauges())

    gaps = answer.gaps(checkpoint.model)
    gap = gaps.median().item()
    passed = gap <= _ALLOWED_GAP
    if arguments.json:
        report = {"dry_run": place.dry_run, "kernels": place.kernels, "backend": choices[0]["backend"]}
        print_json({**report, "layers": choices, "gap": gap, "allowed_gap": _ALLOWED_GAP, "passed": passed})
    else:
        print(f"Ran {place.words}.")
        print_choices(choices)
        print(f"Median gap to transformers over {len(gaps)} logprobs: {gap:.4f} (allowed: {_ALLOWED_GAP})")
        print("PASSED" if passed else "FAILED: the gap is too large")
    return 0 if passed else 1
