"""Serve a tiny 4-bit checkpoint with the w4a8 kernels and compare it with transformers."""

import argparse
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.output import print_json, progress
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import NAMED_GPUS, detect_gpu

_PROMPT = "Keep it 4-bit, multiply in FP8."
# FP8 and bfloat16 rounding each give 0.07 on this model, and swapping its experts' gate and up gives 0.4.
_ALLOWED_GAP = 0.2
_SERVE_ARGUMENTS = ("--enforce-eager", "--max-model-len=128", "--max-num-seqs=4", f"--kv-cache-memory-bytes={2**26}")
_RUNNERS = {"emulator": "with its machine code on our emulator", "interpreter": "in Triton's interpreter"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("nvfp4", "mxfp4", "int4"), default="nvfp4", help="default: %(default)s")
    parser.add_argument(
        "--kernels",
        choices=_RUNNERS,
        help="make it a dry run on this; without a GPU the default is the emulator, or for Hopper the interpreter",
    )


def _waiting_bar(seconds: range) -> Iterable[int]:
    return progress(seconds, "Seconds until giving up on vllm serve")


def run(arguments: argparse.Namespace) -> int:
    dry_run, kernels = settings.read_settings().dry_run, arguments.kernels
    gpu = None if dry_run or kernels else detect_gpu()
    if gpu:
        where, options = f"on this {gpu.arch.name} GPU", ["--gpu-memory-utilization=0.1"]
    else:
        dry_run = dry_run or "mi300x"
        if not kernels and (named := settings.read_variable(settings.DRY_RUN_KERNELS)) in _RUNNERS:
            kernels = named
        kernels = kernels or ("emulator" if NAMED_GPUS[dry_run].arch.is_amd else "interpreter")
        where, options = f"in the dry run (as {dry_run}, on the CPU, {_RUNNERS[kernels]})", ["--dtype=float32"]
    environment = dict.fromkeys(settings.VARIABLES, "") | {settings.DRY_RUN: dry_run or ""}
    environment[settings.BACKEND] = settings.Backend.W4A8
    environment[settings.DRY_RUN_KERNELS] = kernels or ""
    settings.read_settings(environment)  # Refuse before the slow part.

    from transformers.utils import logging

    from vllm_kimi_plugin.demo.checkpoint import make_checkpoint
    from vllm_kimi_plugin.demo.compare import ask
    from vllm_kimi_plugin.demo.server import serve

    logging.disable_progress_bar()
    print(f"Serving a tiny {arguments.format} checkpoint with Kimi K2's architecture {where} ...", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = make_checkpoint(Path(folder), arguments.format)
        with serve(checkpoint.folder, [*_SERVE_ARGUMENTS, *options], environment, _waiting_bar) as server:
            answer, choices = ask(server, _PROMPT, new_tokens=4), server.choices()

    if not choices:
        raise PluginError("vLLM served without the plugin. Does VLLM_PLUGINS leave out vllm_kimi?")
    gaps = answer.gaps(checkpoint.model)
    gap = gaps.median().item()
    passed = gap <= _ALLOWED_GAP
    if arguments.json:
        report = {"dry_run": dry_run, "kernels": kernels, "backend": choices[0]["backend"], "layers": choices}
        print_json({**report, "gap": gap, "allowed_gap": _ALLOWED_GAP, "passed": passed})
    else:
        print(f"Ran {where}.")
        for choice in choices:
            print("{kind}: format={format} backend={backend} ({why})".format(**choice))
        print(f"Median gap to transformers over {len(gaps)} logprobs: {gap:.4f} (allowed: {_ALLOWED_GAP})")
        print("PASSED" if passed else "FAILED: the gap is too large")
    return 0 if passed else 1
