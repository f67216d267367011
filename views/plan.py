"""Collect the launches of one pass through a network, over buffers that are allocated once."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from mesh.kernels.tensor import Shape, Tensor
from mesh.kernels.tier import Launch, Tier
from mesh.views.layout import Layout


class Arena:
    """Buffers that plans share, since only one runs at a time. Each plan's nth request gets the same one."""

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.one = tier.upload(np.ones((), np.float32))
        self._buffers: dict[tuple[int, str], Tensor] = {}

    def buffer(self, number: int, shape: Shape, dtype: DTypeLike) -> Tensor:
        key, size = (number, np.dtype(dtype).name), math.prod(shape)
        if key not in self._buffers or self._buffers[key].size < size:
            self._buffers[key] = self.tier.zeros((size,), dtype)
        return self._buffers[key].narrow(0, 0, size).reshape(*shape)


class Plan:
    """A pass over `shards` shards of `rows` examples each, which all lie along an activation's first axis."""

    def __init__(self, arena: Arena, layout: Layout, weights: Tensor, shards: int, rows: int) -> None:
        self.shards, self.rows, self.examples = shards, rows, shards * rows
        self.one = arena.one
        self._arena, self._layout, self._weights = arena, layout, weights
        self._launches: list[Launch] = []
        self._buffers = 0
        self._sums: Tensor | None = None

    def buffer(self, *shape: int, dtype: DTypeLike = np.float32) -> Tensor:
        self._buffers += 1
        return self._arena.buffer(self._buffers, shape, dtype)

    def add(self, launch: Launch) -> None:
        self._launches.append(launch)

    def parameter(self, name: str) -> Tensor:
        offset, shape = self._layout.place(name)
        return self._weights.narrow(0, offset, math.prod(shape)).reshape(*shape)

    @property
    def sums(self) -> Tensor:
        """A row for each shard: its gradients, then its loss."""
        self._sums = self._sums or self.buffer(self.shards, self._layout.size + 1)
        return self._sums

    def gradient(self, name: str) -> Tensor:
        """Where each shard's gradient of a parameter goes, with shards on the first axis."""
        offset, shape = self._layout.place(name)
        return self.sums.narrow(1, offset, math.prod(shape)).reshape_rows(*shape)

    def bind(self) -> Callable[[], None]:
        return self._arena.tier.bind(self._launches)
