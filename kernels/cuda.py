"""The CUDA tier, on the driver API. A bound sequence of launches is one CUDA graph."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

from mesh.kernels import DeviceError, nvrtc
from mesh.kernels.tensor import Shape, Tensor, dense_strides
from mesh.kernels.tier import Array, Floats, Launch


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the driver, and return its result or raise DeviceError."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


class _Allocation:
    def __init__(self, address: int, free: Callable[[int], object]) -> None:
        self.address = address
        weakref.finalize(self, free, address).atexit = False


class _Graph:
    def __init__(self, executable: object, stream: object, launches: Sequence[Launch]) -> None:
        self._executable, self._stream = executable, stream
        # The graph holds only addresses, so this keeps their memory alive.
        self._launches = tuple(launches)
        weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False

    def __call__(self) -> None:
        call(driver.cuGraphLaunch, self._executable, self._stream)


class CudaTier:
    """Uses the first visible device, from the thread that made it."""

    name = "cuda"
    queue_depth = 32

    def __init__(self) -> None:
        try:
            call(driver.cuInit, 0)
        except RuntimeError as error:
            raise DeviceError("the NVIDIA driver's library, libcuda, was not found") from error
        nvrtc.version()
        device = call(driver.cuDeviceGet, 0)
        call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, device))
        names = driver.CUdevice_attribute
        major = call(driver.cuDeviceGetAttribute, names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = call(driver.cuDeviceGetAttribute, names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.arch = f"sm_{major}{minor}"
        self.description: str = call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        self.stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._modules: dict[str, object] = {}

    def zeros(self, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        status, address = driver.cuMemAlloc(min(size, 2**63))
        if status:
            raise DeviceError(f"out of GPU memory: a buffer of {size:,} bytes does not fit ({status.name})")
        call(driver.cuMemsetD8Async, address, 0, size, self.stream)
        return Tensor(
            _Allocation(int(address), driver.cuMemFree), np.dtype(dtype), shape, dense_strides(shape)
        )

    def upload(self, array: Array) -> Tensor:
        tensor = self.zeros(array.shape, array.dtype)
        self.write(tensor, array)
        return tensor

    def mailbox(self, shape: Shape, dtype: DTypeLike) -> tuple[Tensor, Array]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        # With unified addressing, kernels reach pinned memory at its host address.
        address = int(call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        memory: Any = (ctypes.c_char * size).from_address(address)
        memory.allocation = _Allocation(address, driver.cuMemFreeHost)
        array = np.frombuffer(memory, dtype).reshape(shape)
        array[...] = 0
        return Tensor(memory.allocation, np.dtype(dtype), shape, dense_strides(shape)), array

    def port(self, size: int) -> Tensor:
        return self.zeros((size,))

    def feed(self, port: Tensor, array: Floats) -> None:
        self.write(port, array)

    def drain(self, run: Callable[[], None], port: Tensor, out: Floats) -> None:
        run()
        self.read(port, out)

    def write(self, tensor: Tensor, array: Array) -> None:
        array = np.ascontiguousarray(array, tensor.dtype)
        assert array.size == tensor.size
        # From pageable memory this returns once the bytes are staged, so the array is free again.
        call(driver.cuMemcpyHtoDAsync, _address(tensor), array.ctypes.data, array.nbytes, self.stream)

    def read(self, tensor: Tensor, out: Array) -> None:
        assert out.size == tensor.size and out.dtype == tensor.dtype and out.flags.c_contiguous
        call(driver.cuMemcpyDtoHAsync, out.ctypes.data, _address(tensor), out.nbytes, self.stream)
        self.wait()

    def bind(self, launches: Sequence[Launch]) -> Callable[[], None]:
        functions = [self.function(launch.cuda) for launch in launches]
        call(
            driver.cuStreamBeginCapture,
            self.stream,
            driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
        )
        try:
            for function, launch in zip(functions, launches, strict=True):
                values, types = zip(*map(_argument, launch.arguments), strict=True)
                grid = (*launch.grid, 1, 1)[:3]
                call(
                    driver.cuLaunchKernel,
                    function,
                    *grid,
                    launch.block,
                    1,
                    1,
                    0,
                    self.stream,
                    (values, types),
                    0,
                )
        finally:
            _, graph = driver.cuStreamEndCapture(self.stream)
        executable = call(driver.cuGraphInstantiate, graph, 0)
        call(driver.cuGraphDestroy, graph)
        return _Graph(executable, self.stream, launches)

    def wait(self) -> None:
        call(driver.cuStreamSynchronize, self.stream)

    def function(self, kernel: str) -> object:
        file, name = kernel.split(":")
        if file not in self._modules:
            self._modules[file] = call(driver.cuModuleLoadData, nvrtc.image(file, self.arch))
        return call(driver.cuModuleGetFunction, self._modules[file], name.encode())


def _address(tensor: Tensor) -> int:
    return int(tensor.memory.address + tensor.offset * tensor.dtype.itemsize)


def _argument(value: Tensor | int | float) -> tuple[object, type]:
    if isinstance(value, Tensor):
        return _address(value), ctypes.c_void_p
    return (value, ctypes.c_float) if isinstance(value, float) else (int(value), ctypes.c_longlong)
