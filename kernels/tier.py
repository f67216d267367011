"""What a device offers: memory, copies, and sequences of kernel launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mesh.kernels.tensor import Shape, Tensor

Array = NDArray[Any]
Floats = NDArray[np.float32]
Longs = NDArray[np.int64]

THREADS = 256


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. Its twins take the same arguments: flat memory, int64 and float32."""

    cpu: Callable[..., None]
    #: "file:function", for file.cu in this folder.
    cuda: str
    arguments: tuple[Tensor | int | float, ...]
    grid: tuple[int, ...]
    block: int = THREADS


def blocks_for(items: int, per_block: int = THREADS) -> int:
    return -(-items // per_block)


class Tier(Protocol):
    """Work is done in the order of the calls. Only `read` and `wait` must block."""

    #: "cpu" or "cuda".
    name: str
    description: str
    #: How many steps are worth queueing before a wait.
    queue_depth: int

    def zeros(self, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor: ...

    def upload(self, array: Array) -> Tensor:
        """A tensor with the array's values. It may share the array's memory."""

    def mailbox(self, shape: Shape, dtype: DTypeLike) -> tuple[Tensor, Array]:
        """Zeroed memory that kernels and, between a `wait` and the next launch, the host may both use."""

    def port(self, size: int) -> Tensor:
        """A vector of floats for `feed` and `drain`, which copy only if the device has its own memory."""

    def feed(self, port: Tensor, array: Floats) -> None:
        """Let launches read `array` through the port. It must not change before the next `wait`."""

    def drain(self, run: Callable[[], None], port: Tensor, out: Floats) -> None:
        """Call `run`, and wait until what it writes to the port is in `out`."""

    def write(self, tensor: Tensor, array: Array) -> None: ...

    def read(self, tensor: Tensor, out: Array) -> None: ...

    def bind(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Compile launches into one call."""

    def wait(self) -> None: ...


def download(tier: Tier, tensor: Tensor) -> Array:
    out = np.empty(tensor.shape, tensor.dtype)
    tier.read(tensor, out)
    return out
