"""Hold each peer's sums for a round."""

import numpy as np

from mesh.errors import BadMessage
from mesh.messages import Sums
from mesh.page import PAGE_BYTES
from mesh.program import Floats
from mesh.tree import Span, most_subtrees, subtrees


class ExchangePage:
    """Two slots a peer, by the round's parity.

    The page starts with one 64-bit word a slot: the round that the slot holds, or 0. The slots follow
    if they all fit. Otherwise they lie beside the page, in the buffers in which they arrived.
    """

    def __init__(self, peers: int, shards: int, width: int) -> None:
        self._shards, self._width = shards, width
        self.data = memoryview(bytearray(PAGE_BYTES))
        self._header_bytes = 2 * peers * 8
        self._rounds = self.data[: self._header_bytes].cast("Q")
        self._slot_bytes = most_subtrees(shards) * width * 4
        self.inline = self._header_bytes + 2 * peers * self._slot_bytes <= PAGE_BYTES
        self._sums: dict[int, Sums] = {}
        self._parts: dict[int, dict[Span, Floats]] = {}
        # Views of slots that stay in one place: each rank's inside the page, or only our own beside it.
        self._fixed: dict[int, tuple[Span, memoryview, dict[Span, Floats]]] = {}

    def claim(self, rank: int, step: int, span: Span) -> tuple[memoryview, dict[Span, Floats]]:
        """Empty a slot, and return its memory: whole, and by subtree. `seal` completes it."""
        slot = 2 * rank + (step + 1) % 2
        self._rounds[slot] = 0
        fixed = self._fixed.get(slot)
        if fixed is None or fixed[0] != span:
            size = self._size(span)
            start = self._header_bytes + slot * self._slot_bytes
            memory = self.data[start : start + size] if self.inline else memoryview(bytearray(size))
            fixed = self._fixed[slot] = span, memory, self._split(memory, span)
        self._parts[slot] = fixed[2]
        return fixed[1], fixed[2]

    def seal(self, rank: int, sums: Sums) -> None:
        slot = 2 * rank + (sums.step + 1) % 2
        self._sums[slot] = sums
        self._rounds[slot] = sums.step + 1

    def put(self, rank: int, sums: Sums) -> None:
        """Take another peer's slot."""
        first, end = sums.span
        if not first <= end <= self._shards or len(sums.payload) != self._size(sums.span):
            raise BadMessage(
                f"malformed message: {len(sums.payload)} bytes are not the sums of shards {first} to {end}"
            )
        if self.inline:
            self.claim(rank, sums.step, sums.span)[0][:] = sums.payload
        else:
            self._parts[2 * rank + (sums.step + 1) % 2] = self._split(sums.payload, sums.span)
        self.seal(rank, sums)

    def get(self, rank: int, step: int) -> Sums | None:
        slot = 2 * rank + (step + 1) % 2
        return self._sums[slot] if self._rounds[slot] == step + 1 else None

    def parts(self, rank: int, step: int) -> dict[Span, Floats]:
        """The sums in a sealed slot, by subtree."""
        return self._parts[2 * rank + (step + 1) % 2]

    def forget(self, rank: int) -> None:
        self._rounds[2 * rank] = self._rounds[2 * rank + 1] = 0

    def _size(self, span: Span) -> int:
        return len(subtrees(self._shards, span)) * self._width * 4

    def _split(self, memory: bytes | memoryview, span: Span) -> dict[Span, Floats]:
        rows = np.frombuffer(memory, np.float32).reshape(-1, self._width)
        return dict(zip(subtrees(self._shards, span), rows, strict=True))
