"""Collect the launches of one pass, and give its buffers their places once all are known."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from mesh.kernels import OutOfMemory
from mesh.kernels.core.backend import Backend
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Memory, Tensor
from mesh.views.engine.fusion import fuse, quantizing_once
from mesh.views.engine.placement import place

T = TypeVar("T")

# A launch over more would have too large a grid.
_MOST_BUFFER_BYTES = 1 << 38


class Arena:
    """The memory and the constants that plans share, since only one runs at a time."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._memory = Memory(backend.name, 0, 0)
        self._constants: dict[Hashable, Any] = {}

    def memory(self, size: int) -> Memory:
        if size > self._memory.size:
            # Bound plans keep the old block alive, so one that is barely larger must not need another.
            self._memory = self.backend.zeros((size + size // 256,), np.uint8).memory
        return self._memory

    def constant(self, key: Hashable, make: Callable[[Backend], T]) -> T:
        if key not in self._constants:
            self._constants[key] = make(self.backend)
        value: T = self._constants[key]
        return value


class Plan:
    """A buffer's contents last from the first launch that uses it to the last, unless it is kept."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self._launches: list[Launch] = []
        self._kept: set[Memory] = set()

    def buffer(self, *shape: int, dtype: DTypeLike = np.float32) -> Tensor:
        if (size := math.prod(shape) * np.dtype(dtype).itemsize) > _MOST_BUFFER_BYTES:
            raise OutOfMemory(f"out of memory: one buffer needs {size:,} bytes")
        return Memory("", 0, size).tensor(shape, dtype)

    def add(self, *launches: Launch) -> None:
        self._launches += launches

    def make(self, like: Tensor, launch: Callable[[Tensor], Launch]) -> Tensor:
        """A new buffer of the same shape, and the launch that fills it."""
        out = self.buffer(*like.shape)
        self.add(launch(out))
        return out

    def keep(self, tensor: Tensor) -> Tensor:
        """Let the host read a buffer after the plan has run."""
        self._kept.add(tensor.memory)
        return tensor

    @property
    def size(self) -> int:
        return place(self._fused(), self._kept, self.arena.backend.overlap)[1]

    def finish(self) -> list[Launch]:
        return self._settle(self._fused())

    def bind(self) -> Callable[[], None]:
        return self.arena.backend.bind(self.finish())

    def bind_in_two(self, steady: Memory) -> tuple[Callable[[], None], Callable[[], None]]:
        """What depends on that memory alone, such as quantised weights, and then the rest.

        The rest may run many times, while no other plan uses the arena.
        """
        known, early, late = {steady}, list[Launch](), list[Launch]()
        launches = self._fused()
        writers = Counter(a.tensor.memory for launch in launches for a in launch.accesses if a.is_write)
        for launch in launches:
            read, written = (
                {a.tensor.memory for a in launch.accesses if a.is_write is kind} for kind in (False, True)
            )
            if is_early := read <= known and all(
                writers[memory] == 1 and not memory.device for memory in written
            ):
                known |= written
            (early if is_early else late).append(launch)
        self._kept |= known
        self._settle([*early, *late])
        return self.arena.backend.bind(early) if early else lambda: None, self.arena.backend.bind(late)

    def _fused(self) -> list[Launch]:
        launches = fuse(self._launches, self._kept)
        return quantizing_once(launches) if self.arena.backend.quantizes_both_ways else launches

    def _settle(self, launches: list[Launch]) -> list[Launch]:
        offsets, size = place(launches, self._kept, self.arena.backend.overlap)
        arena = self.arena.memory(size)
        for memory, offset in offsets.items():
            memory.device, memory.address, memory.owner = arena.device, arena.address + offset, arena
        return launches
