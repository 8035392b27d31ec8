"""Print reports to standard output."""

import json
from collections.abc import Callable, Sequence
from typing import Any


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def emit_report(as_json: bool, report: Any, print_text: Callable[[Any], None]) -> None:
    """Print a command's report as JSON, or for people."""
    (print_json if as_json else print_text)(report)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [headings, *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
