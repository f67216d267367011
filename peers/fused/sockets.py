"""Fused steps over ZeroMQ: routine rounds in one compiled loop, with the ordinary frames."""

import ctypes
import sys
from collections.abc import Mapping

import numpy as np
import zmq

from mesh import wire
from mesh.core import Era, Record
from mesh.kernels.core.backend import Array
from mesh.messages import Gradients
from mesh.page import LOSS_RING
from mesh.peers.fused.socket_loop import Member, Setup, compile_rounds
from mesh.peers.net.handshake import Handshake
from mesh.peers.net.link import Link
from mesh.tree import Span, subtrees
from mesh.views.spec.workload import FusedLoop

# Runs end at multiples of this, so that all peers look at their other sockets at once, and every loss is
# still in the ring.
_RUN_STEPS = LOSS_RING // 2
# A run's length at most, and a wait's. That is longer than a partner's look.
_RUN_NS, _PATIENCE_NS = 20_000_000, 1_000_000


def libzmq_addresses() -> list[int]:
    """Of zmq_send and zmq_recv, in the very library that pyzmq uses. Empty, if its build hides them."""
    try:
        library = ctypes.CDLL(sys.modules[zmq.backend.Socket.__module__].__file__)
        return [
            ctypes.cast(call, ctypes.c_void_p).value or 0 for call in (library.zmq_send, library.zmq_recv)
        ]
    except (OSError, AttributeError):
        return []


class SocketSteps:
    """For a CPU peer. It knows each header that it expects, byte for byte, and leaves at any other."""

    def __init__(
        self,
        rank: int,
        link: Link,
        handshake: Handshake,
        held: list[tuple[int, wire.Frame]],
        width: int,
        loop: FusedLoop,
    ) -> None:
        """A run that ends early leaves the frames of its last step in `held`, by rank."""
        self._rank, self._link, self._handshake, self._held = rank, link, handshake, held
        self._width, self._loop, self._rounds = width, loop, compile_rounds()
        self._laid_out: object = None
        self._last: tuple[int, Span, Era, bytes] | None = None

    def run(
        self, step: int, count: int, spans: Mapping[int, Span], era: Era, record: Record
    ) -> tuple[int, bool]:
        routes = {rank: both.data for rank, both in self._handshake.routes.items() if rank in spans}
        if len(routes) != len(spans) - 1:
            return 0, True
        if self._laid_out != self._layout(spans, era, routes):
            self._lay_out(spans, era, routes)
        outcome = self._rounds(self._address, step, min(count, _RUN_STEPS - step % _RUN_STEPS))
        done, is_begun, span = max(outcome, ~outcome), outcome < 0, spans[self._rank]
        for place, payload in enumerate(self._payloads[: done + is_begun], step):
            record(place, span, payload)
        if is_begun:
            self._last = step + done, span, era, bytes(self._payloads[done])
            for rank, size, inbox in self._inboxes:
                if size[0] >= 0:
                    self._held.append((rank, inbox[: size[0]].tobytes()))
                    size[0] = -1
        return done, is_begun

    def peek(self, rank: int, step: int, span: Span, era: Era) -> bytes | None:
        """Only our own: the others' have come as frames."""
        last = self._last
        return last[3] if last and rank == self._rank and last[:3] == (step, span, era) else None

    def forget(self) -> None:
        self._last = None

    def _layout(self, spans: Mapping[int, Span], era: Era, routes: Mapping[int, bytes]) -> object:
        """A rank that is dialled anew has other sockets."""
        return spans, era, routes, self._loop.shards, [self._link.handle(rank) for rank in routes]

    def _lay_out(self, spans: Mapping[int, Span], era: Era, routes: Mapping[int, bytes]) -> None:
        link, shards, members, inboxes = self._link, self._loop.shards, list[int](), []
        self._laid_out, self._kept_alive = self._layout(spans, era, routes), list[Array]()

        def address(array: Array) -> int:
            self._kept_alive.append(array)
            return array.ctypes.data

        for rank in (self._rank, *routes):
            nodes, route = subtrees(shards, spans[rank]), routes.get(rank, b"")
            size = wire.GRADIENTS_HEADER_BYTES + 4 * self._width * len(nodes)
            inboxes.append(np.empty(link.frame_limit if route else (_RUN_STEPS, size), np.uint8))
            header = bytearray(wire.gradients_header(Gradients(0, *era, spans[rank], False, b"", b"")))
            bounds = np.array([*(node[0] for node in nodes), spans[rank][1]], np.int64)
            members += Member(
                *(-1, address(inboxes[-1]), size, address(np.frombuffer(header, np.int64))),
                *(len(nodes), address(bounds), link.handle(rank) if route else 0),
                *(address(np.frombuffer(route, np.uint8)), len(route)),
            )
        step, work = self._loop.native_step(), np.empty(4 + shards * self._width, np.float32)
        assert step is not None
        send, receive = libzmq_addresses()
        setup = Setup(
            *(send, receive, link.handle(None), *step, shards, self._width, address(work), len(routes)),
            *(link.frame_limit, _PATIENCE_NS, _RUN_NS),
        )
        words = np.array([*setup, *members], np.int64)
        self._address = address(words)
        self._payloads = [frame[wire.GRADIENTS_HEADER_BYTES :].data for frame in inboxes[0]]
        rows = words[len(setup) :].reshape(-1, len(Member._fields))
        self._inboxes = list(zip(routes, rows[1:], inboxes[1:], strict=True))
