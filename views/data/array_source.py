"""An .npz, .npy or IDX file as a source of examples."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mesh.errors import BadValue
from mesh.views.data.arrays import Array, idx_labels_beside, is_numpy, loses_differences, read_idx, read_numpy
from mesh.views.data.report import counted, say, warn
from mesh.views.data.source import Role, Words
from mesh.views.spec.features import Features
from mesh.views.spec.job import DataSpec

#: Keras keeps all its sets in one file, as x_train, x_test and so on.
_SUFFIXES = {"train": ("train",), "validation": ("val", "valid", "validation"), "test": ("test",)}
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 1000, 4096


class ArraySource:
    def __init__(self, path: Path, role: Role, labels: Path | None = None) -> None:
        """`labels` is the other file of an IDX pair."""
        self.path, self._labels, self._suffixes = path, labels, _SUFFIXES.get(role, ("test",))
        x = read_numpy(path, "x", self._suffixes) if is_numpy(path) else read_idx(path)
        self._x = as_numbers(x, f"x in {path}", keep_bytes=True)
        self.count = len(x)

    def describe(self, features: Features, spec: DataSpec) -> Features:
        say(f"{self.path.name} has {counted(self.count, 'example')} of shape {self._x.shape[1:]}")
        return features

    def words(self, features: Features) -> tuple[Array, Words]:
        if (y := self._y()).size != len(y):
            raise BadValue(
                f"cross_entropy needs one class an example, but y in {self.path} has shape {y.shape}"
            )
        if y.dtype.kind == "f" and not (np.isfinite(y) & (y == np.round(y))).all():
            raise BadValue(
                f"y in {self.path} has labels that are not whole numbers; for regression use the loss mse"
            )
        values, codes = np.unique(y.reshape(-1), return_inverse=True)
        words = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.tolist()]
        return np.arange(self.count), Words(words, codes)

    def targets(self, features: Features) -> tuple[Array, Array]:
        return np.arange(self.count), as_numbers(y := self._y(), f"y in {self.path}").reshape(y.shape)

    def learn(self, features: Features, spec: DataSpec, rows: Array) -> Features:
        return replace(features, shape=self._x.shape[1:])

    def inputs(self, features: Features, rows: Array) -> Array:
        return self._x if len(rows) == self.count else self._x[rows]

    def ids(self, features: Features) -> None:
        """An array has none."""

    def _y(self) -> Array:
        if is_numpy(self.path):
            y = read_numpy(self.path, "y", self._suffixes)
        else:
            y = read_idx(self._labels or idx_labels_beside(self.path))
        if y.shape[:1] != (self.count,):
            raise BadValue(f"{self.path} has {self.count} examples, but labels of shape {y.shape}")
        return y


def as_numbers(array: Array, what: str, keep_bytes: bool = False) -> Array:
    """Examples along the first axis, as uint8 or finite float32."""
    if array.dtype.kind not in "buif":
        raise BadValue(f"{what} must hold real numbers, not {array.dtype}")
    if array.ndim == 0 or array.size == 0:
        raise BadValue(f"{what} holds no examples")
    array = array.reshape(-1, 1) if array.ndim == 1 else array
    if keep_bytes and array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    with np.errstate(over="ignore"):
        narrow = np.ascontiguousarray(array, np.float32)
    finite = np.isfinite(narrow).reshape(len(array), -1)
    if not finite.all():
        row, column = divmod(int(finite.argmin()), finite.shape[1])
        raise BadValue(
            f"{what}, row {row}, column {column} (both from 0): the value is not finite in float32"
        )
    if array.ndim == 2 and array.dtype != np.float32:
        sample = array[:: -(-len(array) // _SAMPLED_ROWS), :_SAMPLED_COLUMNS].astype(np.float64)
        if (lost := np.flatnonzero(loses_differences(sample))).size:
            warn(f"{what}, column {lost[0]} (from 0): float32 blurs its values; subtract their mean")
    return narrow
