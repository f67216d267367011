"""The express over ZeroMQ: the cubic's routine rounds in one compiled loop, with the ordinary frames."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from mesh import wire
from mesh.exchange.fused import Era
from mesh.kernels.core.backend import Array
from mesh.kernels.cubic.step import LANES, WIDTH
from mesh.messages import Gradients
from mesh.page import LOSS_RING
from mesh.peers.fused.socket_loop import Seat, Setup, compile_relay
from mesh.peers.net.handshake import Handshake
from mesh.peers.net.link import Link, libzmq_addresses
from mesh.tree import Span, subtrees

if TYPE_CHECKING:
    from mesh.views.cubic import Cubic

# Runs end at multiples of this, so that all peers look at their other sockets at once, and every loss is
# still in the ring.
_RUN_STEPS = LOSS_RING // 2
# A run's length at most, and a wait's. That is longer than a partner's look.
_RUN_NS, _PATIENCE_NS = 20_000_000, 1_000_000


class SocketSteps:
    """For a CPU peer. It knows each header that it expects, byte for byte, and leaves at any other."""

    def __init__(
        self,
        rank: int,
        link: Link,
        handshake: Handshake,
        program: "Cubic",
        record: Callable[[int, Span, memoryview], None],
    ) -> None:
        self._rank, self._link, self._handshake = rank, link, handshake
        self._program, self._record, self._relay = program, record, compile_relay()
        self._laid_out: object = None
        self._last: tuple[int, Span, Era, bytes] | None = None
        #: Frames of the step at which a run ended early, by rank. The daemon must take them.
        self.held: list[tuple[int, wire.Frame]] = []

    def run(self, step: int, count: int, spans: Mapping[int, Span], era: Era) -> tuple[int, bool]:
        routes = {rank: both.data for rank, both in self._handshake.routes.items() if rank in spans}
        if len(routes) != len(spans) - 1:
            return 0, True
        if self._laid_out != (spans, era, routes):
            self._lay_out(spans, era, routes)
        outcome = self._relay(self._address, step, min(count, _RUN_STEPS - step % _RUN_STEPS))
        done, is_begun, span = max(outcome, ~outcome), outcome < 0, spans[self._rank]
        for place, payload in enumerate(self._payloads[: done + is_begun], step):
            self._record(place, span, payload)
        if is_begun:
            self._last = step + done, span, era, bytes(self._payloads[done])
            for rank, size, inbox in self._inboxes:
                if size[0] >= 0:
                    self.held.append((rank, inbox[: size[0]].tobytes()))
                    size[0] = -1
        return done, is_begun

    def peek(self, rank: int, step: int, span: Span, era: Era) -> bytes | None:
        """Only our own: the others' have come as frames."""
        last = self._last
        return last[3] if last and rank == self._rank and last[:3] == (step, span, era) else None

    def forget(self) -> None:
        self._last = None

    def _lay_out(self, spans: Mapping[int, Span], era: Era, routes: Mapping[int, bytes]) -> None:
        link, shards, seats, inboxes = self._link, self._program.shards, list[int](), []
        self._laid_out, self._kept_alive = (spans, era, routes), list[Array]()

        def address(array: Array) -> int:
            self._kept_alive.append(array)
            return array.ctypes.data

        for rank in (self._rank, *routes):
            nodes, route = subtrees(shards, spans[rank]), routes.get(rank, b"")
            size = wire.GRADIENTS_HEADER_BYTES + 4 * WIDTH * len(nodes)
            inboxes.append(np.empty(link.frame_limit if route else (_RUN_STEPS, size), np.uint8))
            header = bytearray(wire.gradients_header(Gradients(0, *era, spans[rank], False, b"", b"")))
            bounds = np.array([*(node[0] for node in nodes), spans[rank][1]], np.int64)
            seats += Seat(
                *(-1, address(inboxes[-1]), size, address(np.frombuffer(header, np.int64))),
                *(len(nodes), address(bounds), link.handle(rank) if route else 0),
                *(address(np.frombuffer(route, np.uint8)), len(route)),
            )
        work = np.empty(4 + (2 * shards + LANES) * WIDTH, np.float32)
        send, receive = libzmq_addresses()
        setup = Setup(
            *(send, receive, link.handle(None)),
            *(*self._program.addresses, shards, address(work), len(routes)),
            *(link.frame_limit, _PATIENCE_NS, _RUN_NS),
        )
        words = np.array([*setup, *seats], np.int64)
        self._address = address(words)
        self._payloads = [frame[wire.GRADIENTS_HEADER_BYTES :].data for frame in inboxes[0]]
        rows = words[len(setup) :].reshape(-1, len(Seat._fields))
        self._inboxes = list(zip(routes, rows[1:], inboxes[1:], strict=True))
