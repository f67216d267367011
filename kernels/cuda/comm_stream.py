"""The CUDA stream on which NCCL's transfers, and the launches between them, run beside a backward pass."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from cuda.bindings import driver

from mesh.kernels import OutOfMemory
from mesh.kernels.core.backend import Array
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Memory, Tensor
from mesh.kernels.cuda import eager, nccl
from mesh.kernels.cuda.backend import call
from mesh.kernels.cuda.communicator import NcclCommunicator
from mesh.kernels.cuda.sharing import claim_card

_MOST_PEERS = 1024


class NcclStream:
    """Its communicators share one stream, so what an aborted one left there ends before the next begins."""

    device = "cuda"

    def __init__(self, ordinal: int, compute_stream: Callable[[], int]) -> None:
        """`compute_stream` gives the handle of the stream on which the calling thread computes."""
        nccl.library()
        self._ordinal, self._compute_stream, self._context = (
            ordinal,
            compute_stream,
            eager.context_of(ordinal),
        )
        claim_card(bytes(call(driver.cuDeviceGetUuid, call(driver.cuDeviceGet, ordinal)).bytes).hex())
        with eager.current(self._context):
            _, _, urgent = driver.cuCtxGetStreamPriorityRange()
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._stream = int(call(driver.cuStreamCreateWithPriority, flags, urgent))
            self._event = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._greetings = self.empty(_MOST_PEERS)
        self._latest: NcclCommunicator | None = None

    def new_ticket(self) -> bytes:
        return nccl.unique_id()

    def connect(self, ticket: bytes, place: int, peers: int) -> NcclCommunicator:
        assert 0 <= place < peers <= _MOST_PEERS
        enter = partial(call, driver.cuCtxSetCurrent, self._context)
        self._latest = NcclCommunicator(
            ticket, place, peers, self._stream, self._greetings.address, enter, self.is_idle, self._latest
        )
        return self._latest

    def wait_for_compute(self) -> None:
        self._order(self._compute_stream(), self._stream)

    def hold_compute(self) -> None:
        self._order(self._stream, self._compute_stream())

    def finish_compute(self) -> None:
        self._call(driver.cuStreamSynchronize, self._compute_stream())

    def is_idle(self) -> bool:
        with eager.current(self._context):
            (status,) = driver.cuStreamQuery(self._stream)
        if status and status != driver.CUresult.CUDA_ERROR_NOT_READY:
            self._call(driver.cuStreamQuery, self._stream)
        return not status

    def empty(self, floats: int) -> Tensor:
        with eager.current(self._context):
            status, address = driver.cuMemAlloc(4 * floats)
        if status:
            raise OutOfMemory(f"out of GPU memory: --link nccl needs {4 * floats:,} bytes ({status.name})")
        memory = Memory(self.device, int(address), 4 * floats)
        weakref.finalize(memory, driver.cuMemFree, address).atexit = False
        return memory.tensor((floats,))

    def bind(self, launch: Launch) -> Callable[[], None]:
        return partial(eager.prepare(launch, self._ordinal), list(launch.values().values()), self._stream)

    def write(self, tensor: Tensor, array: Array) -> None:
        assert array.nbytes == 4 * tensor.size and array.flags.c_contiguous
        self._call(driver.cuMemcpyHtoDAsync, tensor.address, array.ctypes.data, array.nbytes, self._stream)

    def read(self, tensor: Tensor, out: Array) -> None:
        assert out.nbytes == 4 * tensor.size and out.flags.c_contiguous
        self._call(driver.cuMemcpyDtoHAsync, out.ctypes.data, tensor.address, out.nbytes, self._stream)
        self._call(driver.cuStreamSynchronize, self._stream)

    def _order(self, first: int, second: int) -> None:
        self._call(driver.cuEventRecord, self._event, first)
        self._call(driver.cuStreamWaitEvent, second, self._event, 0)

    def _call(self, function: Callable[..., Any], *arguments: object) -> None:
        """Autograd's threads may have no context yet."""
        with eager.current(self._context):
            call(function, *arguments)
