"""Say whether a model fits, on which kernels, and with which command, or how many GPUs some users need."""

import argparse
import re

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli import plan_text
from vllm_kimi_plugin.cli.arguments import add_model_arguments, positive
from vllm_kimi_plugin.cli.output import emit_report
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.selection.attention import KV_DTYPES
from vllm_kimi_plugin.tools.planner.report import make_report

_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def _tokens(text: str) -> int:
    """With vLLM's suffixes: 256k is 256,000 and 256K is 262,144."""
    match = re.fullmatch(r"(\d{1,9})([kKmM]?)", text.strip())
    if not match or not 0 < (count := int(match[1]) * _UNITS[match[2]]) <= 2**30:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens, such as 262144 or 256K")
    return count


def _length(text: str) -> int | None:
    return None if text.strip() in ("auto", "-1") else _tokens(text)


def _share(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text.strip()) or not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and up to 1, such as 0.92")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_model_arguments(parser)
    parser.add_argument("--gpu", help=f"{', '.join(NAMED_GPUS)}; default: this machine's")
    parser.add_argument("--users", type=positive, metavar="N", help="find the fewest GPUs for N full-length requests")
    parser.add_argument("--backend", type=settings.normalize, choices=settings.BACKENDS)
    parser.add_argument("--speculative", action="store_true", help="with the draft that vLLM's recipe uses")
    parser.add_argument("--fp8-dense", action="store_true", help="round 16-bit attention and shared experts to FP8")
    parser.add_argument("--no-aiter", action="store_true", help="plan for a ROCm machine that lacks AITER")
    serve = parser.add_argument_group("as for vllm serve")
    serve.add_argument("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto")
    serve.add_argument("--kv-cache-dtype", choices=KV_DTYPES)
    serve.add_argument("--max-model-len", type=_length, metavar="TOKENS", help="default: the longest that fits")
    serve.add_argument("--max-num-batched-tokens", type=_tokens, metavar="TOKENS")
    serve.add_argument("--max-num-seqs", type=positive, metavar="N")
    serve.add_argument("--gpu-memory-utilization", type=_share, metavar="SHARE")
    serve.add_argument("--data-parallel-size", type=positive, metavar="N")
    serve.add_argument("--decode-context-parallel-size", type=positive, metavar="N")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    emit_report(arguments.json, make_report(arguments), plan_text.print_report)
    return 0
