"""Check the kernels against their reference on this machine, and list the overlays. For a bug report."""

import argparse
from typing import Any

from vllm_kimi_plugin.cli.output import emit_report, print_table
from vllm_kimi_plugin.selection.gauges import PREFIX, Gauges
from vllm_kimi_plugin.tools.check import check_machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("--portable", action="store_true", help="check the portable variant in place of the fast one")
    parser.add_argument("--server", metavar="URL", help="add what a running server chose, from its /metrics")


def _print_server(gauges: Gauges) -> None:
    rows = []
    for name, samples in gauges.items():
        for sample in samples:
            labels = " ".join(f"{key}={text!r}" for key, text in sample.items() if isinstance(text, str))
            rows.append((PREFIX + name, f"{sample['value']:.4g}", sample["workers"], labels))
    print()
    print_table(("Server's gauge", "Value", "Workers", "Labels"), rows)


def _print(report: dict[str, Any]) -> None:
    print("Versions:", ", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    chosen = " ".join(f"{name}={value}" for name, value in report["settings"].items())
    print(f"GPU: {report['gpu']}\nSettings: {chosen or 'none'}\n")
    rows = [(one["layout"], one["layer"], one["failure"] or f"ok, {one['error']:.2%} off") for one in report["kernels"]]
    print_table(("Kernels", "Layer", "Result"), rows)
    print()
    rows = [(one["name"], one["target"].rpartition(".")[2], one["state"]) for one in report["overlays"]]
    print_table(("Overlay", "Target", "State"), rows)
    if report["missing"]:
        print()
        print_table(
            ("With this vLLM, the plugin does without", "Why"),
            [(one["feature"], one["why"]) for one in report["missing"]],
        )
    if report["server"]:
        _print_server(report["server"])
    print("\nPASSED" if report["passed"] else "\nFAILED")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    report = check_machine(arguments.portable, arguments.server)
    emit_report(arguments.json, report, _print)
    return int(not report["passed"])
