"""Reports go to standard output, and progress to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def progress(items: Iterable[_Item], description: str, total: int | None = None) -> Iterable[_Item]:
    """A bar on a terminal, and nothing elsewhere."""
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    bar: Iterable[_Item] = tqdm(items, description, total, leave=False)
    return bar


def say(line: str) -> None:
    """To standard error, above any bar."""
    from tqdm import tqdm

    tqdm.write(line, sys.stderr)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [headings, *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
