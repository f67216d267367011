"""What the round loop needs from a way in which gradients go from device to device."""

from collections.abc import Sequence
from typing import Protocol

from mesh.program import Floats
from mesh.tree import Span


class Carrier(Protocol):
    """An all-reduce of one program's gradients by the fixed tree. No method waits for another peer.

    The peers of one connection must start the same rounds in the same order. If they do not, or if one of
    them dies, a round is never done, and the caller aborts. The round can then be computed on the host.
    """

    @property
    def is_connected(self) -> bool: ...

    @property
    def failure(self) -> str:
        """Why the latest connection could not be made, or has broken. Empty after `abort`."""

    @property
    def carries_round(self) -> bool:
        """Whether the program's open round is of the kind that lies on the device. All peers say the same."""

    def new_ticket(self) -> bytes:
        """What all peers of a new connection must be given. It serves once. May raise MeshError."""

    def connect(self, ticket: bytes, place: int, peers: int) -> None:
        """Begin to connect, in the background. There is no other connection."""

    def abort(self) -> None:
        """End the connection or the attempt, and any round. Another thread may call it during `start`."""

    def start(self, step: int, spans: Sequence[Span]) -> None:
        """Compute the shards of our place, and have them leave while the backward pass goes on.

        The spans, one for each place, tile all shards. Some may be empty.
        """

    def is_done(self) -> bool:
        """Whether the total of the round that was started has come in."""

    def total(self) -> Floats:
        """A copy of that total, as `Program.compute` would give it for all shards."""

    def apply(self, step: int) -> bool:
        """As `Program.apply`, with that total."""
