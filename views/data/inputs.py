"""Read a file of examples for a model whose features are known."""

import math
from pathlib import Path

import numpy as np

from mesh.errors import BadValue
from mesh.views.data.arrays import Array, is_idx, is_numpy, read_idx, read_numpy
from mesh.views.spec.features import Features


def is_table(path: Path) -> bool:
    return not is_numpy(path) and not is_idx(path)


def read_array_inputs(path: Path) -> Array:
    """Examples along the first axis, as uint8 or finite float32."""
    x = read_numpy(path, "x") if is_numpy(path) else read_idx(path)
    return as_numbers(x, f"x in {path}", keep_bytes=True)


def as_numbers(array: Array, what: str, keep_bytes: bool = False) -> Array:
    if array.dtype.kind not in "buif":
        raise BadValue(f"{what} must hold real numbers, not {array.dtype}")
    if array.ndim == 0 or array.size == 0:
        raise BadValue(f"{what} holds no examples")
    array = array.reshape(-1, 1) if array.ndim == 1 else array
    if keep_bytes and array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32)
    finite = np.isfinite(array).reshape(len(array), -1)
    if not finite.all():
        row, column = divmod(int(finite.argmin()), finite.shape[1])
        raise BadValue(
            f"{what}, row {row}, column {column} (both from 0): the value is not finite in float32"
        )
    return array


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


def read_inputs(path: Path, features: Features) -> Array:
    """One flat example a row. A table's columns go by name if the model has names, and else by place."""
    if not is_table(path):
        return fit_shape(read_array_inputs(path), features, str(path))
    from mesh.views.data.tables import Table

    if features.columns:
        return fit_shape(Table(path).numbers(features.columns), features, str(path))
    table = Table(path, header=None)
    return fit_shape(table.numbers([c for c in table.columns if not table.is_blank(c)]), features, str(path))
