"""Learn from a column's training rows what it is, and turn its cells into inputs."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from mesh.errors import BadValue
from mesh.program import Floats
from mesh.views.data.arrays import Array, loses_differences
from mesh.views.data.names import group, places_of, warn_of_near_misses
from mesh.views.data.report import counted, listing, quoted, warn
from mesh.views.data.tables.cells import Table
from mesh.views.data.tables.numbers import GAPS, Numbers, distinct, is_number, marks_that_fit, read_numbers
from mesh.views.spec.features import Encoding, name_key
from mesh.views.spec.job import DataSpec

MOST_CATEGORIES = 256
#: A column with more different words than this, in more than half its cells, names its rows.
_FEW_WORDS = 10
_TELLING_ROWS, _SAMPLED_CELLS = 20, 1000
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|(nov|dec)(ember)?)"
)
_DATE = re.compile(
    rf"\d{{4}}([-/.])\d\d?\1\d|\d\d?([-/.])\d\d?\2\d\d|\d\d?[-. ]+{_MONTH}\b|(\w+, )?{_MONTH}[-. ]+\d"
)
#: A few of these may as well be ratios or seasons.
_TIME = re.compile(r"\d\d?:\d\d|\d{4}-\d\d$")
_TOTALS = ("total", "totals", "grand total", "sum")
_LARGEST = float(np.finfo(np.float32).max)


class LeftOut(Exception):
    """A column cannot be an input. The text says what it holds."""


class Column:
    def __init__(self, table: Table, place: int, decimal: str, missing: Collection[str]) -> None:
        self._table, self._place, self._decimal, self._missing = table, place, decimal or ".", missing
        self.name = quoted(table.columns[place])

    @property
    def cells(self) -> Array:
        """They are not kept, since they take twice the memory of `numbers`."""
        return self._table.cells(self._place)

    @cached_property
    def numbers(self) -> Numbers:
        return read_numbers(self.cells, self._decimal, self._missing)

    def learn(self, rows: Array, is_categories: bool, spec: DataSpec) -> tuple[Encoding, str]:
        """The encoding, and the column's kind in words. Raises LeftOut."""
        if not is_categories:
            values, strays = self.numbers.values[rows], self.numbers.strays[rows]
            count = int(np.isfinite(values).sum())
            if not count and not strays.any():
                raise LeftOut("no values")
            if count >= strays.sum() and (strays.any() or not self._is_a_tick(rows)):
                if strays.sum() > count / 10 and len(distinct(self.cells[rows][strays])[0]) > _FEW_WORDS:
                    raise LeftOut("a mixture of numbers and text")
                return self._learn_numbers(self.values()[rows], spec.reader > 1)
        counts = self._word_counts(rows)
        gaps, groups = counts.pop("", 0), group(counts, spec.match_case)
        filled = counts.total()
        if not is_categories:
            forms = (_DATE, _TIME) if len(groups) > _FEW_WORDS else (_DATE,)
            if 2 * sum(n for word, n in counts.items() if any(f.match(word.lower()) for f in forms)) > filled:
                raise LeftOut("dates or times")
            if len(groups) == filled > 4 or len(groups) > min(max(_FEW_WORDS, filled / 2), MOST_CATEGORIES):
                raise LeftOut(f"names or free text, {len(groups):,} different ones")
        warn_of_near_misses(groups, counts, f"the column {self.name}")
        names = [spellings[0] for spellings in groups]
        kind = f"categories {listing([quoted(name) for name in names])}"
        return Encoding(tuple(names + [""] * bool(gaps))), kind + f"; {counted(gaps, 'gap')}" * bool(gaps)

    def encode(self, encoding: Encoding | None, rows: Array, out: Floats) -> None:
        """`out` starts as zeros. Without an encoding, every cell must be a number."""
        if encoding and encoding.categories:
            words, codes = self._words(rows)
            places = np.array(places_of(words, encoding.categories))[codes]
            known = np.flatnonzero(places >= 0)
            out[known, places[known]] = 1
            if len(known) < len(rows):
                unseen = [quoted(words[code]) for code in np.unique(codes[places < 0])]
                warn(
                    f"{self._table.path}, column {self.name}: training did not see {listing(unseen)}, so "
                    f"all of the column's inputs are 0 in {counted(len(rows) - len(known), 'row')}"
                )
            return
        values = self.values()[rows]
        gaps = np.isnan(values)
        if encoding is None and gaps.any():
            where = self._table.where(rows[gaps.argmax()], self._place)
            raise BadValue(f"{where}: the value is missing, and this model has none to fill in")
        if encoding and encoding.percent != self.numbers.are_percentages and np.nan_to_num(values).any():
            raise BadValue(
                f"{self._table.path}, column {self.name}: in training, its numbers had "
                f"{'a' if encoding.percent else 'no'} percent sign; write these in the same way"
            )
        out[:, 0] = np.where(gaps, encoding.fill, values) - encoding.offset if encoding else values

    def values(self) -> Array:
        """In float64, with NaN for a gap. Raises BadValue for a cell that is no number."""
        if (wrong := self.numbers.strays | (np.abs(self.numbers.values) > _LARGEST)).any():
            cell = str(self.cells[row := int(wrong.argmax())])
            where = self._table.where(row, self._place)
            hint = "correct it, list it in data.missing, or list the column in data.categories or data.ignore"
            if is_number(cell):
                hint = "it must fit float32, and be written as the column's other numbers are"
            raise BadValue(f"{where}: {quoted(cell)} is not a finite number; {hint}")
        return self.numbers.values

    def names_rows(self) -> bool:
        """Whether it holds different whole numbers, as the index of a data frame does."""
        values = self.numbers.values
        return bool((values == np.floor(values)).all()) and len(np.unique(values)) == len(values)

    def _is_a_tick(self, rows: Array) -> bool:
        """Whether it has one value and gaps, which filling would make alike; or one letter, such as F."""
        values = self.numbers.values[rows]
        if np.nanmin(values) != np.nanmax(values):
            return False
        return bool(np.isnan(values).any()) or (self.numbers.are_answers and len(self.cells[rows[0]]) == 1)

    def _learn_numbers(self, values: Array, may_offset: bool) -> tuple[Encoding, str]:
        known = values[~np.isnan(values)]
        if len(values) >= _TELLING_ROWS and (np.diff(self.numbers.values) == 1).all():
            warn(f"the input {self.name} only counts the rows; consider naming it in data.id or data.ignore")
        offset = float(known.min()) if may_offset and loses_differences(known) else 0.0
        if may_offset and loses_differences(known - offset):
            raise BadValue(f"{self._table.path}, column {self.name}: its values are too small for float32")
        fill = float(np.sort(known)[(len(known) - 1) // 2])
        kind = "yes and no" if self.numbers.are_answers else "numbers"
        kind += f", less {offset:.17g} so that float32 can tell them apart" * bool(offset)
        if gaps := len(values) - len(known):
            kind += f"; {counted(gaps, 'gap')} filled with {fill:.7g}"
        return Encoding((), fill, offset, self.numbers.are_percentages), kind

    def _words(self, rows: Array) -> tuple[list[str], Array]:
        """As `distinct`, with every gap as the empty word."""
        (words, codes), gaps = distinct(self.cells[rows]), GAPS | {*map(name_key, self._missing)}
        return ["" if name_key(word) in gaps else word for word in words], codes

    def _word_counts(self, rows: Array) -> Counter[str]:
        counts, (words, codes) = Counter[str](), self._words(rows)
        for word, count in zip(words, np.bincount(codes).tolist(), strict=True):
            counts[word] += count
        return counts


def ends_in_totals(table: Table) -> bool:
    """Whether the last row has a gap or a word such as Total, and each of its numbers is its column's sum."""
    cells = [name_key(cell).removesuffix(":") for cell in table.last_row]
    places = [place for place, cell in enumerate(cells) if cell and cell not in _TOTALS]

    def is_sum(place: int, decimal: str) -> bool:
        values = np.nan_to_num(read_numbers(table.cells(place), decimal, ()).values)
        terms, total = values[:-1], values[-1]
        return bool(total and np.count_nonzero(terms) > 2 and abs(terms.sum() - total) <= 1e-4 * abs(total))

    if not (0 < len(places) < len(cells) and all(is_number(cells[place]) for place in places)):
        return False
    with np.errstate(all="ignore"), suppress(BadValue):
        return all(any(is_sum(place, mark) for mark in marks_that_fit(cells[place])) for place in places)
    return False


def decimal_mark(table: Table, places: Sequence[int], usual: str) -> str:
    """That of these columns' numbers. Where they leave it open, it is the `usual` one, if any."""
    # Semicolons come from the countries where 1.200 is twelve hundred.
    doubts_points = usual == "," or table.separator == ";"
    if not (doubts_points or table.has_comma):
        return ""
    has_comma = {place: np.strings.find(table.cells(place), ",") >= 0 for place in places}
    if not doubts_points and not any(found.any() for found in has_comma.values()):
        return ""
    # For each set of marks, a cell that is a number with just those.
    examples: dict[str, str] = {}
    for place, found in has_comma.items():
        cells = table.cells(place)
        sample = np.flatnonzero((cells != "") & (cells != "NA"))[:_SAMPLED_CELLS]
        if 2 * sum(map(is_number, cells[sample].tolist())) < len(sample):
            continue
        for row in [*np.flatnonzero(found)[:_SAMPLED_CELLS], *sample]:
            marks = marks_that_fit(cell := str(cells[row]))
            if (
                marks
                and marks not in examples
                and (len(marks) == 1 or "," in cell or (doubts_points and "." in cell))
            ):
                examples[marks] = f"{table.where(row, place)} has {quoted(cell)}"
    if ("." in examples) != ("," in examples):
        return "." if "." in examples else ","
    if usual or not examples:
        return usual
    if "." in examples:
        raise BadValue(f"{examples[',']}, but {examples['.']}; write all numbers with one decimal mark")
    raise BadValue(
        f"{examples['.,']}, whose mark may be a decimal one or may group thousands; "
        'train with data.decimal set to "," or ".", or write the number so that it is clear'
    )
