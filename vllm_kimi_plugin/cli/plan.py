"""Say whether a model fits, how fast it may be and which command starts it, or how many GPUs some users need."""

import argparse
import re
from functools import partial

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli import plan_text
from vllm_kimi_plugin.cli.arguments import add_model_arguments, positive, tokens
from vllm_kimi_plugin.cli.output import emit_report
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.selection.attention import KV_DTYPES
from vllm_kimi_plugin.tools.planner.demand import CHAT, USUAL_CONCURRENCY
from vllm_kimi_plugin.tools.planner.report import make_report


def _length(text: str) -> int | None:
    return None if text.strip() in ("auto", "-1") else tokens(text)


def _share(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text.strip()) or not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and up to 1, such as 0.92")
    return float(text)


def _speed(text: str) -> float:
    if not re.fullmatch(r"\d{0,6}\.?\d{1,6}", text.strip()) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens a second, such as 20")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_model_arguments(parser)
    parser.add_argument("--gpu", help=f"{', '.join(NAMED_GPUS)}; default: this machine's")
    parser.add_argument("--users", type=positive, metavar="N", help="find the fewest GPUs for N requests at once")
    parser.add_argument(
        "--min-tokens-per-second", type=_speed, metavar="N", help="find the fewest GPUs that give each user this speed"
    )
    parser.add_argument("--backend", type=settings.normalize, choices=settings.BACKENDS)
    parser.add_argument("--speculative", action="store_true", help="with the draft that vLLM's recipe uses")
    parser.add_argument("--fp8-dense", action="store_true", help="round 16-bit attention and shared experts to FP8")
    parser.add_argument("--no-aiter", action="store_true", help="plan for a ROCm machine that lacks AITER")
    bench = parser.add_argument_group("the load, as for vllm bench")
    unless = "; with only --users, what fills --max-model-len"
    bench.add_argument("--input-len", type=tokens, metavar="TOKENS", help=f"default: {CHAT.input_len}{unless}")
    bench.add_argument("--output-len", type=tokens, metavar="TOKENS", help=f"default: {CHAT.output_len}{unless}")
    bench.add_argument(
        "--cached-len",
        type=partial(tokens, least=0),
        metavar="TOKENS",
        help="a shared prefix that comes before the input",
    )
    bench.add_argument(
        "--max-concurrency",
        type=positive,
        metavar="N",
        help=f"requests at once on one replica; default: {USUAL_CONCURRENCY}",
    )
    serve = parser.add_argument_group("as for vllm serve")
    serve.add_argument("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto")
    serve.add_argument("--kv-cache-dtype", choices=KV_DTYPES)
    serve.add_argument("--max-model-len", type=_length, metavar="TOKENS", help="default: the longest that fits")
    serve.add_argument("--max-num-batched-tokens", type=tokens, metavar="TOKENS")
    serve.add_argument("--max-num-seqs", type=positive, metavar="N")
    serve.add_argument("--gpu-memory-utilization", type=_share, metavar="SHARE")
    serve.add_argument("--pipeline-parallel-size", "-pp", type=positive, metavar="N")
    serve.add_argument("--data-parallel-size", "-dp", type=positive, metavar="N")
    serve.add_argument("--decode-context-parallel-size", "-dcp", type=positive, metavar="N")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    emit_report(arguments.json, make_report(arguments), plan_text.print_report)
    return 0
