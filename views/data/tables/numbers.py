"""Read cells as numbers, as people and spreadsheets write them."""

import math
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mesh.views.data.arrays import Array
from mesh.views.spec.features import name_key

#: How R, pandas, spreadsheets, databases and data archives spell a gap.
GAPS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"})
# Among words, these may be meant.
_GAPS_AMONG_NUMBERS = GAPS | {"none", "-", "--", "\u2013", "\u2014", "."}
_TRUTH = {"true": 1.0, "false": 0.0}
_ANSWERS = _TRUTH | {"yes": 1.0, "no": 0.0}
_INITIALS = ({"y": 1.0, "n": 0.0}, {"t": 1.0, "f": 0.0})

_CURRENCY = "[$\u20ac\u00a3\u00a5\u20b9]"
_DRESSED = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+]?)(?P<before>{_CURRENCY}?) ?(?P<late_sign>-?)(?P<digits>[\d.,' ]*\d[.,]?)"
    rf"(?P<exponent>e[-+]?\d{{1,3}})? ?(?P<after>%|{_CURRENCY}|)(?P<last_sign>-?)(?(open)\))"
)
_DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+)(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d*)?"),
}
_MOST_CHARACTERS = 400


class Number(NamedTuple):
    value: float
    #: A percent or currency sign.
    unit: str = ""


class Numbers(NamedTuple):
    #: In float64. A gap, or a cell that is no number, is NaN.
    values: Array
    #: Where the cells are that are neither.
    strays: Array
    are_answers: bool = False
    are_percentages: bool = False


def to_number(cell: str, decimal: str = ".") -> Number | None:
    """`decimal` is the decimal mark. The other mark, a space or an apostrophe may group thousands."""
    if decimal == "." or "." not in cell:
        with suppress(ValueError):
            return Number(float(cell))
    text = name_key(cell[: _MOST_CHARACTERS + 1]).replace("\u2212", "-").replace("\u2019", "'")
    parts = _DRESSED.fullmatch(text) if len(text) <= _MOST_CHARACTERS else None
    if not (parts and _DIGITS[decimal].fullmatch(parts["digits"])):
        return None
    signs = [sign for sign in parts.group("open", "sign", "late_sign", "last_sign") if sign]
    digits = re.sub(rf"[^\d{decimal}]", "", parts["digits"]).replace(",", ".")
    exponent = int((parts["exponent"] or "e0")[1:]) - 2 * (parts["after"] == "%")
    value = float(f"{'-' * (signs not in ([], ['+']))}{digits}e{exponent}")
    return Number(value, parts["before"] + parts["after"]) if len(signs) < 2 else None


def is_number(cell: str) -> bool:
    return any((number := to_number(cell, mark)) and math.isfinite(number.value) for mark in ".,")


def marks_that_fit(cell: str) -> str:
    """The decimal marks with which the cell is a number."""
    return "".join(mark for mark in ".," if to_number(cell, mark))


def distinct(cells: Array) -> tuple[list[str], Array]:
    """The different cells in the order of their first rows, and each cell's place among them."""
    places: dict[str, int] = {}
    codes = [places.setdefault(cell, len(places)) for cell in cells.tolist()]
    return list(places), np.array(codes, np.int64)


def read_numbers(cells: Array, decimal: str, missing: Collection[str]) -> Numbers:
    """`missing` has more spellings of a gap. A column of nothing but yes and no gives 1 and 0."""
    own = [number.value for cell in missing if (number := to_number(cell, decimal))]
    try:
        numbers = Numbers(_plain(cells, decimal), np.zeros(len(cells), bool))
    except ValueError:
        spellings, codes = distinct(cells)
        each = _each(spellings, decimal, _GAPS_AMONG_NUMBERS | {*map(name_key, missing)})
        numbers = each._replace(values=each.values[codes], strays=each.strays[codes])
    if own:
        numbers.values[np.isin(numbers.values, own)] = np.nan
    return numbers


def _plain(cells: Array, decimal: str) -> Array:
    """The usual column, without a call for each cell."""
    if decimal == ",":
        if (np.strings.find(cells, ".") >= 0).any():
            raise ValueError
        cells = np.strings.replace(cells, ",", ".")
    values, filled = np.full(len(cells), np.nan), (cells != "") & (cells != "NA")
    with np.errstate(over="ignore"):
        values[filled] = cells[filled].astype(np.float64)
    return values


def _each(spellings: list[str], decimal: str, gaps: Collection[str]) -> Numbers:
    keys = list(map(name_key, spellings))
    filled = {key for key in keys if key not in gaps}
    for answers in (_ANSWERS, *(_ANSWERS | pair for pair in _INITIALS)):
        if filled and filled <= answers.keys():
            return Numbers(
                np.array([answers.get(key, np.nan) for key in keys]), np.zeros(len(keys), bool), True
            )
    numbers = [to_number(key, decimal) if key in filled else None for key in keys]
    unit, only_truth = (
        _usual_unit(numbers),
        all(number or key in _TRUTH or key in gaps for key, number in zip(keys, numbers, strict=True)),
    )
    values = np.full(len(keys), np.nan)
    for place, (key, number) in enumerate(zip(keys, numbers, strict=True)):
        if number and (number.unit == unit or not number.value or (not number.unit and unit != "%")):
            values[place] = number.value
        elif only_truth and key in _TRUTH:
            values[place] = _TRUTH[key]
    return Numbers(values, np.isnan(values) & np.array([key in filled for key in keys]), False, unit == "%")


def _usual_unit(numbers: Iterable[Number | None]) -> str:
    """12 among percentages may be 12% or 1200%, but among dollars it is 12 of them."""
    units = [number.unit for number in numbers if number and number.value]
    return max(
        sorted(set(units)), key=lambda unit: units.count(unit) if unit or "%" in units else 0, default=""
    )
