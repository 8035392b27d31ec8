"""The arguments that several commands share."""

import argparse
import re
from typing import Any

_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def positive(text: str) -> int:
    """Parse a count that the user typed."""
    if not text.strip().isdecimal() or not 0 < int(text) <= 2**20:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**20}")
    return int(text)


def tokens(text: str, least: int = 1) -> int:
    """Parse a number of tokens, with vLLM's suffixes: 256k is 256,000 and 256K is 262,144."""
    match = re.fullmatch(r"(\d{1,9})([kKmM]?)", text.strip())
    if not match or not least <= (count := int(match[1]) * _UNITS[match[2]]) <= 2**30:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens, such as 262144 or 256K")
    return count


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
    parser.add_argument(
        "--tensor-parallel-size", "-tp", type=positive, metavar="N", help="default: as wide as a node allows"
    )
    parser.add_argument("--enable-expert-parallel", "-ep", action="store_true")
