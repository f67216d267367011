"""Collect the launches of one pass, and give its buffers their places once all are known."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from mesh.kernels import OutOfMemory
from mesh.kernels.core.backend import Backend
from mesh.kernels.core.jit import blocks
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Memory, Tensor
from mesh.views.engine.fusion import fuse

T = TypeVar("T")

_ALIGNMENT = 256
# Smaller buffers are not reused: that would save little, and make independent launches wait on each other.
_REUSED_BYTES = 1 << 20


class Arena:
    """The memory and the constants that plans share, since only one runs at a time."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._memory = Memory(backend.name, 0, 0)
        self._constants: dict[Hashable, Any] = {}

    def memory(self, size: int) -> Memory:
        if size > self._memory.size:
            self._memory = self.backend.zeros((size,), np.uint8).memory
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
        size, capacity = math.prod(shape) * np.dtype(dtype).itemsize, self.arena.backend.capacity
        if size > capacity:
            raise OutOfMemory(f"out of memory: one buffer needs {size:,} bytes, and there are {capacity:,}")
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
        return self._offsets(fuse(self._launches, self._kept))[1]

    def finish(self) -> list[Launch]:
        launches = fuse(self._launches, self._kept)
        offsets, size = self._offsets(launches)
        arena = self.arena.memory(size)
        for memory, offset in offsets.items():
            memory.device, memory.address, memory.owner = arena.device, arena.address + offset, arena
        return launches

    def bind(self) -> Callable[[], None]:
        return self.arena.backend.bind(self.finish())

    def _offsets(self, launches: list[Launch]) -> tuple[dict[Memory, int], int]:
        uses = [dict.fromkeys(a.tensor.memory for a in launch.accesses) for launch in launches]
        last_use = {memory: index for index, memories in enumerate(uses) for memory in memories}
        offsets: dict[Memory, int] = {}
        free: defaultdict[int, list[int]] = defaultdict(list)
        end = 0
        for index, memories in enumerate(uses):
            for memory in memories:
                if memory.device or memory in offsets:
                    continue
                if free[memory.size]:
                    offsets[memory] = free[memory.size].pop(0)
                else:
                    offsets[memory], end = end, end + _ALIGNMENT * blocks(memory.size, _ALIGNMENT)
            for memory in offsets.keys() & memories:
                if last_use[memory] == index and memory.size >= _REUSED_BYTES and memory not in self._kept:
                    free[memory.size] = sorted([*free[memory.size], offsets[memory]])
        return offsets, end
