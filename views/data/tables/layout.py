"""Find the table in a text file: its separator, the header below any title, and its end above any notes."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from mesh.views.data.tables.numbers import is_number

Row = list[str]

#: Of two that fit equally, the first is taken: a decimal comma also splits every row alike.
_SEPARATORS = "\t;,|"
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 1 << 22
_MOST_CELL_CHARACTERS = 1 << 24
_SINGLY_QUOTED = re.compile(r"'[^']*'([\t;,|] ?'[^']*')+")
_COMMENT = re.compile(r"\s*#(\s|$)")


class Layout(NamedTuple):
    #: Empty if there is no header.
    names: Row
    width: int
    rows: Iterator[Row]
    #: The rows of a title or of comments.
    skipped: int = 0
    separator: str = ""
    #: Once `rows` has ended, the first cell of each row of notes below them.
    footer: Sequence[str] = ()


def find_layout(lines: Iterator[str], has_header: bool | None) -> Layout:
    """With `has_header` None, the first row is one unless it has a number."""
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARACTERS))
    sample, characters = [], 0
    for line in islice(filter(str.strip, lines), _SAMPLE_LINES):
        sample.append(line)
        if (characters := characters + len(line)) > _SAMPLE_CHARACTERS and len(sample) > 10:
            break
    quote = "'" if sample and _SINGLY_QUOTED.fullmatch(sample[0].strip()) else '"'
    separator = max(_SEPARATORS, key=lambda mark: _fit(sample, mark, quote))
    fit = _fit(sample, separator, quote)
    if not (fit and _has_tidy_quotes(sample, separator)):
        is_aligned = _fit(sample, " ", quote) >= max(fit, 1) and (not fit or _has_tidy_quotes(sample, " "))
        separator = " " if is_aligned else separator
    head, rows = list(_split(sample, separator, quote)), _split(chain(sample, lines), separator, quote)
    if not head:
        return Layout([], 0, rows)
    usual = _usual_length(head)
    width = max(_filled_length(row) for row in head if len(row) == usual)
    start, names = _start(head, width, has_header is not False, separator)
    if has_header is False or (has_header is None and any(map(is_number, names))):
        names = []
    below, footer = islice(rows, start + bool(names), None), list[str]()
    width = max(min(width, len(names) or width), _filled_length(names))
    return Layout(names, width, _above_notes(below, footer) if width > 1 else below, start, separator, footer)


def _above_notes(rows: Iterator[Row], footer: list[str]) -> Iterator[Row]:
    held: list[Row] = []
    for row in rows:
        is_note = (len(row) == 1 or ": " in row[0]) and _filled_length(row) == 1 and not is_number(row[0])
        held.append(row)
        if not is_note or len(held) > _SAMPLE_LINES:
            yield from held
            held.clear()
    footer += [row[0].strip() for row in held]


def _split(lines: Iterable[str], separator: str, quote: str = '"', strict: bool = False) -> Iterator[Row]:
    """Without the empty rows."""
    lines = map(_trimmed, lines) if separator == " " else lines
    rows = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=strict)
    return (row for row in rows if any(map(str.strip, row)))


def _has_tidy_quotes(sample: list[str], separator: str) -> bool:
    """Whether a separator follows each closing quote."""
    try:
        list(_split(sample, separator, strict=True))
    except csv.Error as error:
        return "expected after" not in str(error)
    return True


def _trimmed(line: str) -> str:
    return line.replace("\t", " ").strip() + "\n"


def _usual_length(rows: list[Row]) -> int:
    """Of lengths that are equally common, the lowest row's, since titles are at the top."""
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def _fit(sample: list[str], separator: str, quote: str) -> int:
    """How many rows have the usual length, if that is more than one cell."""
    rows = [row for row in _split(sample, separator, quote) if not _COMMENT.match(row[0])]
    several = [row for row in rows if len(row) > 1]
    if not several or len(rows[-1]) == 1 < len(rows) / len(several) / 2:
        return 0
    usual = _usual_length(several)
    return sum(len(row) == usual for row in several)


def _filled_length(row: Row) -> int:
    return max((place + 1 for place, cell in enumerate(row) if cell.strip()), default=0)


def _start(head: list[Row], width: int, has_header: bool, separator: str) -> tuple[int, Row]:
    """The place of the header, or else of the first row; and its cells."""
    has_numbers = any(is_number(cell) for row in head for cell in row)
    for place, (row, below) in enumerate(zip(head, [*head[1:], []], strict=True)):
        filled, is_above_data = [cell for cell in row if cell.strip()], any(map(is_number, below))
        is_above_data |= not has_numbers and _filled_length(row) >= max(2, width - 1)
        is_above_data &= not (below and _COMMENT.match(below[0]))
        if _COMMENT.match(row[0]) and (row[0].strip() != "#" or separator == " " or len(filled) == 1):
            # NumPy writes its header as a comment.
            names = row[1:] if separator == " " else [row[0].lstrip("# "), *row[1:]]
            if has_header and is_above_data and _filled_length(names) == width:
                return place, names
            if _filled_length(row) != width or not has_header or not is_above_data:
                continue
        if not has_header:
            if len(filled) > 1 or width == 1 or is_number(filled[0]):
                return place, row
        elif len(row) == width - 1 and is_above_data and len(below) >= width:
            # R leaves the column of row names without a name.
            firsts = [each[0].strip() for each in head[place + 1 :]]
            are_names = len({*firsts}) == len(firsts) and all(
                x.isdecimal() or not is_number(x) for x in firsts
            )
            return place, [""] * are_names + row
        elif len(row) >= width and (len(filled) > max(1, width / 2) or width == 1 or is_above_data):
            return place, row
    return 0, head[0]
