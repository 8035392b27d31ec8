"""The arguments that several commands share."""

import argparse
from typing import Any


def positive(text: str) -> int:
    """Parse a count that the user typed."""
    if not text.strip().isdecimal() or not 0 < int(text) <= 2**20:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**20}")
    return int(text)


def add_command(commands: Any, name: str, summary: str | None) -> argparse.ArgumentParser:
    """Add a command, or an action of one. Each takes `--json`, and an action's default must not undo its command's."""
    command: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    command.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the report as JSON")
    return command


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the model and its layout, as `plan` and `tune` take them."""
    parser.add_argument("model", metavar="MODEL", help="a folder, a config.json or a hub id")
    parser.add_argument(
        "--gpus", type=positive, help="how many; default: this machine's, or with --gpu the fewest that fit"
    )
    parser.add_argument("--tensor-parallel-size", type=positive, metavar="N", help="default: as wide as a node allows")
    parser.add_argument("--enable-expert-parallel", action="store_true")
