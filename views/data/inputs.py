"""Open a file of examples, and read it for a model whose features are known."""

import math
from pathlib import Path

import numpy as np

from mesh.errors import BadValue
from mesh.views.data.array_source import ArraySource
from mesh.views.data.arrays import Array, is_idx, is_numpy, is_pictures
from mesh.views.data.source import Role, Source
from mesh.views.data.tables.source import TableSource
from mesh.views.spec.features import Features


def open_source(
    path: Path, role: Role, known: Features | None, has_header: bool = True, labels: Path | None = None
) -> Source:
    """`has_header` is for a training set, whose features are not known. `labels` is for IDX images."""
    if is_pictures(path):
        from mesh.views.data.pictures import PictureSource

        return PictureSource(path)
    if is_numpy(path) or is_idx(path):
        return ArraySource(path, role, labels)
    return TableSource.like(path, known) if known else TableSource(path, has_header)


def inputs_of(source: Source, features: Features, rows: Array) -> Array:
    return fit_shape(source.inputs(features, rows), features, str(source.path))


def read_inputs(path: Path, features: Features) -> Array:
    """One flat example a row."""
    source = open_source(path, "predict", features)
    return inputs_of(source, features, np.arange(source.count))


def fit_shape(x: Array, features: Features, what: str) -> Array:
    """Flatten each example, if its shape is the model's but for axes of length 1, or already flat."""
    size = math.prod(features.shape)
    given, wanted = ([n for n in shape if n != 1] for shape in (x.shape[1:], features.shape))
    if given not in (wanted, [size]):
        raise BadValue(f"{what} has examples of shape {x.shape[1:]}, but the model takes {features.shape}")
    x = x.reshape(len(x), size)
    if features.vocabulary:
        check_ids(x, features.vocabulary, what)
    return x


def check_ids(rows: Array, count: int, what: str) -> None:
    if (strays := (rows < 0) | (rows >= count) | (rows % 1 != 0)).any():
        row, column = divmod(int(strays.argmax()), rows.shape[1])
        where = f"{what}, row {row}, column {column} (both from 0)"
        raise BadValue(f"{where}: {rows[row, column]:g} is not a whole number from 0 to {count - 1}")
