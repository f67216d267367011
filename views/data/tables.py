"""Read CSV, TSV and Parquet files through DuckDB, which sniffs the dialect."""

import atexit
import functools
import glob
import gzip
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import duckdb
import numpy as np

from mesh.errors import BadValue
from mesh.program import Floats
from mesh.schema import suggest
from mesh.views.data.arrays import READ_BYTES, Array, reading, usable_memory
from mesh.views.spec.features import name_key

P = ParamSpec("P")
T = TypeVar("T")

_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    # DuckDB would spill a table that is too large into the working folder, until the disk is full.
    "temp_directory": "",
}
#: What DuckDB takes for a cell of text, however short.
_CELL_BYTES = 16
_INTERRUPT_WAIT_S = 1.0


def _query(method: Callable[Concatenate["Table", P], T]) -> Callable[Concatenate["Table", P], T]:
    """Run a method in a thread, so that this one takes signals: DuckDB's sniffer heeds none."""

    @functools.wraps(method)
    def run(table: "Table", /, *arguments: P.args, **options: P.kwargs) -> T:
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(method(table, *arguments, **options))
            except BaseException as error:
                outcome.set_exception(error)

        # An executor's thread would hold up the exit.
        thread = threading.Thread(target=work, name="table", daemon=True)
        thread.start()
        try:
            return outcome.result()
        except (duckdb.OutOfMemoryException, MemoryError) as error:
            raise _too_large(table.path) from error
        except duckdb.Error as error:
            cause = " ".join(str(error).split("Possible")[0].split())[:400]
            cause = "it is not in UTF-8; save it as CSV UTF-8" if "utf-8 encoded" in cause else cause
            raise BadValue(f"cannot read {table.path} as a table: {cause}") from error
        finally:
            if not outcome.done():
                table.interrupt()
                atexit.register(_abandon, thread)

    return run


def _abandon(thread: threading.Thread) -> None:
    """If the sniffer came back while Python shuts down, the process would abort. So it ends before that."""
    thread.join(_INTERRUPT_WAIT_S)
    if thread.is_alive():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


