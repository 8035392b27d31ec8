"""Reports go to standard output, and progress to standard error."""

import json
import sys
from collections.abc import Iterable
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
