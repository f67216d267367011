"""What a device offers for sending its memory to other processes' devices."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from mesh.kernels.core.backend import Array
from mesh.kernels.core.tensor import Tensor

if TYPE_CHECKING:
    from mesh.kernels.core.manifest import Launch


class Transfer(NamedTuple):
    """A stretch of floats in our device's memory, and the place of the peer at its other end."""

    peer: int
    address: int
    floats: int


class Communicator(Protocol):
    """One connection of some peers. No method waits for another peer, and any thread may call them."""

    @property
    def is_connected(self) -> bool:
        """Once it has been true and is false again, it stays so."""

    @property
    def failure(self) -> str:
        """Why it could not be made, or has broken."""

    def exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        """Queue these on the stream, to go on side by side. Between two peers, they pair up in order."""

    def abort(self, failure: str = "") -> None:
        """What is queued soon ends, and may meanwhile write anything to its targets, on any peer."""


class CommStream(Protocol):
    """A queue of the device's work, which runs beside the stream that computes."""

    #: The name of the backend whose kernels reach its memory.
    device: str

    def new_ticket(self) -> bytes: ...

    def connect(self, ticket: bytes, place: int, peers: int) -> Communicator:
        """Any earlier communicator has been aborted."""

    def wait_for_compute(self) -> None:
        """What is queued here from now on comes after what the compute stream has so far."""

    def hold_compute(self) -> None:
        """The other way round."""

    def finish_compute(self) -> None:
        """Have the host wait for the compute stream."""

    def is_idle(self) -> bool: ...

    def empty(self, floats: int) -> Tensor: ...

    def bind(self, launch: "Launch") -> Callable[[], None]:
        """A call that queues it."""

    def write(self, tensor: Tensor, array: Array) -> None:
        """Only while the stream is idle."""

    def read(self, tensor: Tensor, out: Array) -> None:
        """Only while the stream is idle."""
