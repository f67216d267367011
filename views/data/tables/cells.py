"""Read the cells of a CSV, TSV or Parquet file as text."""

import glob
import gzip
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mesh.errors import BadValue
from mesh.schema import suggest
from mesh.views.data.arrays import READ_BYTES, Array, reading, usable_memory
from mesh.views.data.report import listing, quoted, warn
from mesh.views.data.tables.layout import Layout, Row, find_layout
from mesh.views.spec.features import name_key

_TEXT = np.dtypes.StringDType()
#: What NumPy takes for a cell of text, however short.
_CELL_BYTES = 16
_BLOCK_CELLS, _LEAST_BLOCK_ROWS = 1 << 16, 256
_UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
_DUCKDB: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}


class Table:
    """Rows are counted below the header, and without the empty ones."""

    def __init__(self, path: Path, has_header: bool | None = True) -> None:
        """With `has_header` None, the first row is a header unless it has a number."""
        self.path, self.rows, self.has_comma = path, 0, False
        self._blocks: list[Array] = []
        #: For each length of row that is less than the width, the first row that has it.
        self._short_rows: dict[int, int] = {}
        if not path.is_file():
            raise BadValue(f"cannot read {path}: there is no such file")
        if not path.stat().st_size:
            raise BadValue(f"{path} is empty")
        self.is_text = path.suffix.lower() not in (".parquet", ".pq")
        with reading(path):
            if self.is_text:
                self._read_text(has_header)
            else:
                self._take(_parquet(path))
        if not self.rows:
            raise BadValue(f"{path} has no rows below its header")

    def find(self, name: str) -> int:
        if name in self._places:
            return self._places[name]
        key = _key(name)
        if len(places := self._places_by_key.get(key, [])) > 1 or (places and f"{key}_1" in self._renamed):
            raise BadValue(f"{self.path} has several columns that {name!r} may mean; rename one")
        if not places:
            hint = suggest(name, self.columns, "its header has" if self.header else "they are named")
            hint += "; if it has no header, set data.header = false" * (
                name.isdecimal() and bool(self.header)
            )
            raise BadValue(f"{self.path} has no column {name!r}; {hint}")
        return places[0]

    def has(self, name: str) -> bool:
        return _key(name) in self._places_by_key

    def rename(self, names: list[str]) -> None:
        self.columns, self._places = names, {name: place for place, name in enumerate(names)}
        self._places_by_key: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            self._places_by_key[_key(name)].append(place)

    def is_unnamed(self, place: int) -> bool:
        return bool(self.header and _UNNAMED.fullmatch(self.header[place]))

    def is_blank(self, place: int) -> bool:
        """Whether a column has neither a name nor a value."""
        return (self.is_unnamed(place) or not self.header) and not any(
            (np.strings.strip(block[:, place]) != "").any() for block in self._blocks
        )

    def cells(self, place: int) -> Array:
        """Without the spaces around them."""
        if short := [row for length, row in self._short_rows.items() if length <= place]:
            raise BadValue(f"{self.where(min(short), place)}: the row ends before this column")
        stripped: Array = np.strings.strip(np.concatenate([block[:, place] for block in self._blocks]))
        return stripped

    @property
    def last_row(self) -> Row:
        return [cell.strip() for cell in self._blocks[-1][-1].tolist()]

    def drop_last_row(self) -> None:
        self._blocks[-1], self.rows = self._blocks[-1][:-1], self.rows - 1
        self._short_rows = {length: row for length, row in self._short_rows.items() if row < self.rows}

    def where(self, row: int, place: int | None = None) -> str:
        column = "" if place is None else f", column {quoted(self.columns[place])}"
        return f"{self.path}, row {row + 1}{' below the header' * bool(self.header)}{column}"

    def _read_text(self, has_header: bool | None) -> None:
        opener = _opener(self.path)
        with opener(self.path, "rb") as file:
            _check_size(self.path, file)
        try:
            with opener(self.path, "rt", encoding="utf-8-sig", newline="") as file:
                self._take(find_layout(file, has_header))
        except UnicodeDecodeError as error:
            raise BadValue(
                f"cannot read {self.path}: it is not text in UTF-8; save it as CSV UTF-8"
            ) from error

    def _take(self, layout: Layout) -> None:
        width, self.skipped, self.separator = layout.width, layout.skipped, layout.separator
        #: As the file has it. Empty if there is none.
        self.header = [name.strip() for name in (layout.names + [""] * width)[:width]] * bool(layout.names)
        names, self._renamed = _unique(self.header)
        self.rename(names or list(map(str, range(width))))
        memory, at_once = usable_memory(), max(_LEAST_BLOCK_ROWS, _BLOCK_CELLS // max(width, 1))
        while rows := list(islice(layout.rows, at_once)):
            if (self.rows + len(rows)) * width * _CELL_BYTES > memory:
                raise _too_large(self.path)
            for index, row in enumerate(rows):
                text = "".join(row)
                self.has_comma |= "," in text
                if self.is_text and "\n" in text:
                    self._check_quotes(row, self.rows + index, width)
                if len(row) != width:
                    rows[index] = self._squared(row, self.rows + index, layout)
            self._blocks.append(np.array(rows, _TEXT))
            self.rows += len(rows)
        if layout.footer:
            notes = listing([*map(quoted, layout.footer)])
            warn(f"{self.path}: left out, as notes at its end: {notes}")

    def _squared(self, row: Row, number: int, layout: Layout) -> Row:
        if any(map(str.strip, row[layout.width :])):
            raise BadValue(f"{self.where(number)}: it has a cell under no column's name")
        if len(row) < layout.width:
            # Between spaces, a gap cannot be told from a row that ends early.
            self._short_rows.setdefault(0 if layout.separator == " " else len(row), number)
        return (row + [""] * layout.width)[: layout.width]

    def _check_quotes(self, row: Row, number: int, width: int) -> None:
        """A quote that is left open makes one cell of every row up to the next quote."""
        for place, cell in enumerate(row[:width]):
            if "\n" in cell and _is_like_rows(cell, width - 1):
                raise BadValue(
                    f"{self.where(number, place)}: a quote is left open, "
                    "and the cell runs on into the rows below"
                )


def _opener(path: Path) -> Any:
    packing = path.resolve().suffix.lower()
    if packing != ".zst":
        return gzip.open if packing == ".gz" else open
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open


def _key(name: str) -> str:
    """Stored models name a column without a name as column0 or column00, and keep a header's #."""
    return re.sub(r"^# +|(?<=^column)0+(?=\d)", "", name_key(name))


def _unique(header: Row) -> tuple[list[str], set[str]]:
    """Of two names that differ only in case, the second gets _1. Also returns the keys of those."""
    names, seen, renamed = [], dict[str, int](), set()
    for place, name in enumerate(header):
        name = name or f"column{place}"
        while count := seen.get(name.lower(), 0):
            seen[name.lower()] += 1
            renamed.add(_key(name := f"{name}_{count}"))
        seen[name.lower()] = 1
        names.append(name)
    return names, renamed


def _parquet(path: Path) -> Layout:
    import duckdb

    name = str(path.resolve())
    # DuckDB splits a pattern at backslashes too, and so would read another file.
    if "\\" in name and glob.escape(name) != name:
        raise BadValue(f"cannot read {name}: a Parquet file's path cannot have both \\ and one of * ? [")
    database = duckdb.connect(config=_DUCKDB)
    database.execute("SET enable_progress_bar = false")
    source = database.read_parquet(glob.escape(name), hive_partitioning=False)
    if len(source) * len(source.columns) * _CELL_BYTES > usable_memory():
        raise _too_large(path)

    def rows() -> Iterator[Row]:
        with database:
            query = "SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM read_parquet(?, hive_partitioning = false)"
            database.execute(query, [glob.escape(name)])
            while block := database.fetchmany(_LEAST_BLOCK_ROWS):
                yield from (list(row) for row in block if any(map(str.strip, row)))

    return Layout(source.columns, len(source.columns), rows())


def _check_size(path: Path, file: Any) -> None:
    """Count the text and its cells first, which is far quicker than to run out of memory."""
    memory, text_bytes, cells = usable_memory(), 0, 0
    while piece := file.read(READ_BYTES):
        text_bytes += len(piece)
        cells += len(piece) - len(piece.translate(None, b",;\t|\n"))
        if max(text_bytes, cells * _CELL_BYTES) > memory:
            raise _too_large(path)


def _too_large(path: Path) -> BadValue:
    return BadValue(
        f"{path} is too large to read as a table in {usable_memory() / 2**30:.1f} GiB of memory; "
        "an .npz of the same numbers needs less"
    )


def _is_like_rows(cell: str, gaps: int) -> bool:
    """Whether most of a cell's whole lines, or else its two ends together, have a row's separators."""
    first, *inner, last = cell.split("\n")
    lines = [line for line in inner if line.strip()] or [first + last]
    return any(2 * sum(line.count(mark) == gaps for line in lines) > len(lines) for mark in ",;\t|" if gaps)
