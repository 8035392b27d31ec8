"""Search tile configs for a model on this GPU, race the winner against vLLM, and save the result for `auto`."""

import argparse
import sys
from typing import Any

from vllm_kimi_plugin.cli.arguments import add_model_arguments
from vllm_kimi_plugin.cli.output import emit_report
from vllm_kimi_plugin.tools.bench.peers import SOURCES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_model_arguments(parser)
    parser.add_argument("--peers", choices=SOURCES, default="vllm", help="default: %(default)s")
    parser.add_argument("--again", action="store_true", help="measure anew what the profile already has")


def _print(report: dict[str, Any]) -> None:
    for result in report["layers"]:
        ranking = ", then ".join(result["ranking"]) or "tuned, with no peer to race"
        print(f"{result['format']} {result['kind']} {result['shape']}: {ranking}")
        print(f"  `adaptive` multiplies in FP8 from {result['fp8_from_tokens']} tokens.")
        if result["untimed"]:
            print(f"  Not timed: {', '.join(result['untimed'])}. --again tries anew, and logs why a peer fails.")
        if not result["decides"]:
            print(f"  This decides nothing, so `auto` stays with {result['default']}.")
    print("Saved {profile}. `vllm serve` reads it with {layout}.".format(**report))


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    from vllm_kimi_plugin.tools.bench.tune import tune

    layout = arguments.gpus, arguments.tensor_parallel_size, arguments.enable_expert_parallel
    report = tune(arguments.model, *layout, arguments.peers, arguments.again)
    emit_report(arguments.json, report, _print)
    missed = sorted({one["default"] for one in report["layers"] if one["default"] in one["untimed"]})
    if missed:
        print(f"vllm-kimi: {', '.join(missed)}, which `auto` runs, could not be timed", file=sys.stderr)
    return int(bool(missed))
