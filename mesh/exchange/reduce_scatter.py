"""The exchange for large models: each piece of the gradients is reduced by one peer, which tells the rest.

That keeps the bytes that a peer sends near twice the model's size, however many peers there are. A piece is
reduced by the same tree as ever, so at any trouble a round can fall back to the all-gather beneath it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mesh.control.context import Context
from mesh.errors import BadMessage
from mesh.exchange.all_gather import AllGather
from mesh.exchange.interface import Gathered, Path
from mesh.messages import Gradients, WantGradients
from mesh.program import Floats
from mesh.state.replica import Replica
from mesh.tree import Span, share, subtrees

#: From these sizes on, it pays for its second trip: for a pair by overlap alone, and else by bytes.
PAIR_BYTES, GROUP_BYTES = 4 << 20, 256 << 10
# A group's pieces are small, so that the first are reduced and sent on while the rest still arrive.
_PAIR_PIECE_BYTES, _PIECE_BYTES, _MOST_PIECES_A_PEER = 1 << 20, 128 << 10, 8


@dataclass
class _Round:
    step: int
    total: Floats
    #: The pieces that `total` holds.
    done: set[int] = field(default_factory=set)
    #: For pieces that are still to be reduced, each subtree's gradients.
    parts: dict[int, dict[Span, Floats]] = field(default_factory=dict)
    headers: dict[int, Gradients] = field(default_factory=dict)


class ReduceScatter:
    """It lasts for one assignment. Rounds in which the fallback expects losses are left to that."""

    def __init__(self, context: Context, replica: Replica, fallback: AllGather) -> None:
        settings, _, outbox = context
        self._rank, self._send, self._replica, self._fallback = settings.rank, outbox.send, replica, fallback
        self._assignment = assignment = fallback.assignment
        self._partners, spans = assignment.partners, assignment.spans
        ranks = [rank for rank in spans if rank not in assignment.retiring]
        width, peers = replica.program.width, len(ranks)
        self._sources = [rank for rank in ranks if rank != self._rank]
        piece_bytes = _PIECE_BYTES if peers > 2 else _PAIR_PIECE_BYTES
        count = min(width, peers * min(max(1, 4 * width // (peers * piece_bytes)), _MOST_PIECES_A_PEER))
        self._stretches = [slice(*share(width, count, piece)) for piece in range(count)]
        self._owners = [ranks[piece % len(ranks)] for piece in range(count)]
        self._nodes = {rank: subtrees(replica.shards, span) for rank, span in spans.items()}
        self._tiling = tuple(node for nodes in self._nodes.values() for node in nodes)
        self._root = 0, replica.shards
        self._rounds: dict[int, _Round] = {}

    @staticmethod
    def pays(width: int, peers: int) -> bool:
        return peers > 1 and 4 * width >= (PAIR_BYTES if peers == 2 else GROUP_BYTES)

    def publish(self, own: Gradients) -> None:
        self._rounds = {place: held for place, held in self._rounds.items() if held.step >= own.step}
        if own.step <= self._fallback.ask_until:
            self._fallback.publish(own)
            return
        own.payload, parts = self._fallback.page.claim(self._rank, own.step, own.span)
        for node, out in parts.items():
            self._scatter(own, node, out)
        if self._rank in self._assignment.retiring:
            self._send(self._partners, own)
        self._fallback.page.seal(self._rank, own)

    def take(self, rank: int, gradients: Gradients) -> None:
        if (piece := gradients.piece) is None:
            self._fallback.take(rank, gradients)
            return
        if gradients.layout != self._assignment.layout:
            self._fallback.ask_until = max(self._fallback.ask_until, gradients.step)
            return
        stretch = self._stretches[piece] if piece < len(self._stretches) else slice(0, -1)
        if len(gradients.payload) != 4 * (stretch.stop - stretch.start):
            raise BadMessage(f"malformed message: {len(gradients.payload)} bytes are not piece {piece}")
        now, values = self._round(gradients.step), np.frombuffer(gradients.payload, np.float32)
        now.headers[rank] = gradients
        if piece in now.done:
            return
        if gradients.span == self._root and rank == self._owners[piece]:
            now.total[stretch] = values
            now.done.add(piece)
        elif gradients.span in self._tiling:
            now.parts.setdefault(piece, {})[gradients.span] = values

    def poll(self, own: Gradients) -> Gathered | list[int]:
        if own.step <= self._fallback.ask_until:
            return self._fallback.poll(own)
        now = self._round(own.step)
        for piece, parts in list(now.parts.items()):
            if self._owners[piece] == self._rank and len(parts) == len(self._tiling):
                self._reduce(own, now, piece)
        # Those who retire own no piece, but their digests are needed.
        for rank in self._assignment.retiring - {self._rank}:
            if header := self._fallback.page.get(rank, own.step):
                now.headers[rank] = header
        return (
            self._missing(now)
            or [rank for rank in self._partners if rank not in now.headers]
            or Gathered({self._root: now.total}, now.headers, Path.REDUCE_SCATTER, self._sources)
        )

    def ask_again(self, missing: Sequence[int]) -> bool:
        return self._fallback.ask(self._partners)

    def serve(self, rank: int, want: WantGradients) -> None:
        # Whoever asks may finish its round without reducing its pieces, so we must not wait for those.
        if self._fallback.ask_until < want.step <= self._replica.serial + 1:
            self._fallback.ask_until = want.step
        self._fallback.resend(rank, want.step)

    def blockers(self, missing: Sequence[int]) -> Sequence[int]:
        """Whoever owns a piece may itself be waiting for any of the others."""
        return self._partners

    def _scatter(self, own: Gradients, node: Span, out: Floats) -> None:
        """Compute a subtree, and send each piece to its owner while the backward pass goes on."""
        sent_from = len(out)

        def ready(start: int) -> None:
            nonlocal sent_from
            for piece, (stretch, owner) in enumerate(zip(self._stretches, self._owners, strict=True)):
                if not start <= stretch.start < sent_from:
                    continue
                if owner == self._rank:
                    self._round(own.step).parts.setdefault(piece, {})[node] = out[stretch]
                else:
                    self._send((owner,), self._message(own, node, piece, out[stretch]))
            sent_from = start

        self._replica.compute(node, out, ready)
        ready(0)

    def _reduce(self, own: Gradients, now: _Round, piece: int) -> None:
        replica, total, parts = self._replica, now.total[self._stretches[piece]], now.parts.pop(piece)
        ordered = [parts[node] for node in self._tiling]
        replica.activity.call("adding gradients", replica.program.reduce, self._tiling, ordered, total)
        now.done.add(piece)
        self._send(self._partners, self._message(own, self._root, piece, total))

    def _message(self, own: Gradients, node: Span, piece: int, values: Floats) -> Gradients:
        layout = self._assignment.layout
        return replace(own, span=node, payload=values.data.cast("B"), piece=piece, layout=layout)

    def _missing(self, now: _Round) -> list[int]:
        """Whose parts our own pieces lack; or if none, whose reduced pieces we lack."""
        open_pieces = [piece for piece in range(len(self._owners)) if piece not in now.done]
        own = [now.parts.get(piece, {}) for piece in open_pieces if self._owners[piece] == self._rank]
        late = [other for other, nodes in self._nodes.items() if any(n not in p for n in nodes for p in own)]
        return late or sorted({self._owners[piece] for piece in open_pieces})

    def _round(self, step: int) -> _Round:
        if step % 2 not in self._rounds or self._rounds[step % 2].step != step:
            self._rounds[step % 2] = _Round(step, np.empty(self._replica.program.width, np.float32))
        return self._rounds[step % 2]
