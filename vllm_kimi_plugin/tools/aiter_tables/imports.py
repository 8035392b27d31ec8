"""Rows that the user has measured or was given."""

import math
import re
from pathlib import Path

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.storage import locked, write_atomically
from vllm_kimi_plugin.tuning.aiter_tables.table import (
    BLOCK_SCALE,
    PRESHUFFLED,
    Table,
    TableKind,
    imported_path,
    read_rows,
    read_tables,
    to_csv,
    whole_number,
)

MAX_ERROR_RATIO = 0.05
"""The share of wrong results above which AITER's own tuner drops a kernel."""
_LIBRARIES = {BLOCK_SCALE: ("ck", "cktile"), PRESHUFFLED: ("ck", "cktile", "asm", "opus", "triton", "flydsl")}


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _check(row: dict[str, str], kind: TableKind) -> None:
    for column in ("kernelId", "splitK"):
        whole_number(row, column, least=0)
    name, row["libtype"] = row.get("kernelName", ""), row.get("libtype", "").lower()
    if row["libtype"] not in _LIBRARIES[kind]:
        raise ValueError(f"libtype must be one of {', '.join(_LIBRARIES[kind])}, and is {row['libtype']!r}")
    ck = "a8w8_blockscale_bpreshuffle_1x" if kind == PRESHUFFLED else "a8w8_blockscale_1x"
    prefix = {"ck": ck, "cktile": "a8w8_blockscale_"}.get(row["libtype"], "")
    if not re.fullmatch("[!-~]+", name) or not name.startswith(prefix):
        raise ValueError(f"kernelName {name!r} is no kernel of the {kind.name} table")
    if not 0 <= _number(row.get("errRatio") or "0") <= MAX_ERROR_RATIO:
        raise ValueError(
            f"errRatio, the share of wrong results, must be from 0 to {MAX_ERROR_RATIO}, and is {row['errRatio']!r}"
        )
    if not 0 < _number(row.get("us", "")) < math.inf:
        raise ValueError(f"us must be a measured time above 0, and is {row.get('us', '')!r}")


def import_table(path: Path, kind: TableKind | None) -> tuple[TableKind, int]:
    """Keep all of a file's rows or none, and return their table and number. They replace rows with the same key."""
    rows = list(read_rows(path))
    if not rows:
        raise PluginError(f"{path} has no rows")
    names = [path.name, *(row.get("kernelName", "") for _, _, row in rows)]
    kind = kind or (PRESHUFFLED if any("bpreshuf" in name.lower() for name in names) else BLOCK_SCALE)
    table: Table = {}
    for line, key, row in rows:
        try:
            _check(row, kind)
            if table.setdefault(key, row) != row:
                raise ValueError(
                    f"line {next(first for first, other, _ in rows if other == key)} has another row for this shape"
                )
        except ValueError as error:
            raise PluginError(f"{path}:{line}: {error}") from error

    target = imported_path(kind)
    with locked(target):
        # An empty file, as a power cut leaves it, has nothing to lose.
        earlier = read_tables([target] if target.exists() and target.stat().st_size else [])
        kept = {**earlier, **table}
        write_atomically(target, to_csv(kept[key] for key in sorted(kept)))
    return kind, len(table)
