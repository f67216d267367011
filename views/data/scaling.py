"""Work out how inputs and targets are scaled."""

from dataclasses import replace

import numpy as np

from mesh.views.data.arrays import Array
from mesh.views.spec.features import Features
from mesh.views.spec.job import DataSpec

_STATISTICS_VALUES = 1 << 18


def with_scaling(features: Features, x: Array, spec: DataSpec) -> Features:
    """A category's input stays 0 or 1, since a rare one's would become huge."""
    if not spec.standardize:
        return replace(features, scale=(float(np.float32(spec.scale)),))
    mean, deviation = _moments(x.reshape(-1, features.shape[-1]))
    if encodings := features.encodings:
        is_category = np.repeat([bool(e.categories) for e in encodings], [e.width for e in encodings])
        mean[is_category], deviation[is_category] = 0, 1
    return replace(features, shift=_floats(mean), scale=_floats(spec.scale / deviation))


def with_standard_targets(features: Features, y: Array) -> Features:
    mean, deviation = _moments(y)
    return replace(features, target_mean=_floats(mean), target_deviation=_floats(deviation))


def _floats(values: Array) -> tuple[float, ...]:
    return tuple(values.astype(np.float32).tolist())


def _moments(rows: Array) -> tuple[Array, Array]:
    """Each column's mean and deviation. A constant column's deviation counts as 1."""
    mean = _column_sums(rows, np.zeros(rows.shape[1]), square=False) / len(rows)
    deviation = np.sqrt(_column_sums(rows, mean, square=True) / len(rows))
    return mean, np.where(deviation > 1e-30, deviation, 1.0)


def _column_sums(rows: Array, centre: Array, square: bool) -> Array:
    """In float64, first row to last. A running sum has one order; `sum` has whichever NumPy likes."""
    total, at_once = np.zeros(rows.shape[1]), max(1, _STATISTICS_VALUES // rows.shape[1])
    for start in range(0, len(rows), at_once):
        terms = rows[start : start + at_once].astype(np.float64) - centre
        terms = terms * terms if square else terms
        terms[0] += total
        total = np.cumsum(terms, axis=0)[-1]
    return total
