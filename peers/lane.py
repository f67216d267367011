"""The express over ZeroMQ: small routine rounds in one tight loop, with the ordinary frames."""

import time
from collections.abc import Callable, Mapping

import numpy as np

from mesh import wire
from mesh.express import Era
from mesh.messages import Sums
from mesh.peers.handshake import Handshake
from mesh.peers.link import Link
from mesh.program import Program
from mesh.tree import Span, subtrees

# The daemon's other sockets wait this long at most.
_RUN_S = 0.004


class SocketLane:
    """It knows each header that it expects, byte for byte, and leaves at any other."""

    def __init__(
        self,
        rank: int,
        link: Link,
        handshake: Handshake,
        program: Program,
        record: Callable[[int, Span, memoryview], None],
    ) -> None:
        self._rank, self._link, self._handshake = rank, link, handshake
        self._program, self._record = program, record
        self._own: Sums | None = None
        #: Frames of the step at which a run ended early, by rank. The daemon must take them.
        self.held: list[tuple[int, wire.Frame]] = []

    def run(self, step: int, count: int, spans: Mapping[int, Span], era: Era) -> tuple[int, bool]:
        link, program, held, clock = self._link, self._program, self.held, time.monotonic
        partners = [rank for rank in spans if rank != self._rank]
        if not all(rank in self._handshake.routes for rank in partners):
            return 0, True
        routes, shards = [self._handshake.routes[rank] for rank in partners], max(spans.values())[1]
        nodes = {rank: subtrees(shards, span) for rank, span in spans.items()}
        rows = {rank: np.empty((len(own), program.width), np.float32) for rank, own in nodes.items()}
        tiling, parts = sum(nodes.values(), ()), [part for own in rows.values() for part in own]
        slots = {
            rank: Sums(step, *era, span, False, b"", rows[rank].reshape(-1).view(np.uint8).data)
            for rank, span in spans.items()
        }
        own, until_s = slots[self._rank], clock() + _RUN_S
        self._own = own
        work = list(zip(nodes[self._rank], rows[self._rank], strict=True))
        for own.step in range(step, step + count):
            for node, out in work:
                program.compute(own.step, node, out)
            frame = wire.sums_header(own) + own.payload
            for route in routes:
                link.send(route, frame)
            self._record(own.step, own.span, memoryview(own.payload))
            now_s = clock()
            for rank in partners:
                slots[rank].step = own.step
                if not self._await(rank, slots[rank], now_s):
                    return own.step - step, True
            if not program.apply(own.step, tiling, parts):
                return own.step - step, True
            held.clear()
            if now_s > until_s:
                break
        return own.step + 1 - step, False

    def peek(self, rank: int, step: int, span: Span, era: Era) -> bytes | None:
        """Only our own: the others' have come as frames."""
        own = self._own
        is_it = own and (rank, step, span, era) == (self._rank, own.step, own.span, (own.tag, own.epoch))
        return bytes(own.payload) if own and is_it else None

    def _await(self, rank: int, slot: Sums, now_s: float) -> bool:
        header, payload = wire.sums_header(slot), memoryview(slot.payload)
        while self._link.spin((rank,), now_s) is not None:
            frame, _ = self._link.receive(rank)
            if frame[: len(header)] == header and len(frame) == len(header) + len(payload):
                payload[:] = frame[len(header) :]
                self.held.append((rank, frame))
                return True
            # A partner that leaves its lane sends its slot again. That must not drive us out of ours.
            if not wire.is_sums_before(frame, slot.step):
                self.held.append((rank, frame))
                break
        return False
