"""Carry the core's messages to and from the other peers, over ZeroMQ or through shared memory."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from mesh import wire
from mesh.errors import BadMessage, WrongVersion
from mesh.messages import Gradients, Heartbeat, Hello, PeerMessage, Rejection, Reply, Request, Total
from mesh.peers.net.handshake import Handshake
from mesh.peers.net.link import LARGE_FRAME_BYTES, Link

_log = logging.getLogger("mesh")


class Receiver(Protocol):
    def connect(self, rank: int) -> None: ...

    def note_loading(self, rank: int, now_s: float) -> None: ...

    def receive(self, rank: int, message: PeerMessage, now_s: float) -> None: ...


class Transport:
    """The core's port. For one thread at a time."""

    def __init__(
        self, link: Link, handshake: Handshake, staging: Callable[[int], memoryview], is_on_host: bool
    ) -> None:
        """`staging` gives the memory that the program's device writes to quickest."""
        self._link, self._handshake, self._shared = link, handshake, handshake.shared
        self._staging, self._is_on_host = staging, is_on_host
        #: Frames that a fused loop took from its sockets and could not use, by rank.
        self.held: list[tuple[int, wire.Frame]] = []
        self._complaints: dict[int, str] = {}

    def send(self, ranks: Sequence[int], message: PeerMessage) -> None:
        if self._handshake.routes.keys().isdisjoint(ranks):
            return
        if self._shared and type(message) is Gradients:
            message = self._shared.deposit(message)
        if type(message) is Gradients and len(message.payload) >= LARGE_FRAME_BYTES:
            frame: wire.Frame = wire.gradients_header(message)
            payload = message.payload
        elif type(message) is Total and len(message.payload) >= LARGE_FRAME_BYTES:
            frame, payload = wire.total_header(message), message.payload
        else:
            frame, payload = wire.encode(message), None
        for rank in ranks:
            if routes := self._handshake.routes.get(rank):
                self._link.send(routes.control if type(message) is Heartbeat else routes.data, frame, payload)

    def buffer(self, step: int, size: int) -> memoryview:
        return self._shared.buffer(step, size) if self._shared and self._is_on_host else self._staging(size)

    def backlog(self) -> dict[int, float]:
        routes, since = self._handshake.routes, self._link.sending_since
        return {rank: since_s for rank in routes if (since_s := since(routes[rank].data)) is not None}

    def deliver(self, receiver: Receiver, rank: int, frame: wire.Frame, payload: wire.Frame = b"") -> bool:
        """Pass on one frame from a rank. Return whether a tick must follow."""
        handshake, now_s = self._handshake, time.monotonic()
        if rank not in handshake.remotes:
            return False
        try:
            message = wire.decode(frame, payload)
            if type(message) is Gradients and handshake.remotes[rank].holder:
                whole = self._shared.collect(rank, message) if message.is_shared and self._shared else message
                if whole:
                    receiver.receive(rank, whole, now_s)
                return False
            if isinstance(message, Hello):
                if not message.facts:
                    receiver.note_loading(rank, now_s)
                if handshake.hear(rank, message, now_s):
                    receiver.connect(rank)
            elif isinstance(message, Rejection):
                handshake.rejected(rank, message.reason)
            elif handshake.remotes[rank].holder and not isinstance(message, Request | Reply):
                receiver.receive(rank, message, now_s)
                return type(message) is not Total
        except WrongVersion as error:
            handshake.rejected(rank, str(error))
        except BadMessage as error:
            if self._complaints.get(rank) != str(error):
                _log.warning("dropped a frame from rank %d: %s", rank, error)
            self._complaints[rank] = str(error)
        return True
