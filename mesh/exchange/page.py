"""Hold each peer's gradients for a round."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mesh.errors import BadMessage
from mesh.messages import Gradients
from mesh.page import PAGE_BYTES
from mesh.program import Floats
from mesh.tree import Span, most_subtrees, subtrees


class Slot(NamedTuple):
    payload: memoryview
    #: The payload by subtree.
    parts: dict[Span, Floats]


class ExchangePage:
    """Two slots a peer, by the round's parity.

    The page starts with one 64-bit word a slot: the round that the slot holds, or 0. The slots follow
    if they all fit. Otherwise they lie beside the page, in the buffers from and to which they travel.
    """

    def __init__(self, peers: int, shards: int, width: int, buffer: Callable[[int, int], memoryview]) -> None:
        """`buffer` is the port's."""
        self._shards, self._width, self._buffer = shards, width, buffer
        self._slot_bytes = most_subtrees(shards) * width * 4
        self.peers, self.inline = 0, True
        self._gradients: dict[int, Gradients] = {}
        self._parts: dict[int, dict[Span, Floats]] = {}
        self.make_room(peers)

    def make_room(self, peers: int) -> None:
        """For so many ranks. Sealed slots stay where they are."""
        if peers <= self.peers:
            return
        self.peers, self._header_bytes = peers, 2 * peers * 8
        self.data = memoryview(bytearray(PAGE_BYTES))
        self._rounds = self.data[: self._header_bytes].cast("Q")
        for place, gradients in self._gradients.items():
            self._rounds[place] = gradients.step + 1
        self.inline &= self._header_bytes + 2 * peers * self._slot_bytes <= PAGE_BYTES
        self._views: dict[int, tuple[Span, Slot]] = {}

    def resize(self, width: int) -> None:
        """For the rounds from now on. Sealed slots stay as they are."""
        self._width, self.inline = width, False

    def claim(self, rank: int, step: int, span: Span) -> Slot:
        """Empty a slot, and return its memory. `seal` completes it."""
        place = 2 * rank + (step + 1) % 2
        self._empty(place)
        if not self.inline:
            self._drop_past(rank, step)
            payload = self._buffer(step, self._size(span))
            slot = Slot(payload, self._split(payload, span))
        elif place in self._views and self._views[place][0] == span:
            slot = self._views[place][1]
        else:
            start = self._header_bytes + place * self._slot_bytes
            payload = self.data[start : start + self._size(span)]
            slot = Slot(payload, self._split(payload, span))
            self._views[place] = span, slot
        self._parts[place] = slot.parts
        return slot

    def seal(self, rank: int, gradients: Gradients) -> None:
        place = 2 * rank + (gradients.step + 1) % 2
        self._gradients[place] = gradients
        self._rounds[place] = gradients.step + 1

    def put(self, rank: int, gradients: Gradients) -> None:
        """Take another peer's slot."""
        (first, end), size = gradients.span, len(gradients.payload)
        if not first <= end <= self._shards or size != self._size(gradients.span):
            raise BadMessage(f"malformed message: {size} bytes are not the sums of shards {first} to {end}")
        if self.inline:
            self.claim(rank, gradients.step, gradients.span).payload[:] = gradients.payload
        else:
            self._parts[2 * rank + (gradients.step + 1) % 2] = self._split(gradients.payload, gradients.span)
        self.seal(rank, gradients)

    def get(self, rank: int, step: int) -> Gradients | None:
        place = 2 * rank + (step + 1) % 2
        return self._gradients[place] if self._rounds[place] == step + 1 else None

    def parts(self, rank: int, step: int) -> dict[Span, Floats]:
        """The gradients in a sealed slot, by subtree."""
        return self._parts[2 * rank + (step + 1) % 2]

    def forget(self, rank: int) -> None:
        self._empty(2 * rank)
        self._empty(2 * rank + 1)

    def _drop_past(self, rank: int, step: int) -> None:
        """Only our own gradients of an earlier round may be asked for."""
        for place in [p for p, held in self._gradients.items() if p // 2 != rank and held.step < step]:
            self._empty(place)

    def _empty(self, place: int) -> None:
        self._rounds[place] = 0
        self._gradients.pop(place, None)
        self._parts.pop(place, None)

    def _size(self, span: Span) -> int:
        return len(subtrees(self._shards, span)) * self._width * 4

    def _split(self, memory: bytes | memoryview, span: Span) -> dict[Span, Floats]:
        rows = np.frombuffer(memory, np.float32).reshape(-1, self._width)
        return dict(zip(subtrees(self._shards, span), rows, strict=True))
