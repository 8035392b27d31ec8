"""Show the progress of long work on standard error."""

import sys
from collections.abc import Iterable
from typing import TypeVar

_Item = TypeVar("_Item")


def progress(items: Iterable[_Item], description: str, total: int | None = None) -> Iterable[_Item]:
    """Iterate over the items with a bar on a terminal, and with nothing elsewhere."""
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    bar: Iterable[_Item] = tqdm(items, description, total, leave=False)
    return bar


def say(line: str) -> None:
    """Write a line to standard error, above any bar."""
    from tqdm import tqdm

    tqdm.write(line, sys.stderr)
