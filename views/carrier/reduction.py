"""Queue one round's reduce-scatter and all-gather, a bucket at a time."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from mesh.kernels.core.communication import CommStream, Communicator, Transfer
from mesh.tree import Span, additions
from mesh.views.carrier.buckets import Buckets, Stretch, slice_floats, slices

#: Queues out = left + right, given the addresses of `left`, `right` and `out`, and the floats in each.
Add = Callable[[int, int, int, int], None]


class Outflow(Protocol):
    """Takes a subtree's gradients while they are being computed."""

    buckets: Buckets

    def release(self, start: int) -> None:
        """Once the compute stream has done what it has now, it leaves alone all from `start` to the split."""

    def recall(self, cause: str) -> None:
        """Something that was released was not final. No peer's round is then ever done."""


def scratch_floats(buckets: Buckets, peers: int, parts: int) -> int:
    return parts * slice_floats(min(buckets.floats, buckets.width), peers)


class Reduction:
    """Each peer gets every subtree's part of its own slice of a bucket, adds them, and tells the others.

    A bucket's totals travel together with the next one's parts.
    """

    def __init__(
        self,
        stream: CommStream,
        communicator: Communicator,
        add: Add,
        buckets: Buckets,
        place: int,
        nodes: Sequence[Sequence[Span]],
        own: Mapping[Span, int],
        total: int,
        scratch: int,
    ) -> None:
        """`nodes` has each place's subtrees. The last three are addresses; `total` may be in `own`."""
        self._stream, self._communicator, self._add, self.buckets = stream, communicator, add, buckets
        self._place, self._peers, self._own, self._total = place, len(nodes), own, total
        self._others = [peer for peer in range(self._peers) if peer != place]
        self._owners = dict(sorted((node, peer) for peer, theirs in enumerate(nodes) for node in theirs))
        self._pairs = additions(tuple(self._owners))
        row = 4 * scratch_floats(buckets, self._peers, 1)
        foreign = [node for node in self._owners if node not in own]
        self._rows = {node: scratch + index * row for index, node in enumerate(foreign)}
        self._early = deque(buckets.early)
        self._reduced: Stretch | None = None

    def release(self, start: int) -> None:
        while self._early and self._early[0][0] >= start:
            self._advance(self._early.popleft())

    def recall(self, cause: str) -> None:
        self._communicator.abort(cause)

    def finish(self) -> None:
        """All of our own subtrees are computed."""
        self.release(0)
        for bucket in self.buckets.late:
            self._advance(bucket)
        self._communicator.exchange(*self._totals())

    def _advance(self, bucket: Stretch) -> None:
        if not self._communicator.is_connected:
            return
        (sends, receives), cuts = self._totals(), slices(bucket, self._peers)
        for peer in self._others:
            for _, address in sorted(self._own.items()):
                sends += _transfer(peer, address, cuts[peer])
        start, end = cuts[self._place]
        total, parts = self._total + 4 * start, []
        for node, owner in self._owners.items():
            if owner == self._place:
                parts.append(self._own[node] + 4 * start)
            else:
                parts.append(self._rows[node] if self._pairs else total)
                receives += _transfer(owner, parts[-1], (0, end - start))
        self._stream.wait_for_compute()
        self._communicator.exchange(sends, receives)
        for count, (left, right) in enumerate(self._pairs if end > start else (), 1):
            self._add(
                parts[left], parts[right], total if count == len(self._pairs) else parts[left], end - start
            )
        self._reduced = bucket

    def _totals(self) -> tuple[list[Transfer], list[Transfer]]:
        """The all-gather of the latest bucket."""
        if not self._reduced:
            return [], []
        cuts = slices(self._reduced, self._peers)
        return (
            [each for peer in self._others for each in _transfer(peer, self._total, cuts[self._place])],
            [each for peer in self._others for each in _transfer(peer, self._total, cuts[peer])],
        )


def _transfer(peer: int, vector: int, stretch: Stretch) -> list[Transfer]:
    start, end = stretch
    return [Transfer(peer, vector + 4 * start, end - start)] if end > start else []
