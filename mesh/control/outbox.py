"""What leaves the state machine: messages at once, and the rest when the caller drains it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from mesh.messages import PeerMessage, Reply


class Port(Protocol):
    """The way to the other peers. Gradients may leave during the backward pass, so sending cannot wait."""

    def send(self, ranks: Sequence[int], message: PeerMessage) -> None:
        """Never blocks, and may drop the message."""

    def buffer(self, step: int, size: int) -> memoryview:
        """Memory for a step's gradients, where they travel from. It is ours until the step after next."""

    def backlog(self) -> Mapping[int, float]:
        """For each rank to which a large message has yet to leave, since when."""


class Outbox:
    def __init__(self, port: Port) -> None:
        self.send, self.buffer, self.backlog = port.send, port.buffer, port.backlog
        self.replies: list[Reply] = []
        #: Lines for the log. Events are routine, and warnings tell of faults and their repair.
        self.events: list[str] = []
        self.warnings: list[str] = []
        #: Whether the others should hear from us before the next regular heartbeat.
        self.news = True
        #: Whether large messages are on their way out to peers that are live.
        self.is_sending = False
