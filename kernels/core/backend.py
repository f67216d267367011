"""What a device offers: memory, copies, and sequences of kernel launches."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mesh.kernels.core.tensor import Shape, Tensor

if TYPE_CHECKING:
    from mesh.kernels.core.manifest import Launch

Array = NDArray[Any]
Floats = NDArray[np.float32]


class HostBuffer(Protocol):
    """A vector of floats that stands for one host array after another. Only a GPU's makes copies.

    The caller keeps each array alive for as long as launches use it.
    """

    #: What launches are given.
    tensor: Tensor

    def read_from(self, array: Floats) -> None:
        """Let launches read `array`. It must not change before the next `wait`."""

    def write_to(self, out: Floats) -> None:
        """Let launches write for `out`. What they write is there after a `flush`."""

    def flush(self, out: Floats, start: int, end: int) -> None:
        """Wait until that stretch of the tensor is in the same stretch of `out`."""


class Backend(Protocol):
    """Work is done in the order of the calls. Only `read`, `wait` and a `flush` must block."""

    #: "cpu" or "cuda".
    name: str
    description: str
    #: Bytes of memory in all.
    capacity: int
    #: Shards share one pass while its buffers take less than this.
    pass_bytes: int
    #: Products are quicker for rows that have a multiple of this many floats.
    row_floats: int
    #: How many later launches may run beside an earlier one, if they share no buffer with it.
    overlap: int
    #: Whether reading a matrix once is worth holding its bricks and its transpose's at one time.
    quantizes_both_ways: bool
    #: The most steps that are worth queueing before a wait.
    queue_depth: int

    def zeros(self, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor: ...

    def upload(self, array: Array) -> Tensor:
        """A tensor with the array's values. It may share the array's memory."""

    def mailbox(self, shape: Shape, dtype: DTypeLike) -> tuple[Tensor, Array]:
        """Zeroed memory that kernels and, between a `wait` and the next launch, the host may both use."""

    def share(self, array: Array) -> Tensor:
        """Let kernels reach the array's own memory."""

    def staging(self, size: int) -> memoryview:
        """Memory that a host buffer reaches quickest. It is used again once nobody holds it."""

    def host_buffer(self, size: int) -> HostBuffer: ...

    def write(self, tensor: Tensor, array: Array) -> None: ...

    def read(self, tensor: Tensor, out: Array) -> None: ...

    def peek(self, tensor: Tensor) -> Array:
        """A dense tensor's values until the next launch: its own memory, if the host reaches that."""

    def freeze(self, vector: Tensor, stretch: int) -> Iterator[Array] | None:
        """Its present values, so many at a time, for any thread to take later. Each lasts until the next.

        None if the device would gain nothing by it, or has no room for a copy.
        """

    def bind(self, launches: Sequence["Launch"]) -> Callable[[], None]:
        """Compile launches into one call, which allocates nothing."""

    def wait(self) -> None: ...


#: Takes the values of a launch's arguments, and where to run it: on how many threads, or on which stream.
Relaunch = Callable[[Sequence[int | float], int], None]


def download(backend: Backend, tensor: Tensor) -> Array:
    out = np.empty(tensor.shape, tensor.dtype)
    backend.read(tensor, out)
    return out
