"""A strided view of a backend's memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Shape = tuple[int, ...]
FLOAT = np.dtype(np.float32)


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merge_axes(axes: Iterable[Shape]) -> list[Shape]:
    """An axis is its length, and its stride in each of some tensors. Those that run on in all become one."""
    merged: list[Shape] = []
    for length, *strides in axes:
        if merged and merged[-1][1:] == tuple(length * stride for stride in strides):
            merged[-1] = merged[-1][0] * length, *strides
        elif length > 1:
            merged.append((length, *strides))
    return merged


@dataclass(eq=False)
class Memory:
    #: The name of the backend whose kernels reach it; empty for a plan's buffer that has no place yet.
    device: str
    address: int
    size: int
    #: Whatever must stay alive for the address to hold.
    owner: object = None

    def tensor(self, shape: Shape, dtype: DTypeLike = FLOAT) -> "Tensor":
        return Tensor(self, np.dtype(dtype), shape, dense_strides(shape))


@dataclass(frozen=True, eq=False)
class Tensor:
    memory: Memory
    dtype: np.dtype[Any]
    shape: Shape
    #: Strides and offset count elements.
    strides: Shape
    offset: int = 0

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def address(self) -> int:
        return self.memory.address + self.offset * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """Elements from the first to the last that the view touches."""
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @cached_property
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
        shape = tuple(self.size // -math.prod(shape) if n == -1 else n for n in shape)
        assert math.prod(shape) == self.size
        return replace(self, shape=shape, strides=dense_strides(shape))

    def permute(self, *axes: int) -> "Tensor":
        return replace(
            self, shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes)
        )

    def transpose(self) -> "Tensor":
        """Swap the last two axes."""
        *outer, rows, columns = range(len(self.shape))
        return self.permute(*outer, columns, rows)

    def broadcast(self, *shape: int) -> "Tensor":
        """Repeat the view along new leading axes."""
        return replace(self, shape=(*shape, *self.shape), strides=(*(0 for _ in shape), *self.strides))

    def widen(self, axes: int) -> "Tensor":
        """Add leading axes of length 1, up to `axes` in all."""
        return self.broadcast(*[1] * (axes - len(self.shape)))

    def view(self, dtype: DTypeLike) -> "Tensor":
        """The same bytes, as a vector of another type."""
        assert self.is_dense
        old, new = self.dtype.itemsize, np.dtype(dtype).itemsize
        return Tensor(self.memory, np.dtype(dtype), (self.size * old // new,), (1,), self.offset * old // new)