class Table:
    """Cells as text. Rows are counted from 1, below the header and without the empty ones."""

    def __init__(self, path: Path, header: bool | None = True) -> None:
        """With `header` None, the sniffer decides whether there is one."""
        self.path = path
        if not path.is_file():
            raise BadValue(f"cannot read {path}: there is no such file")
        if not path.stat().st_size:
            raise BadValue(f"{path} is empty")
        name, is_parquet = str(path.resolve()), path.suffix.lower() in (".parquet", ".pq")
        # DuckDB splits a pattern at backslashes too, and so would read another file.
        if "\\" in name and glob.escape(name) != name:
            raise BadValue(
                f"cannot read {name}: a table's path cannot have both \\ and one of * ? [; rename it"
            )
        if not is_parquet:
            _check_size(path)
        self._database = duckdb.connect(config=_CONFIG)
        self._load(glob.escape(name), is_parquet, header)

    def interrupt(self) -> None:
        """From any thread, end the query that is running."""
        self._database.interrupt()

    @_query
    def _load(self, pattern: str, is_parquet: bool, header: bool | None) -> None:
        self._database.execute("SET enable_progress_bar = false")
        if is_parquet:
            source = self._database.read_parquet(pattern, hive_partitioning=False)
            if len(source) * len(source.columns) * _CELL_BYTES > usable_memory():
                raise _too_large(self.path)
        else:
            source = self._database.read_csv(
                pattern,
                header=header,
                all_varchar=True,
                sample_size=-1,
                null_padding=True,
                strict_mode=False,
                escapechar='"',
                comment="",  # or a row that starts with #N/A is dropped without a word
                parallel=False,
                hive_partitioning=False,
            )
        self.columns: list[str] = [name.strip() for name in source.columns]
        # Columns go by position from here on, so that no name reaches a query.
        places = range(len(self.columns))
        cells = ", ".join(f"nullif(trim(#{i + 1}::VARCHAR, ' \t\u00a0'), '') AS c{i}" for i in places)
        filled = " OR ".join(f"c{i} IS NOT NULL" for i in places)
        source.project(cells).filter(filled).create("cells")
        if header:
            self._skip_title()
        self.rows = len(self._database.table("cells"))
        if not is_parquet:
            self._check_quotes()
        if not self.rows:
            raise BadValue(f"{self.path} has no rows below its header")

    @_query
    def is_blank(self, name: str) -> bool:
        """Whether a column has neither a name nor a value, as after a separator at the end of each line."""
        place = self.find(name)
        return self._is_unnamed(place) and not len(
            self._database.table("cells").filter(f"c{place} IS NOT NULL")
        )

    def find(self, name: str) -> int:
        if name in self.columns:
            return self.columns.index(name)
        key, keys = name_key(name), [name_key(column) for column in self.columns]
        if key not in keys:
            hint = suggest(name, self.columns, "its header has")
            raise BadValue(f"{self.path} has no column {name!r}; {hint}")
        # Of two names that differ only in case, DuckDB adds _1 to the second.
        if keys.count(key) > 1 or f"{key}_1" in keys:
            raise BadValue(f"{self.path} has several columns that {name!r} may mean; rename one")
        return keys.index(key)

    @_query
    def numbers(self, names: Sequence[str]) -> Floats:
        places = [self.find(name) for name in names]
        casts = ", ".join(
            f"coalesce(try_cast(c{place} AS DOUBLE), CASE lower(c{place}) WHEN 'true' THEN 1 "
            f"WHEN 'false' THEN 0 END, 'nan'::DOUBLE) AS n{i}"
            for i, place in enumerate(places)
        )
        values = np.empty((self.rows, len(places)), np.float32)
        with np.errstate(over="ignore"):
            for i, column in enumerate(self._database.table("cells").project(casts).fetchnumpy().values()):
                values[:, i] = column
        finite = np.isfinite(values)
        if not finite.all():
            row, i = divmod(int(finite.argmin()), len(places))
            raise self._bad_cell(row, places[i])
        return values

    @_query
    def words(self, name: str) -> Array:
        place = self.find(name)
        cells = self._database.table("cells").project(f"coalesce(c{place}, '') AS word").fetchnumpy()["word"]
        words = np.asarray(cells, dtype=object)
        if (words == "").any():
            raise self._bad_cell(int((words == "").argmax()), place)
        return words

    def _is_unnamed(self, place: int) -> bool:
        return self.columns[place].removeprefix("column").lstrip("0") == str(place).lstrip("0")

    def _skip_title(self) -> None:
        """A spreadsheet pads a title's row with separators, so that it passes for a header of one name."""
        places = range(1, len(self.columns))
        if not places or not all(map(self._is_unnamed, places)):
            return
        filled = " OR ".join(f"c{place} IS NOT NULL" for place in places)
        found = self._database.sql(f"SELECT rowid, * FROM cells WHERE {filled} ORDER BY rowid LIMIT 1")
        for row, *names in found.fetchall():
            self.columns = [name or f"column{place}" for place, name in enumerate(names)]
            self._database.execute("DELETE FROM cells WHERE rowid <= ?", [row])

    def _check_quotes(self) -> None:
        """A quote that is left open makes one cell of every row up to the next quote."""
        gaps, places = len(self.columns) - 1, range(len(self.columns))
        broken = " OR ".join(f"contains(c{place}, chr(10))" for place in places)
        rows = self._database.sql(f"SELECT * FROM (SELECT row_number() OVER (), * FROM cells) WHERE {broken}")
        for row, *cells in rows.fetchall():
            for name, cell in zip(self.columns, cells, strict=True):
                if cell and "\n" in cell and _is_like_rows(cell, gaps):
                    raise BadValue(
                        f"{self.path}, row {row} below the header, column {name!r}: "
                        "a quote is left open, and the cell runs on into the rows below"
                    )

    def _bad_cell(self, row: int, place: int) -> BadValue:
        (cell,) = self._database.table("cells").project(f"c{place}").limit(1, row).fetchall()[0]
        where = f"{self.path}, row {row + 1} below the header, column {self.columns[place]!r}"
        if cell is None and place and self._is_unnamed(place):
            cells = self._database.table("cells").project(f"c{place} IS NOT NULL AS filled").fetchnumpy()
            row = int(np.argmax(cells["filled"]))
            return BadValue(
                f"{self.path}, row {row + 1} below the header: it has a cell under no column's name"
            )
        if cell is None:
            return BadValue(f"{where}: the cell is empty")
        hint = (
            "write numbers as 1234.5"
            if "," in cell
            else "write it as a number, true or false, or list the column in data.ignore"
        )
        return BadValue(f"{where}: {cell[:60]!r} is not a finite number; {hint}")


def _check_size(path: Path) -> None:
    """Count the text and its cells first, which is far quicker than to run out of memory."""
    memory, text_bytes, cells = usable_memory(), 0, 0
    opener: Any = gzip.open if path.resolve().suffix.lower() == ".gz" else open
    with reading(path), opener(path, "rb") as file:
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
