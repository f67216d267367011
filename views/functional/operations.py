"""Tensor operations, statistics, cross-entropy and selection, on NumPy arrays and through either backend."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mesh.errors import BadValue
from mesh.kernels.basic.elementwise import Elementwise, elementwise
from mesh.kernels.basic.statistics import statistics
from mesh.kernels.core.backend import Array, download
from mesh.kernels.core.jit import blocks
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.decode.selection import MAX_BEST, select
from mesh.kernels.devices import open_backend
from mesh.kernels.nn.cross_entropy import PARTIAL_ROWS, cross_entropy, mean_of_rows
from mesh.program import Floats
from mesh.views.data.array_source import as_numbers
from mesh.views.data.inputs import check_ids

Box = Sequence[int] | None
Origins = Sequence[Sequence[int]] | None


class Tensors:
    """An operation changes a box of its first argument, a 4-D float32 array, in place.

    `box` is the box's size, by default that of the whole array. `origins` has the box's first corner in each
    array argument, in their order; by default all are zero.
    """

    def __init__(self, device: str = "cpu") -> None:
        self._backend = open_backend(device)

    def fill(self, out: Floats, s: float, *, box: Box = None, origins: Origins = None) -> None:
        self._elementwise(Elementwise.FILL, [out], s, box, origins)

    def copy(self, out: Floats, x: Floats, *, box: Box = None, origins: Origins = None) -> None:
        self._elementwise(Elementwise.COPY, [out, x], 0, box, origins)

    def add(self, out: Floats, x1: Floats, x2: Floats, *, box: Box = None, origins: Origins = None) -> None:
        self._elementwise(Elementwise.ADD, [out, x1, x2], 0, box, origins)

    def mix(
        self, out: Floats, x1: Floats, x2: Floats, s: float, *, box: Box = None, origins: Origins = None
    ) -> None:
        """out = (1 - s) x1 + s x2."""
        self._elementwise(Elementwise.MIX, [out, x1, x2], s, box, origins)

    def mul(self, out: Floats, s: float, *, box: Box = None, origins: Origins = None) -> None:
        """out = s out."""
        self._elementwise(Elementwise.SCALE, [out, out], s, box, origins and [*origins, *origins])

    def scale(self, out: Floats, x: Floats, s: float, *, box: Box = None, origins: Origins = None) -> None:
        """out = s x."""
        self._elementwise(Elementwise.SCALE, [out, x], s, box, origins)

    def scale_add(
        self, out: Floats, x1: Floats, x2: Floats, s: float, *, box: Box = None, origins: Origins = None
    ) -> None:
        """out = s x1 + x2."""
        self._elementwise(Elementwise.SCALE_ADD, [out, x1, x2], s, box, origins)

    def statistics(self, x: ArrayLike) -> dict[str, float]:
        """`min`, `max`, `mean`, `std` (of the population) and `norm` (L2)."""
        return statistics(self._backend, [self._backend.upload(as_numbers(np.asarray(x), "x"))])[0]

    def cross_entropy(self, logits: ArrayLike, labels: ArrayLike) -> float:
        """The mean loss of rows of logits."""
        return self._cross_entropy(logits, labels, False)[0]

    def cross_entropy_grad(self, logits: ArrayLike, labels: ArrayLike) -> tuple[float, Floats]:
        """The mean loss, and its gradient."""
        loss, gradient = self._cross_entropy(logits, labels, True)
        return loss, download(self._backend, gradient)

    def top_k(self, logits: ArrayLike, count: int) -> tuple[Array, Floats]:
        """The ids and values of a row's `count` best: by value descending, then by lowest id."""
        row, backend = np.asarray(logits, np.float32), self._backend
        if row.ndim != 1 or not isinstance(count, int) or not 1 <= count <= min(MAX_BEST, row.size):
            raise BadValue(f"top_k takes one row, and a count from 1 to its length or {MAX_BEST}")
        launches, keys = select(
            backend.upload(row[None]), None, count, lambda size: backend.zeros((size,), np.int64)
        )
        ids = ~self._result(launches, keys) & 0xFFFFFFFF
        if np.isnan(row[ids[0]]):
            raise BadValue(f"logit {ids[0]} is NaN")
        return ids, row[ids]

    def _cross_entropy(self, logits: ArrayLike, labels: ArrayLike, backward: bool) -> tuple[float, Tensor]:
        backend, table, wanted = self._backend, np.asarray(logits, np.float32), np.asarray(labels)
        if (
            table.ndim != 2
            or not table.size
            or wanted.shape != table.shape[:1]
            or wanted.dtype.kind not in "iu"
        ):
            raise BadValue(
                f"rows of logits need an integer label each, but got {table.shape} and {wanted.shape}"
            )
        check_ids(wanted[:, None], table.shape[1], "labels")
        # The backward pass overwrites the logits, which a backend may share with the caller.
        x, rows = backend.upload(table.copy() if backward else table), len(table)
        losses, mean = backend.zeros((rows,)), backend.zeros(())
        first = cross_entropy(
            x, backend.upload(wanted.astype(np.int32)), losses, x if backward else None, 1 / rows
        )
        later = mean_of_rows(losses, backend.zeros((blocks(rows, PARTIAL_ROWS),)), mean, 1 / rows)
        return float(self._result([first, *later], mean)), x

    def _elementwise(
        self, kind: Elementwise, arrays: list[Floats], s: float, box: Box, origins: Origins
    ) -> None:
        if not all(isinstance(a, np.ndarray) and a.ndim == 4 and a.dtype == np.float32 for a in arrays):
            raise BadValue("tensor operations take float32 arrays with four axes")
        if not math.isfinite(s):
            raise BadValue(f"the scalar must be finite, not {s}")
        size = tuple(arrays[0].shape if box is None else box)
        corners = origins or [(0, 0, 0, 0)] * len(arrays)
        if len(size) != 4 or min(size) < 1 or [len(corner) for corner in corners] != [4] * len(arrays):
            raise BadValue(
                f"a box has four lengths above 0, and an origin in each array; got {size} at {origins}"
            )
        for array, corner in zip(arrays, corners, strict=True):
            if any(not 0 <= at <= end - n for at, n, end in zip(corner, size, array.shape, strict=True)):
                raise BadValue(f"a box of {size} at {tuple(corner)} does not lie inside {array.shape}")
        # Reading from copies gives overlapping boxes their plain meaning.
        wholes = [self._backend.upload(array.copy()) for array in arrays]
        out, *operands = (_box(whole, corner, size) for whole, corner in zip(wholes, corners, strict=True))
        a, b, *_ = *operands, None, None
        arrays[0][...] = self._result([elementwise(kind, out, a, b, s)], wholes[0])

    def _result(self, launches: list[Launch], out: Tensor) -> Array:
        run = self._backend.bind(launches)
        run()
        return download(self._backend, out)


def _box(tensor: Tensor, corner: Sequence[int], size: Sequence[int]) -> Tensor:
    for axis, (start, length) in enumerate(zip(corner, size, strict=True)):
        tensor = tensor.narrow(axis, start, length)
    return tensor
