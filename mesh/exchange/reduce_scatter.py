"""Reduce-scatter and all-gather: each piece of the gradients is reduced by one peer, which tells all the others.

That keeps the bytes that a peer sends near twice the model's size, however many peers there are. It is only
a short cut: a piece is reduced by the same tree as ever, and at any trouble a round goes back to whole slots.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mesh.errors import BadMessage
from mesh.messages import Gradients
from mesh.program import Floats
from mesh.state.replica import Replica
from mesh.tree import Span, share, subtrees

#: From these sizes on, slicing pays for its second trip: for a pair by overlap alone, and else by bytes.
PAIR_BYTES, GROUP_BYTES = 4 << 20, 256 << 10
_PIECE_BYTES, _MOST_PIECES_A_PEER = 1 << 20, 8


@dataclass
class _Round:
    step: int
    total: Floats
    #: The pieces that `total` holds.
    done: set[int] = field(default_factory=set)
    #: For pieces that are still to be reduced, each subtree's gradients.
    parts: dict[int, dict[Span, Floats]] = field(default_factory=dict)
    #: The latest message of each rank, for its digest.
    heard: dict[int, Gradients] = field(default_factory=dict)


class ReduceScatter:
    def __init__(self, replica: Replica, peers: int, active: Sequence[int]) -> None:
        self._program, self._activity, self._shards = replica.program, replica.activity, replica.shards
        shards, width = replica.shards, replica.program.width
        count = min(width, peers * min(max(1, 4 * width // (peers * _PIECE_BYTES)), _MOST_PIECES_A_PEER))
        self._stretches = [slice(*share(width, count, piece)) for piece in range(count)]
        self._owners = [active[piece % len(active)] for piece in range(count)]
        self._nodes = {
            rank: subtrees(shards, share(shards, len(active), place)) for place, rank in enumerate(active)
        }
        self._tiling = tuple(node for nodes in self._nodes.values() for node in nodes)
        self._rounds: dict[int, _Round] = {}

    @staticmethod
    def pays(width: int, active: int) -> bool:
        return active > 1 and 4 * width >= (PAIR_BYTES if active == 2 else GROUP_BYTES)

    def cut(self, gradients: Floats, start: int, end: int) -> Iterator[tuple[int, int, Floats]]:
        """The owner, number and gradients of each piece that starts in a stretch."""
        for piece, stretch in enumerate(self._stretches):
            if start <= stretch.start < end:
                yield self._owners[piece], piece, gradients[stretch]

    def add(self, step: int, piece: int, node: Span, values: Floats) -> None:
        self._round(step).parts.setdefault(piece, {})[node] = values

    def take(self, rank: int, gradients: Gradients) -> None:
        assert gradients.piece is not None
        stretch = self._stretches[gradients.piece] if gradients.piece < len(self._stretches) else slice(0, -1)
        if len(gradients.payload) != 4 * (stretch.stop - stretch.start):
            raise BadMessage(
                f"malformed message: {len(gradients.payload)} bytes are not piece {gradients.piece}"
            )
        now, values = self._round(gradients.step), np.frombuffer(gradients.payload, np.float32)
        now.heard[rank] = gradients
        if gradients.piece in now.done:
            return
        if gradients.span == (0, self._shards) and rank == self._owners[gradients.piece]:
            now.total[stretch] = values
            now.done.add(gradients.piece)
        elif gradients.span in self._tiling:
            self.add(gradients.step, gradients.piece, gradients.span, values)

    def reduce(self, step: int, rank: int) -> Iterator[tuple[int, Floats]]:
        """Fold each of a rank's pieces whose parts have all come."""
        now = self._round(step)
        for piece, parts in list(now.parts.items()):
            if self._owners[piece] == rank and len(parts) == len(self._tiling):
                total = now.total[self._stretches[piece]]
                ordered = [parts[node] for node in self._tiling]
                self._activity.call("adding sums", self._program.reduce, self._tiling, ordered, total)
                del now.parts[piece]
                now.done.add(piece)
                yield piece, total

    def missing(self, step: int, rank: int) -> list[int]:
        """Whose parts a rank's own pieces lack; or if none, whose reduced pieces it lacks."""
        now = self._round(step)
        open_pieces = [piece for piece in range(len(self._owners)) if piece not in now.done]
        own = [now.parts.get(piece, {}) for piece in open_pieces if self._owners[piece] == rank]
        late = [other for other, nodes in self._nodes.items() if any(n not in p for n in nodes for p in own)]
        return late or sorted({self._owners[piece] for piece in open_pieces})

    def result(self, step: int) -> tuple[Floats, Mapping[int, Gradients]]:
        now = self._round(step)
        return now.total, now.heard

    def _round(self, step: int) -> _Round:
        if step % 2 not in self._rounds or self._rounds[step % 2].step != step:
            self._rounds[step % 2] = _Round(step, np.empty(self._program.width, np.float32))
        return self._rounds[step % 2]
