"""The CUDA backend, on the driver API. Bound launches are one graph, in which independent ones overlap."""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

from mesh.kernels import DeviceError, OutOfMemory
from mesh.kernels.core.backend import Array, Floats, HostBuffer, download
from mesh.kernels.core.manifest import Launch, Variant
from mesh.kernels.core.tensor import Memory, Shape, Tensor
from mesh.kernels.cuda import nvrtc
from mesh.kernels.cuda.order import prerequisites

_PINNED_BUFFERS = 4


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the driver, and return its result or raise DeviceError."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def identify(device: object) -> tuple[str, str]:
    """A GPU's architecture and name. Raises DeviceError unless NVRTC builds for it."""
    names = driver.CUdevice_attribute
    major = call(driver.cuDeviceGetAttribute, names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call(driver.cuDeviceGetAttribute, names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    arch, name = f"sm_{major}{minor}", call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
    nvrtc.require_support(arch, name)
    return arch, name


class Loaded(NamedTuple):
    function: object
    threads: int
    shared_bytes: int
    most_blocks: float

    def sizes(self, launch: Launch) -> tuple[int, int, int]:
        """The grid, the block and the dynamic shared memory."""
        return int(min(launch.grid, self.most_blocks)), self.threads, self.shared_bytes


def load(variant: Variant, image: nvrtc.Image, device: object, arch: str) -> Loaded:
    """Into the current context."""
    module = call(driver.cuModuleLoadData, image.cubin)
    function = call(driver.cuModuleGetFunction, module, nvrtc.entry_name(variant).encode())
    if shared_bytes := nvrtc.dynamic_shared_bytes(variant, arch):
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(driver.cuFuncSetAttribute, function, limit, shared_bytes)
    block = nvrtc.block_threads(variant, arch)
    if not variant.kernel.persistent:
        return Loaded(function, block, shared_bytes, math.inf)
    count = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    each = call(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, block, shared_bytes)
    return Loaded(function, block, shared_bytes, each * call(driver.cuDeviceGetAttribute, count, device))


class _Graph:
    def __init__(self, executable: object, stream: object, launches: Sequence[Launch]) -> None:
        self._executable, self._stream = executable, stream
        # The graph holds only addresses, so this keeps their memory alive.
        self._launches = tuple(launches)
        weakref.finalize(self, driver.cuGraphExecDestroy, executable).atexit = False

    def __call__(self) -> None:
        call(driver.cuGraphLaunch, self._executable, self._stream)


class _HostBuffer:
    """It keeps no array, since pinned memory is lent again only once nobody holds it."""

    def __init__(self, backend: "CudaBackend", size: int) -> None:
        self._backend, self.tensor = backend, backend.zeros((size,))

    def read_from(self, array: Floats) -> None:
        self._backend.write(self.tensor, array)

    def write_to(self, out: Floats) -> None:
        """Launches write to the device's memory."""

    def flush(self, out: Floats, start: int, end: int) -> None:
        self._backend.read(self.tensor.narrow(0, start, end - start), out[start:end])


class CudaBackend:
    """Uses the first visible device, from the thread that made it."""

    name = "cuda"
    queue_depth = 128
    row_floats = 32
    overlap = 6
    quantizes_both_ways = True

    def __init__(self) -> None:
        try:
            call(driver.cuInit, 0)
        except RuntimeError as error:
            raise DeviceError("the NVIDIA driver's library, libcuda, was not found") from error
        self._device = device = call(driver.cuDeviceGet, 0)
        self.arch, self.description = identify(device)
        self._context = call(driver.cuDevicePrimaryCtxRetain, device)
        call(driver.cuCtxSetCurrent, self._context)
        self.capacity = int(call(driver.cuDeviceTotalMem, device))
        self.pass_bytes = self.capacity // 6
        self.stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._functions: dict[Variant, Loaded] = {}
        self._pinned: dict[int, Array] = {}
        self._lent: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    @property
    def ordinal(self) -> int:
        """Among the visible devices."""
        return int(self._device)

    def zeros(self, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        status, address = driver.cuMemAlloc(min(size, 2**63))
        if status:
            free = f"{driver.cuMemGetInfo()[1] or 0:,} are free ({status.name})"
            raise OutOfMemory(f"out of GPU memory: a buffer needs {size:,} bytes, and {free}")
        call(driver.cuMemsetD8Async, address, 0, size, self.stream)
        return self._memory(int(address), size, driver.cuMemFree).tensor(shape, dtype)

    def upload(self, array: Array) -> Tensor:
        tensor = self.zeros(array.shape, array.dtype)
        self.write(tensor, array)
        return tensor

    def mailbox(self, shape: Shape, dtype: DTypeLike) -> tuple[Tensor, Array]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        # With unified addressing, kernels reach pinned memory at its host address.
        address = int(call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        buffer: Any = (ctypes.c_char * size).from_address(address)
        buffer.memory = self._memory(address, size, driver.cuMemFreeHost)
        array = np.frombuffer(buffer, dtype).reshape(shape)
        array[...] = 0
        return buffer.memory.tensor(shape, dtype), array

    def share(self, array: Array) -> Tensor:
        host = array.ctypes.data
        call(driver.cuMemHostRegister, host, array.nbytes, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        address = int(call(driver.cuMemHostGetDevicePointer, host, 0))
        memory = self._memory(address, array.nbytes, lambda _: driver.cuMemHostUnregister(array.ctypes.data))
        return memory.tensor(array.shape, array.dtype)

    def staging(self, size: int) -> memoryview:
        """Pinned, unless the host refuses, or a slow partner keeps all such buffers in a send queue."""
        free = [place for place in range(_PINNED_BUFFERS) if place not in self._lent]
        if not free or not size:
            return np.empty(size, np.uint8).data
        if free[0] not in self._pinned or self._pinned[free[0]].size < size:
            try:
                self._pinned[free[0]] = self.mailbox((size,), np.uint8)[1]
            except DeviceError:
                self._pinned[free[0]] = np.empty(size, np.uint8)
        self._lent[free[0]] = loan = self._pinned[free[0]][:size]
        return loan.data

    def host_buffer(self, size: int) -> HostBuffer:
        return _HostBuffer(self, size)

    def write(self, tensor: Tensor, array: Array) -> None:
        array = np.ascontiguousarray(array, tensor.dtype)
        assert array.size == tensor.size and tensor.is_dense
        # From pageable memory this returns once the bytes are staged, so the array is free again.
        # Only a host buffer is given pinned memory.
        call(driver.cuMemcpyHtoDAsync, tensor.address, array.ctypes.data, array.nbytes, self.stream)

    def read(self, tensor: Tensor, out: Array) -> None:
        assert out.size == tensor.size and out.dtype == tensor.dtype and out.flags.c_contiguous
        call(driver.cuMemcpyDtoHAsync, out.ctypes.data, tensor.address, out.nbytes, self.stream)
        self.wait()

    def peek(self, tensor: Tensor) -> Array:
        return download(self, tensor)

    def freeze(self, vector: Tensor, stretch: int) -> Iterator[Array] | None:
        # As much again stays free, for what training may yet allocate.
        if driver.cuMemGetInfo()[1] < 2 * vector.size * vector.dtype.itemsize:
            return None
        try:
            copy = self.zeros(vector.shape, vector.dtype)
        except OutOfMemory:
            return None
        call(driver.cuMemcpyDtoDAsync, copy.address, vector.address, copy.memory.size, self.stream)
        self.wait()
        return self._copy_out(copy, stretch)

    def bind(self, launches: Sequence[Launch]) -> Callable[[], None]:
        for launch in launches:
            launch.require_device(self.name)
        self._load({launch.variant for launch in launches})
        graph, nodes = call(driver.cuGraphCreate, 0), list[object]()
        try:
            for launch, earlier in zip(launches, prerequisites(launches), strict=True):
                nodes.append(self._add_node(graph, launch, [nodes[index] for index in earlier]))
            return _Graph(call(driver.cuGraphInstantiate, graph, 0), self.stream, launches)
        finally:
            driver.cuGraphDestroy(graph)

    def wait(self) -> None:
        call(driver.cuStreamSynchronize, self.stream)

    def _copy_out(self, vector: Tensor, stretch: int) -> Iterator[Array]:
        """On a stream of its own, and through pinned memory, so that no launch waits for it."""
        call(driver.cuCtxSetCurrent, self._context)
        _, buffer = self.mailbox((stretch,), vector.dtype)
        stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        try:
            for start in range(0, vector.size, stretch):
                part = buffer[: vector.size - start]
                source = vector.narrow(0, start, part.size).address
                call(driver.cuMemcpyDtoHAsync, part.ctypes.data, source, part.nbytes, stream)
                call(driver.cuStreamSynchronize, stream)
                yield part
        finally:
            driver.cuStreamDestroy(stream)

    def _memory(self, address: int, size: int, free: Callable[[int], object]) -> Memory:
        memory = Memory(self.name, address, size)
        weakref.finalize(memory, free, address).atexit = False
        return memory

    def _load(self, variants: set[Variant]) -> None:
        missing = list(variants - self._functions.keys())
        for variant, image in zip(missing, nvrtc.images(missing, self.arch), strict=True):
            self._functions[variant] = load(variant, image, self._device, self.arch)

    def _add_node(self, graph: object, launch: Launch, after: list[object]) -> object:
        values = [_argument(value) for name, value in launch.values().items() if name in launch.kernel.layout]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        node, loaded = driver.CUDA_KERNEL_NODE_PARAMS(), self._functions[launch.variant]
        node.func, node.kernelParams = loaded.function, ctypes.addressof(pointers)
        node.gridDimX, node.blockDimX, node.sharedMemBytes = loaded.sizes(launch)
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        return call(driver.cuGraphAddKernelNode, graph, after or None, len(after), node)


def _argument(scalar: int | float) -> ctypes.c_float | ctypes.c_int64:
    return ctypes.c_float(scalar) if isinstance(scalar, float) else ctypes.c_int64(scalar)
