"""The CPU backend."""

import ctypes
import math
import platform
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import psutil
from numpy.typing import DTypeLike

from mesh.kernels import OutOfMemory
from mesh.kernels.core.backend import Array, Floats, HostBuffer
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Memory, Shape, Tensor
from mesh.kernels.cpu.compiler import entry_of
from mesh.kernels.cpu.thread_pool import ThreadPool

_CACHE_LINE = 64


class _Alias(Memory):
    """Its address changes, so a bound call looks it up each time."""


class _HostBuffer:
    def __init__(self, size: int) -> None:
        self.tensor = _Alias(CpuBackend.name, 0, 4 * size).tensor((size,))

    def read_from(self, array: Floats) -> None:
        tensor = self.tensor
        assert array.shape == tensor.shape and array.dtype == tensor.dtype and array.flags.c_contiguous
        tensor.memory.address = array.ctypes.data

    def write_to(self, out: Floats) -> None:
        self.read_from(out)

    def flush(self, out: Floats, start: int, end: int) -> None:
        """Launches have written to `out` itself."""


class CpuBackend:
    name = "cpu"
    # A pass whose buffers stay in the last cache is quicker than one that shares more work.
    pass_bytes = 12 << 20
    row_floats = 1
    overlap = 0
    quantizes_both_ways = False
    queue_depth = 1

    def __init__(self, threads: int = 1) -> None:
        self.description = f"{platform.machine()} CPU" + f", {threads} threads" * (threads > 1)
        self.capacity: int = psutil.virtual_memory().total
        self._pool = ThreadPool(threads)
        self._allocations: weakref.WeakSet[Memory] = weakref.WeakSet()

    def zeros(self, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
        return self.mailbox(shape, dtype)[0]

    def upload(self, array: Array) -> Tensor:
        return self.share(np.require(array, requirements=("C", "A")))

    def mailbox(self, shape: Shape, dtype: DTypeLike) -> tuple[Tensor, Array]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        # Linux would grant more than it has, and kill the process once the pages are used.
        if (wanted := size + sum(memory.size for memory in self._allocations)) > self.capacity:
            raise OutOfMemory(
                f"out of memory: buffers need {wanted:,} bytes, and there are {self.capacity:,}"
            )
        raw = np.zeros(size + _CACHE_LINE, np.uint8)
        start = -raw.ctypes.data % _CACHE_LINE
        array = raw[start : start + size].view(dtype).reshape(shape)
        tensor = self.share(array)
        self._allocations.add(tensor.memory)
        return tensor, array

    def share(self, array: Array) -> Tensor:
        return Memory(self.name, array.ctypes.data, array.nbytes, array).tensor(array.shape, array.dtype)

    def staging(self, size: int) -> memoryview:
        return np.empty(size, np.uint8).data

    def host_buffer(self, size: int) -> HostBuffer:
        return _HostBuffer(size)

    def write(self, tensor: Tensor, array: Array) -> None:
        array = np.ascontiguousarray(array, tensor.dtype)
        assert array.size == tensor.size and tensor.is_dense
        ctypes.memmove(tensor.address, array.ctypes.data, array.nbytes)

    def read(self, tensor: Tensor, out: Array) -> None:
        assert out.size == tensor.size and out.dtype == tensor.dtype and out.flags.c_contiguous
        ctypes.memmove(out.ctypes.data, tensor.address, out.nbytes)

    def peek(self, tensor: Tensor) -> Array:
        assert tensor.is_dense
        start = tensor.offset * tensor.dtype.itemsize
        return np.ndarray(tensor.shape, tensor.dtype, np.asarray(tensor.memory.owner), start)

    def freeze(self, vector: Tensor, stretch: int) -> None:
        """A copy in memory would cost as much as one to a file."""

    def bind(self, launches: Sequence[Launch]) -> Callable[[], None]:
        words, aliases = [len(launches)], []
        for launch in launches:
            launch.require_device(self.name)
            words += entry_of(launch.kernel, launch.variant.constants).address, len(launch.arguments)
            for given, value in zip(launch.arguments.values(), launch.values().values(), strict=True):
                if isinstance(given, Tensor) and isinstance(given.memory, _Alias):
                    aliases.append((len(words), given.memory, given.offset * given.dtype.itemsize))
                words.append(_word(value))
        script = np.array(words, np.int64)
        perform, cells = partial(self._pool.run, self._pool.address, script.ctypes.data), script.data

        def run() -> None:
            for place, alias, offset in aliases:
                cells[place] = alias.address + offset
            perform()

        # The script holds only addresses.
        bound = run if aliases else perform
        vars(bound)["kept_alive"] = script, tuple(launches), self._pool
        return bound

    def wait(self) -> None:
        """Nothing is ever queued."""


def _word(scalar: int | float) -> int:
    return int(np.float32(scalar).view(np.uint32)) if isinstance(scalar, float) else scalar
