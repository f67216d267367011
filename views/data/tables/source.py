"""A table as a source of examples."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from mesh.errors import BadValue
from mesh.views.data.arrays import Array, loses_differences, usable_memory
from mesh.views.data.names import loose_key
from mesh.views.data.report import counted, listing, quoted, say, warn
from mesh.views.data.source import Words
from mesh.views.data.tables.cells import Table
from mesh.views.data.tables.columns import Column, LeftOut, decimal_mark, ends_in_totals
from mesh.views.data.tables.numbers import GAPS, distinct, is_number
from mesh.views.spec.features import Encoding, Features, name_key
from mesh.views.spec.job import DataSpec

_MOST_DESCRIBED = 40


class TableSource:
    def __init__(self, path: Path, has_header: bool | None) -> None:
        self._table = Table(path, has_header)
        self.path, self.count, self._decimal = path, self._table.rows, ""
        self._columns: dict[int, Column] = {}
        #: False to read as the first release did.
        self._is_careful = True

    @classmethod
    def like(cls, path: Path, features: Features) -> "TableSource":
        """Another table for a model that is known. Without a header, it may lack the targets' columns."""
        source = cls(path, not features.numbered_columns if features.columns else None)
        source._drop_totals()
        table, whole = source._table, list(map(str, range(features.numbered_columns)))
        if whole and len(table.columns) != len(whole):
            if len(table.columns) != len(rest := [name for name in whole if name not in features.targets]):
                raise BadValue(f"{path} has {len(table.columns)} columns; the training set had {len(whole)}")
            table.rename(rest)
        encodings = features.encodings or [Encoding()] * len(features.columns)
        numeric = [name for name, e in zip(features.columns, encodings, strict=True) if not e.categories]
        numeric += [name for name in features.targets if table.has(name) and not features.is_classifier]
        places = list(map(table.find, numeric)) if features.columns else source._filled()
        source._decimal = decimal_mark(table, places, features.decimal if features.encodings else ".")
        return source

    def describe(self, features: Features, spec: DataSpec) -> Features:
        table = self._table
        if spec.header is None and table.is_text and spec.reader > 1:
            self._require_header()
        self._is_careful = spec.reader > 1
        self._drop_totals()
        if not spec.labels:
            raise BadValue(
                f"data.label must name the target column of {self.path}, one of {table.columns[:30]}"
            )
        if len(targets := {*map(table.find, spec.labels)}) < len(spec.labels):
            raise BadValue("data.label names a column twice")
        skipped = {table.find(str(name)) for name in (spec.id, *spec.ignore) if name != ""}
        self._inputs = [place for place in self._filled() if place not in targets | skipped]
        self._categories = {table.find(str(name)) for name in spec.categories}
        numeric = {*self._inputs, *(() if features.is_classifier else targets)} - self._categories
        self._decimal = spec.decimal or (decimal_mark(table, sorted(numeric), "") if self._is_careful else "")
        title = f", below {counted(table.skipped, 'line')} of title" * bool(table.skipped)
        size = f"{counted(self.count, 'row')} of {counted(len(table.columns), 'column')}"
        mark = ", with decimal commas" * (self._decimal == ",")
        say(f"{self.path.name} has {size}{title}{mark}")
        return replace(
            features,
            label=spec.labels[0] if len(spec.labels) == 1 else "",
            labels=spec.labels if len(spec.labels) > 1 else (),
            id="" if spec.id == "" else table.columns[table.find(str(spec.id))],
            missing=spec.missing,
            decimal=self._decimal,
            numbered_columns=0 if table.header else len(table.columns),
        )

    def words(self, features: Features) -> tuple[Array, Words]:
        column = self._column(self._table.find(self._targets(features)[0]), features)
        (spellings, codes), gaps = distinct(column.cells), {"", *map(loose_key, features.missing)}
        if features.columns:
            gaps |= GAPS - {*map(loose_key, features.classes)}
        elif self._is_careful and not column.numbers.strays.any():
            gaps |= GAPS
        elif doubtful := [word for word in spellings if loose_key(word) in GAPS - gaps]:
            # Among words, NA may be North America.
            warn(f"{quoted(doubtful[0])} is taken as a class; if it marks a gap, list it in data.missing")
        rows = self._labelled(np.array([loose_key(word) in gaps for word in spellings])[codes])
        return rows, Words(*distinct(column.cells[rows]))

    def targets(self, features: Features) -> tuple[Array, Array]:
        columns = [self._column(self._table.find(name), features) for name in self._targets(features)]
        values = np.stack([column.values() for column in columns], axis=1)
        rows = self._labelled(np.isnan(values).any(axis=1))
        for column, own in zip(columns, values[rows].T, strict=True):
            if self._is_careful and not features.columns and loses_differences(own):
                raise BadValue(
                    f"{self.path}, column {column.name}: float32 cannot tell these targets apart; "
                    "subtract a constant from them, or scale them"
                )
        return rows, values[rows].astype(np.float32)

    def learn(self, features: Features, spec: DataSpec, rows: Array) -> Features:
        table, encodings, kinds = self._table, {}, defaultdict(list)
        for place in self._inputs:
            column = self._column(place, features)
            try:
                if self._is_careful and table.is_unnamed(place) and column.names_rows():
                    raise LeftOut("the rows' numbers")
                if table.is_unnamed(place) and place and (column.cells == "").any():
                    row = int((column.cells != "").argmax())
                    raise BadValue(f"{table.where(row)}: it has a cell under no column's name")
                encoding, kind = column.learn(rows, place in self._categories, spec)
            except LeftOut as reason:
                warn(f"the column {column.name} is left out: it holds {reason}")
            else:
                encodings[table.columns[place]] = encoding
                kinds[kind].append(column.name)
        for kind, names in list(kinds.items())[:_MOST_DESCRIBED]:
            say(f"{listing(names)}: {kind}")
        if others := sum(map(len, list(kinds.values())[_MOST_DESCRIBED:])):
            say(f"model.json describes {others:,} more columns")
        if not encodings:
            raise BadValue(f"{self.path} has no input columns beside {listing([*map(quoted, spec.labels)])}")
        width = sum(encoding.width for encoding in encodings.values())
        return replace(
            features, shape=(width,), columns=tuple(encodings), encodings=tuple(encodings.values())
        )

    def inputs(self, features: Features, rows: Array) -> Array:
        """Columns go by name if the model has names, and else by place."""
        places = list(map(self._table.find, features.columns)) or self._filled()
        encodings = features.encodings or [None] * len(places)
        widths = [encoding.width if encoding else 1 for encoding in encodings]
        if 4 * len(rows) * sum(widths) > usable_memory():
            raise BadValue(f"{self.path} gives {sum(widths):,} inputs a row, and those do not fit in memory")
        x, start = np.zeros((len(rows), sum(widths)), np.float32), 0
        for place, encoding, width in zip(places, encodings, widths, strict=True):
            self._column(place, features).encode(encoding, rows, x[:, start : (start := start + width)])
        return x

    def ids(self, features: Features) -> tuple[str, list[str]] | None:
        if features.id and not self._table.has(features.id):
            warn(f"{self.path} has no column {quoted(features.id)}, so the predictions have no ids")
        elif features.id:
            place = self._table.find(features.id)
            return self._table.columns[place], self._table.cells(place).tolist()
        return None

    def _drop_totals(self) -> None:
        if self._is_careful and ends_in_totals(self._table):
            warn(f"{self._table.where(self.count - 1)}: left out, as it holds the columns' totals")
            self._table.drop_last_row()
            self.count -= 1

    def _filled(self) -> list[int]:
        return [place for place in range(len(self._table.columns)) if not self._table.is_blank(place)]

    def _column(self, place: int, features: Features) -> Column:
        if place not in self._columns:
            self._columns[place] = Column(self._table, place, self._decimal, features.missing)
        return self._columns[place]

    def _targets(self, features: Features) -> tuple[str, ...]:
        if not features.targets:
            raise BadValue(f"the model was not trained on a table, so no column of {self.path} is its target")
        return features.targets

    def _labelled(self, is_gap: Array) -> Array:
        if is_gap.all():
            raise BadValue(f"no row of {self.path} has a label")
        if is_gap.any():
            numbers = listing((np.flatnonzero(is_gap) + 1).tolist())
            warn(f"{self.path}: {counted(int(is_gap.sum()), 'row')} without a label left out: {numbers}")
        return np.flatnonzero(~is_gap)

    def _require_header(self) -> None:
        """A data frame without names has 0, 1, 2 and so on as its header."""
        table = self._table
        names = {place: name for place, name in enumerate(table.header) if name}
        numbers = [name for name in names.values() if is_number(name)]
        if numbers == list(map(str, range(len(numbers)))) and len(numbers) in (0, *range(3, len(names) + 1)):
            return
        words = {place: name for place, name in names.items() if not is_number(name)}
        if all(name_key(name) in GAPS or (table.cells(place) == name).any() for place, name in words.items()):
            raise BadValue(
                f"the first row of {self.path} looks like data: {listing([*map(quoted, names.values())])}. "
                "Set data.header = false, which names the columns 0, 1 and so on; or true, if these are names"
            )
