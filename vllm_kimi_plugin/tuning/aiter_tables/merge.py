"""One table for AITER: the user's rows, then AITER's, then the predicted ones.

Given several files, AITER would drop its own tables, rewrite the sources on a duplicate key, and
merge into a file that all processes share.
"""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.models.parts import Family
from vllm_kimi_plugin.settings import cache_folder
from vllm_kimi_plugin.storage import write_atomically
from vllm_kimi_plugin.tuning.aiter_tables.installed import Aiter, suits
from vllm_kimi_plugin.tuning.aiter_tables.table import (
    DISTINCT_SIZES,
    Key,
    Table,
    TableKind,
    imported_path,
    look_up,
    read_tables,
    to_csv,
    tried_sizes,
)

COVERED_MODELS = (Family.KIMI_K2, Family.KIMI_K3, Family.DEEPSEEK_V4, Family.DEEPSEEK_V32)
"""The tables that ship have rows for these families."""
SHIPPED = Path(str(resources.files("vllm_kimi_plugin.tuning_tables"))) / "aiter"
SAME_UNITS, OTHER_UNITS = "predicted", "predicted_from_other_cu_count"
STATES = ("measured", "predicted", "fallback", "missing")
_LARGEST_DECODE = 512
"""Up to here few tiles fill any GPU, so the best one depends little on how many units it has."""
_LARGEST_M = {
    "predicted": {SAME_UNITS: math.inf, OTHER_UNITS: _LARGEST_DECODE},
    "all": {SAME_UNITS: math.inf, OTHER_UNITS: math.inf},
}


def _falls_back(key: Key, fallback_from: int | None) -> bool:
    return fallback_from is not None and key.m >= fallback_from


@contextmanager
def or_aiters_own(kind: TableKind) -> Iterator[None]:
    """Warn and leave AITER its own table if the block fails, since a table is never a reason to stop a server."""
    try:
        yield
    except (PluginError, OSError) as error:
        # A Ray worker inherits the name of a file on the driver's machine.
        named = os.environ.get(kind.variable, "")
        if os.path.basename(named).startswith(f"{kind.stem}-") and not os.path.exists(named):
            del os.environ[kind.variable]
        logger.warning("vllm-kimi: AITER keeps its own %s table: %s", kind.name, error)


def write_table(kind: TableKind, text: str) -> Path:
    """Write a table under a name of its content, so that two servers never disagree about a file."""
    path = cache_folder() / f"{kind.stem}-{hashlib.sha256(text.encode()).hexdigest()[:16]}.csv"
    write_atomically(path, text)
    return path


def install_table(kind: TableKind, text: str) -> Path:
    """Write a table, and tell AITER."""
    path = write_table(kind, text)
    os.environ[kind.variable] = str(path)
    return path


@dataclass(frozen=True)
class Merged:
    """One of AITER's tables, with the user's rows and the predicted ones."""

    kind: TableKind
    users: Table
    measured: Table
    """The user's rows and AITER's."""
    predicted: Table
    fallback_from: int | None

    def state(self, key: Key) -> str:
        """Return which of STATES the table is in for this GEMM."""
        if look_up(self.measured, key):
            return "measured"
        if look_up(self.predicted, key):
            return "predicted"
        return "fallback" if _falls_back(key, self.fallback_from) else "missing"

    def text(self) -> str:
        """Return the table as CSV, with the measured rows first."""
        return to_csv([*self.measured.values(), *self.predicted.values()])

    def install(self) -> Path:
        """Write the table, point AITER at it, and return the file's path."""
        return install_table(self.kind, self.text())


def _shadows(key: Key, measured: Table) -> bool:
    """Whether some M would stop at this key before it reached a measured row."""
    if key in measured:
        return True
    for m in (*range(1, 17), key.m) if key.m <= 16 else (key.m,):
        sizes, found = tried_sizes(m, key.n), look_up(measured, key._replace(m=m))
        if found and key.m in sizes[: sizes.index(found.m)]:
            return True
    return False


def _place(rows: Table, measured: Table, fallback_from: int | None) -> Table:
    def is_free(key: Key) -> bool:
        return not _shadows(key, measured) and not _falls_back(key, fallback_from)

    placed = {key: row for key, row in rows.items() if is_free(key)}
    # A row that had to go still serves the smaller sizes that nothing else reaches.
    for key in sorted(rows.keys() - placed.keys()):
        for smaller in (key._replace(m=m) for m in DISTINCT_SIZES if key.m // 2 < m <= key.m):
            if not look_up(measured, smaller) and not look_up(placed, smaller) and is_free(smaller):
                placed[smaller] = {**rows[key], "M": str(smaller.m)}
    return placed


def _shipped(kind: TableKind, mode: str) -> Table:
    rows: Table = {}
    for folder, largest in _LARGEST_M.get(mode, {}).items():
        table = read_tables(filter(Path.exists, [SHIPPED / folder / f"{kind.stem}.csv"]))
        rows |= {key: row for key, row in table.items() if key.m <= largest}
    return rows


def _warn_of_unbuilt_kernels(kind: TableKind, gfx: str, users: Table, own: Table, built: set[str]) -> None:
    # CK Tile's kernels are in another module, which AITER builds from its rows too.
    tiled = {row.get("kernelName") for key, row in own.items() if key.gfx == gfx and row.get("libtype") == "cktile"}
    yours = (row for key, row in users.items() if key.gfx == gfx and row.get("libtype") in ("ck", "cktile"))
    if unknown := {row.get("kernelName") for row in yours} - built - tiled:
        logger.warning(
            "vllm-kimi: your %s rows name %d kernels that AITER has only after AITER_REBUILD=1", kind.name, len(unknown)
        )


def merge(kind: TableKind, aiter: Aiter, gfx: str, mode: str) -> Merged:
    """Join AITER's rows with the user's and the predicted ones. `mode` is a value of VLLM_KIMI_AITER_TABLES."""
    named = [Path(path) for path in os.environ.get(kind.variable, "").split(os.pathsep) if path.strip()]
    # One in the cache is our own, inherited from a parent process.
    paths = [path for path in named if path.parent != cache_folder()]
    users, own = read_tables([*paths, *filter(Path.exists, [imported_path(kind)])]), aiter.table(kind)
    measured = {**own, **users}

    built = aiter.ck_kernels(kind, own)
    if users:
        _warn_of_unbuilt_kernels(kind, gfx, users, own, built)
    usable = {
        key: row
        for key, row in _shipped(kind, mode).items()
        if key.gfx == gfx and row["kernelName"] in built and suits(kind, row, key)
    }
    fallback_from = aiter.fallback_from(kind, gfx)
    return Merged(kind, users, measured, _place(usable, measured, fallback_from), fallback_from)
