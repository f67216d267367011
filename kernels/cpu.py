"""The CPU tier."""

import math
import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import typeof
from numpy.typing import DTypeLike

from mesh.kernels import DeviceError
from mesh.kernels.tensor import Shape, Tensor, dense_strides
from mesh.kernels.tier import Array, Floats, Launch

_CACHE_LINE = 64


class _Port:
    """Stands for whichever array was last given to it."""

    array = np.zeros(0, np.float32)


class CpuTier:
    name = "cpu"
    description = f"{platform.machine()} CPU"
    queue_depth = 1

    def zeros(self, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            raw = np.zeros(size + _CACHE_LINE, np.uint8)
        except (MemoryError, ValueError) as error:
            raise DeviceError(f"out of memory: a buffer of {size:,} bytes does not fit") from error
        start = -raw.ctypes.data % _CACHE_LINE
        return Tensor(raw[start : start + size].view(dtype), np.dtype(dtype), shape, dense_strides(shape))

    def upload(self, array: Array) -> Tensor:
        memory = np.require(array, requirements=("C", "A", "W")).reshape(-1)
        return Tensor(memory, array.dtype, array.shape, dense_strides(array.shape))

    def mailbox(self, shape: Shape, dtype: DTypeLike) -> tuple[Tensor, Array]:
        tensor = self.zeros(shape, dtype)
        return tensor, tensor.memory.reshape(shape)

    def port(self, size: int) -> Tensor:
        return Tensor(_Port(), np.dtype(np.float32), (size,), (1,))

    def feed(self, port: Tensor, array: Floats) -> None:
        assert array.shape == port.shape and array.dtype == port.dtype and array.flags.c_contiguous
        port.memory.array = array

    def drain(self, run: Callable[[], None], port: Tensor, out: Floats) -> None:
        self.feed(port, out)
        run()

    def write(self, tensor: Tensor, array: Array) -> None:
        tensor.memory[tensor.offset : tensor.offset + tensor.size] = array.reshape(-1)

    def read(self, tensor: Tensor, out: Array) -> None:
        out[...] = tensor.memory[tensor.offset : tensor.offset + tensor.size].reshape(out.shape)

    def bind(self, launches: Sequence[Launch]) -> Callable[[], None]:
        calls, ports = [], []
        for launch in launches:
            arguments = list(map(_argument, launch.arguments))
            for place, value in enumerate(launch.arguments):
                if isinstance(value, Tensor) and isinstance(value.memory, _Port):
                    ports.append((arguments, place, value.memory))
            dispatcher: Any = launch.cpu
            # The compiled entry point skips Numba's type dispatch on every call.
            calls.append((dispatcher.compile(tuple(map(typeof, arguments))), arguments))

        def run() -> None:
            for arguments, place, port in ports:
                arguments[place] = port.array
            for function, arguments in calls:
                function(*arguments)

        return run

    def wait(self) -> None:
        """Nothing is ever queued."""


def _argument(value: Tensor | int | float) -> object:
    if isinstance(value, Tensor) and isinstance(value.memory, _Port):
        return value.memory.array
    if isinstance(value, Tensor):
        return value.memory[value.offset : value.offset + value.extent]
    return np.float32(value) if isinstance(value, float) else int(value)
