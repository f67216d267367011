"""A convolution, its transpose and its weight gradient, each as a matrix product over tables of offsets."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mesh.kernels import OutOfMemory
from mesh.kernels.matmul import Matrix, Table, matmul
from mesh.kernels.padding import pad
from mesh.kernels.tensor import Shape, Tensor
from mesh.kernels.tier import Tier
from mesh.views.layers.weighted import weight_gradient
from mesh.views.tape import Tape


class Windows:
    """Along both axes, tap k of place o in the small image lies on place o stride + k - offset in the large.

    Outside either image there are zeros. The weight is (size, size, large channels, small channels).
    """

    def __init__(self, tape: Tape, large: Shape, small: Shape, size: int, stride: int, offset: int) -> None:
        self._tape, self._plan, self._shards, self._examples = tape, tape.plan, *tape.batch[1:]
        self._large, self._small, self._size, self._stride, self._offset = large, small, size, stride, offset
        self._framed: dict[Tensor, Tensor] = {}

    def gather(self, large: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """From large to small. Each chain runs over the taps row by row, and each tap's channels."""
        small, channels = self._plan.buffer(self._tape.examples, *self._small), self._small[2]
        matrix, out = weight.reshape(-1, channels).broadcast(self._shards), self._by_shard(small)
        self._plan.add(matmul(self._patches(large), matrix, out, bias))
        return small

    def correlate(self, large: Tensor, small: Tensor) -> Tensor:
        """The weight's gradient, where one image is the layer's input and the other its output's gradient."""
        return weight_gradient(self._tape, self._patches(large), self._by_shard(small))

    def spread(self, small: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """From small to large. Places that differ by the stride meet the same taps, and share one product."""
        size, stride, offset, (*sides, channels) = self._size, self._stride, self._offset, self._large
        large, before = (
            self._plan.buffer(self._tape.examples, *self._large),
            max(0, (size - 1 - offset) // stride),
        )
        framed = self._frame(small, before, [before + (side - 1 + offset) // stride + 1 for side in sides])
        image, down, across, _ = framed.strides
        for firsts in itertools.product(*(range(min(stride, side)) for side in sides)):
            counts = [len(range(first, side, stride)) for first, side in zip(firsts, sides, strict=True)]
            phases = [(first + offset) % stride for first in firsts]
            taps = [len(range(phase, size, stride)) for phase in phases]
            m, k = self._examples * math.prod(counts), math.prod(taps) * self._small[2]
            corner = sum(
                (before + (f + offset) // stride) * s for f, s in zip(firsts, (down, across), strict=True)
            )
            # Later taps lie on earlier places of the small image.
            back = (taps[0] - 1) * down + (taps[1] - 1) * across
            a_rows = self._table(
                corner - back, (self._examples, image), (counts[0], down), (counts[1], across)
            )
            a_terms = self._table(back, (taps[0], -down), (taps[1], -across), (self._small[2], 1))
            w_down, w_across, w_column, _ = weight.strides
            b_terms = self._table(
                phases[0] * w_down + phases[1] * w_across,
                *((taps[0], stride * w_down), (taps[1], stride * w_across), (self._small[2], 1)),
            )
            c_rows = self._table(
                firsts[0] * large.strides[1] + firsts[1] * channels,
                (self._examples, large.strides[0]),
                *((counts[0], stride * large.strides[1]), (counts[1], stride * channels)),
            )
            a = Matrix(framed, (1, self._shards, m, k), (0, self._examples * image, 0, 0), a_rows, a_terms)
            b = Matrix(weight, (1, self._shards, k, channels), (0, 0, 0, w_column), b_terms)
            c = Matrix(large, (1, self._shards, m, channels), (0, large.size // self._shards, 0, 1), c_rows)
            self._plan.add(matmul(a, b, c, bias))
        return large

    def _by_shard(self, small: Tensor) -> Tensor:
        return small.reshape(self._shards, -1, self._small[2])

    def _patches(self, large: Tensor) -> Matrix:
        """A row for each place of the small image, which holds its window of the large one."""
        size, stride, (height, width, _) = self._size, self._stride, self._small
        framed = self._frame(large, self._offset, [(side - 1) * stride + size for side in (height, width)])
        image, down, across, _ = framed.strides
        rows = self._table(0, (self._examples, image), (height, stride * down), (width, stride * across))
        terms = self._table(0, (size, down), (size * across, 1))
        shape = 1, self._shards, self._examples * height * width, size * size * across
        return Matrix(framed, shape, (0, self._examples * image, 0, 0), rows, terms)

    def _frame(self, images: Tensor, before: int, at_least: list[int]) -> Tensor:
        count, *sides, channels = images.shape
        framed = [max(before + side, wanted) for side, wanted in zip(sides, at_least, strict=True)]
        if framed != sides and images not in self._framed:
            self._framed[images] = self._plan.buffer(count, *framed, channels)
            self._plan.add(pad(images, self._framed[images], before, before, clamp=False))
        return self._framed.get(images, images)

    def _table(self, start: int, *axes: tuple[int, int]) -> Table | None:
        """The offsets of a grid whose axes are each a length and a stride; None if it is empty."""
        if not all(length for length, _ in axes):
            return None
        return self._plan.arena.constant((start, axes), _table_maker(start, axes))


def _table_maker(start: int, axes: tuple[tuple[int, int], ...]) -> Callable[[Tier], Table]:
    def make(tier: Tier) -> Table:
        reach = start + sum((length - 1) * max(stride, 0) for length, stride in axes)
        if reach >= 2**31:
            raise OutOfMemory("out of memory: a shard's images have over 2^31 values; use more shards")
        offsets: Any = np.array([start], np.int32)
        for length, stride in axes:
            offsets = np.add.outer(offsets, np.arange(length, dtype=np.int32) * np.int32(stride)).ravel()
        has_quads = axes[-1][1] == 1 and axes[-1][0] % 4 == 0 and not (offsets[::4] % 4).any()
        return Table(tier.upload(offsets), reach, not (offsets % 4).any(), has_quads)

    return make
