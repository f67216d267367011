"""A strided view of a tier's memory."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Shape = tuple[int, ...]


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Tensor:
    #: The allocation, in the form that its tier uses.
    memory: Any
    dtype: np.dtype[Any]
    shape: Shape
    #: Strides and offset count elements.
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """Elements from the first to the last that the view touches."""
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        wanted = dense_strides(self.shape)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def narrow(self, axis: int, start: int, length: int) -> "Tensor":
        assert start >= 0 and length > 0 and start + length <= self.shape[axis]
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def __getitem__(self, index: int) -> "Tensor":
        row = self.narrow(0, index, 1)
        return replace(row, shape=self.shape[1:], strides=self.strides[1:])

    def reshape(self, *shape: int) -> "Tensor":
        assert self.is_dense
        return self._reshape_from(0, shape)

    def reshape_rows(self, *shape: int) -> "Tensor":
        """Reshape all axes but the first, which may have any stride."""
        assert self[0].is_dense
        return self._reshape_from(1, shape)

    def transpose(self) -> "Tensor":
        """Swap the last two axes."""
        *outer, rows, columns = range(len(self.shape))
        order = (*outer, columns, rows)
        return replace(
            self, shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order)
        )

    def broadcast(self, *shape: int) -> "Tensor":
        """Repeat the view along new leading axes."""
        return replace(self, shape=(*shape, *self.shape), strides=(*(0 for _ in shape), *self.strides))

    def _reshape_from(self, axis: int, shape: Shape) -> "Tensor":
        size = math.prod(self.shape[axis:])
        shape = tuple(size // -math.prod(shape) if n == -1 else n for n in shape)
        assert math.prod(shape) == size
        return replace(
            self, shape=self.shape[:axis] + shape, strides=self.strides[:axis] + dense_strides(shape)
        )
