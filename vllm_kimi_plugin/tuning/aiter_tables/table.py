"""AITER's CSV format, and its rule for looking up a row."""

import csv
import io
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.settings import data_folder
from vllm_kimi_plugin.storage import read_text

COLUMNS = (
    "gfx", "cu_num", "M", "N", "K", "libtype", "kernelId", "splitK", "us", "kernelName", "tflops", "bw", "errRatio",
)  # fmt: skip
_PLACES = {column: place for place, column in enumerate(COLUMNS)}
_TUNERS_LINE = re.compile(r"^((gfx\w+),(\d+),(\d+),(\d+),(\d+)(?:,[!#-+\--~]*){8})$", re.MULTILINE)
_FRACTIONS = ("us", "tflops", "bw", "errRatio")
FORMAT_VERSION = 1
"""That of the imported tables."""
POWERS_OF_TWO = tuple(2**power for power in range(15))
_ARCH_BY_UNITS = {80: "gfx942", 304: "gfx942", 256: "gfx950"}


class TableKind(NamedTuple):
    """One of AITER's two tables for block FP8 GEMMs."""

    name: str
    stem: str
    variable: str


BLOCK_SCALE = TableKind("blockscale", "a8w8_blockscale_tuned_gemm", "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE")
PRESHUFFLED = TableKind(
    "bpreshuffle", "a8w8_blockscale_bpreshuffle_tuned_gemm", "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE"
)
KINDS = (BLOCK_SCALE, PRESHUFFLED)


class Key(NamedTuple):
    gfx: str
    units: int
    m: int
    n: int
    k: int


Row = Mapping[str, str]
Table = dict[Key, Row]


class _Line(Row):
    """A row just as AITER's tuner writes it, left as text. Every start copies 40,000 and looks into few."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __getitem__(self, column: str) -> str:
        return self.text.split(",")[_PLACES[column]]

    def __iter__(self) -> Iterator[str]:
        return iter(COLUMNS)

    def __len__(self) -> int:
        return len(COLUMNS)


def whole_number(row: dict[str, str], column: str, least: int = 1) -> int:
    """Also writes it back without the ".0" that a spreadsheet may add."""
    text = row.get(column, "").removesuffix(".0")
    if not text.isdecimal() or (number := int(text)) < least:
        raise ValueError(f"{column} must be a whole number from {least}, and is {row.get(column, '')!r}")
    row[column] = str(number)
    return number


def _key(row: dict[str, str]) -> Key:
    units, m, n, k = (whole_number(row, column) for column in ("cu_num", "M", "N", "K"))
    row["gfx"] = (row.get("gfx") or _ARCH_BY_UNITS.get(units, "")).lower()
    if not row["gfx"].startswith("gfx"):
        raise ValueError(f"gfx must name an architecture such as gfx942, and is {row['gfx']!r}")
    return Key(row["gfx"], units, m, n, k)


def _ends_early(column: str, cell: str) -> bool:
    """Of a last cell with no line break after it, which an editor may leave too."""
    is_ck = column == "kernelName" and _library_of(cell) == "ck"
    return not re.search(r"_v\d$", cell) if is_ck else not cell or cell.endswith((".", ","))


def _library_of(name: str) -> str:
    """Tuners wrote no libtype while CK was the only one."""
    return "cktile" if "_cktile_" in name else "ck" if name.startswith("a8w8_blockscale_") else ""


def read_rows(path: Path) -> Iterator[tuple[int, Key, dict[str, str]]]:
    """Yield each row of a CSV file with its line number and its key."""
    names, text = {column.lower(): column for column in COLUMNS}, read_text(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    unended_line = text.count("\n") + 1
    try:
        filled = filter(any, (list(map(str.strip, line)) for line in lines))
        header = [names.get(name.lower(), name) for name in next(filled, [])]
        if missing := [column for column in ("cu_num", "M", "N", "K") if header.count(column) != 1]:
            raise ValueError(f"the first row must be a header with each of these once: {', '.join(missing)}")
        width = max(place for place, name in enumerate(header, 1) if name)
        if twice := [name for name in COLUMNS if header.count(name) > 1]:
            raise ValueError(f"the header has {twice[0]} twice")
        for cells in filled:
            if len(cells) < width or any(cells[len(header) :]):
                hint = ". Is the file cut off?" * (len(cells) < width)
                raise ValueError(f"the row has {len(cells)} cells and the header {width}{hint}")
            if lines.line_num == unended_line and _ends_early(header[width - 1], cells[width - 1]):
                raise ValueError(f"the file ends in this row's {header[width - 1]}. Is it cut off?")
            row = dict(zip(header, cells, strict=False))
            row.pop("", None)
            if "kernelName" in row and not row.get("libtype"):
                row["libtype"] = _library_of(row["kernelName"])
            if delimiter == ";":
                # Spreadsheets write semicolons where the comma is the decimal mark.
                row |= {column: row[column].replace(",", ".") for column in _FRACTIONS if column in row}
            yield lines.line_num, _key(row), row
    except (ValueError, csv.Error) as error:
        raise PluginError(f"{path}:{max(1, lines.line_num)}: {error}") from error


def _keyed_rows(path: Path) -> Iterator[tuple[Key, Row]]:
    header, _, body = read_text(path).strip().partition("\n")
    lines = _TUNERS_LINE.findall(body)
    if header != ",".join(COLUMNS) or len(lines) != body.count("\n") + 1:
        return ((key, row) for _, key, row in read_rows(path))
    return ((Key(gfx, int(units), int(m), int(n), int(k)), _Line(text)) for text, gfx, units, m, n, k in lines)


def read_tables(paths: Iterable[Path]) -> Table:
    """Read several files into one table. Where keys repeat, the first row wins."""
    table: Table = {}
    for path in paths:
        for key, row in _keyed_rows(path):
            table.setdefault(key, row)
    return table


def to_csv(rows: Iterable[Mapping[str, object]], columns: Iterable[str] = COLUMNS) -> str:
    """Columns that AITER may add later are kept."""
    rows, text = list(rows), io.StringIO()
    header = tuple(dict.fromkeys([*columns, *(name for row in rows if type(row) is not _Line for name in row)]))
    writer = csv.DictWriter(text, header, lineterminator="\n")
    writer.writeheader()
    ending = "," * (len(header) - len(COLUMNS)) + "\n"
    takes_lines = header[: len(COLUMNS)] == COLUMNS
    for row in rows:
        if takes_lines and type(row) is _Line:
            text.write(row.text + ending)
        else:
            writer.writerow(dict(row))
    return text.getvalue()


def tried_sizes(m: int, n: int) -> tuple[int, int, int]:
    """Return the values of M that AITER tries, in order."""
    step = 16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 4096 else 128
    return m, -(-m // step) * step, 8192 if m > 8192 and n > 4096 else 1 << (m - 1).bit_length()


def look_up(table: Container[Key], key: Key) -> Key | None:
    return next((found for m in tried_sizes(key.m, key.n) if (found := key._replace(m=m)) in table), None)


# Every M is looked up like one of these, unless it has a row of its own.
DISTINCT_SIZES = tuple(sorted({*range(1, 17), *(tried_sizes(m, 1)[1] for m in range(16, POWERS_OF_TWO[-1] + 1, 16))}))


def imported_path(kind: TableKind) -> Path:
    """Return the file that holds the rows of this table that the user has imported."""
    return data_folder() / "aiter" / f"v{FORMAT_VERSION}" / f"{kind.stem}.csv"
