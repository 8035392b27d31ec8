"""AITER's CSV format, and its rule for looking up a row."""

import csv
import io
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_kimi_plugin.errors import PluginError

COLUMNS = (
    "gfx",
    "cu_num",
    "M",
    "N",
    "K",
    "libtype",
    "kernelId",
    "splitK",
    "us",
    "kernelName",
    "tflops",
    "bw",
    "errRatio",
)
_FRACTIONS = ("us", "tflops", "bw", "errRatio")
POWERS_OF_TWO = tuple(2**power for power in range(15))
_ARCH_BY_UNITS = {80: "gfx942", 304: "gfx942", 256: "gfx950"}


class Kind(NamedTuple):
    name: str
    stem: str
    variable: str


BLOCK_SCALE = Kind("blockscale", "a8w8_blockscale_tuned_gemm", "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE")
PRESHUFFLED = Kind(
    "bpreshuffle", "a8w8_blockscale_bpreshuffle_tuned_gemm", "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE"
)
KINDS = (BLOCK_SCALE, PRESHUFFLED)


class Key(NamedTuple):
    gfx: str
    units: int
    m: int
    n: int
    k: int


Row = dict[str, str]
Table = dict[Key, Row]


def whole_number(row: Row, column: str, least: int = 1) -> int:
    """Also writes it back without the ".0" that a spreadsheet may add."""
    text = row.get(column, "").removesuffix(".0")
    if not text.isdecimal() or (number := int(text)) < least:
        raise ValueError(f"{column} must be a whole number from {least}, and is {row.get(column, '')!r}")
    row[column] = text
    return number


def _key(row: Row) -> Key:
    sizes = row.get("cu_num", ""), row.get("M", ""), row.get("N", ""), row.get("K", "")
    # The first way is for speed: AITER has 40,000 rows, which every start reads.
    if all(map(str.isdecimal, sizes)) and "0" not in sizes:
        units, m, n, k = map(int, sizes)
    else:
        units, m, n, k = (whole_number(row, column) for column in ("cu_num", "M", "N", "K"))
    row["gfx"] = (row.get("gfx") or _ARCH_BY_UNITS.get(units, "")).lower()
    if not row["gfx"].startswith("gfx"):
        raise ValueError(f"gfx must name an architecture such as gfx942, and is {row['gfx']!r}")
    return Key(row["gfx"], units, m, n, k)


def read_rows(path: Path) -> Iterator[tuple[int, Key, Row]]:
    """Each with its line number."""
    names = {column.lower(): column for column in COLUMNS}
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PluginError(f"cannot read {path} as UTF-8 text: {error}") from error
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        filled = filter(any, (list(map(str.strip, line)) for line in lines))
        header = [names.get(name.lower(), name) for name in next(filled, [])]
        if missing := [column for column in ("cu_num", "M", "N", "K") if header.count(column) != 1]:
            raise ValueError(f"the first row must be a header with each of these once: {', '.join(missing)}")
        for cells in filled:
            if any(cells[len(header) :]):
                raise ValueError(f"the row has {len(cells)} cells and the header {len(header)}")
            row = dict(zip(header, cells, strict=False))
            row.pop("", None)
            if delimiter == ";":
                # Spreadsheets write semicolons where the comma is the decimal mark.
                row |= {column: row[column].replace(",", ".") for column in _FRACTIONS if column in row}
            yield lines.line_num, _key(row), row
    except (ValueError, csv.Error) as error:
        raise PluginError(f"{path}:{max(1, lines.line_num)}: {error}") from error


def read_tables(paths: Iterable[Path]) -> Table:
    """Where keys repeat, the first row wins."""
    table: Table = {}
    for path in paths:
        for _, key, row in read_rows(path):
            table.setdefault(key, row)
    return table


def to_csv(rows: Iterable[Mapping[str, object]], columns: Iterable[str] = COLUMNS) -> str:
    """Columns that AITER may add later are kept."""
    rows, text = list(rows), io.StringIO()
    header = list(dict.fromkeys([*columns, *(name for names in dict.fromkeys(map(tuple, rows)) for name in names)]))
    writer = csv.writer(text, lineterminator="\n")
    for cells in (header, *([row.get(name, "") for name in header] for row in rows)):
        # The writer takes four times as long, and only a cell that needs quotes needs it.
        line = ",".join(map(str, cells))
        if line.count(",") >= len(header) or '"' in line or "\n" in line:
            writer.writerow(cells)
        else:
            text.write(line + "\n")
    return text.getvalue()


def tried_sizes(m: int, n: int) -> tuple[int, int, int]:
    """The values of M that AITER tries, in order."""
    step = 16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 4096 else 128
    return m, -(-m // step) * step, 8192 if m > 8192 and n > 4096 else 1 << (m - 1).bit_length()


def look_up(table: Container[Key], key: Key) -> Key | None:
    return next((found for m in tried_sizes(key.m, key.n) if (found := key._replace(m=m)) in table), None)


# Every M is looked up like one of these, unless it has a row of its own.
DISTINCT_SIZES = tuple(sorted({*range(1, 17), *(tried_sizes(m, 1)[1] for m in range(16, POWERS_OF_TWO[-1] + 1, 16))}))
