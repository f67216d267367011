"""Catch up with peers that are ahead: copy their base, and compute the steps after it.

A copy is no second opinion, so a state past the base is computed again. Where one peer has run alone for
so long that this would hold the group up, its state is copied after all, and marked as unaudited.
"""

from collections.abc import Mapping

import numpy as np

from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.limits import CHUNK_BYTES
from mesh.messages import Chunk, Progress, WantState
from mesh.snapshot import Snapshot, stretches
from mesh.state.audit import Auditor
from mesh.state.replica import HASHING, Replica

_WINDOWS, _MOST_CHUNKS_A_WINDOW = 4, 64


class Transfer:
    """The receiver pulls a window of chunks at a time, so a slow or dead one costs its donor no long queue.

    A donor serves only between two calls of its program, so a window is a quarter of the state.
    """

    chunk_bytes = CHUNK_BYTES
    #: How long the group may wait for steps to be computed again: the longer of so many of each.
    allowed_timeouts = 12.0
    allowed_audits = 2.0
    _filled: int
    _asked_until: int

    def __init__(self, context: Context, contacts: Contacts, replica: Replica, auditor: Auditor) -> None:
        self._settings, self._outbox = context.settings, context.outbox
        self._contacts, self._replica, self._auditor = contacts, replica, auditor
        #: Whom we are copying from.
        self.donor: int | None = None
        #: The step up to which we are computing every shard.
        self.target: int | None = None
        self._began = 0.0, 0
        self._is_too_far = False
        self._last_donor = -1
        # By donor, the step of a base that came with a wrong digest.
        self._spoilt: dict[int, int] = {}
        self._deadline_s = 0.0
        self._offers: dict[int, Snapshot] = {}
        # Requests of spares, for which we do not wait until the base's digest has been taken.
        self._deferred: dict[int, WantState] = {}
        self._stop_copying()

    def cancel(self) -> None:
        """Forget both directions, because the history that they belong to is over."""
        self._offers.clear()
        self._deferred.clear()
        self._spoilt.clear()
        self._stop_copying()
        self.target, self._is_too_far = None, False

    def poll(self, peers: Mapping[int, Progress], hold: int, now_s: float) -> None:
        """Copy or compute if rounds cannot close the gap, and move on from a donor that has gone quiet."""
        step = self._replica.step
        # One step behind is normal in lockstep.
        least = step + (1 if self.target is None else 0)
        ahead = {rank: peer for rank, peer in peers.items() if least < peer.step <= hold}
        if self.target is None and self._replica.stepwise:
            # So is one round, whatever steps without a round follow it.
            ahead = {rank: peer for rank, peer in ahead.items() if peer.serial > self._replica.serial + 1}
        if not ahead:
            if self.donor is not None:
                self._stop_copying()
            self.target, self._is_too_far = None, False
            return
        furthest = max(peer.step for peer in ahead.values())
        self._is_too_far |= self.target is not None and self._would_take_too_long(furthest, now_s)
        donors = [rank for rank, peer in ahead.items() if self._can_give(rank, peer, now_s)]
        if self.donor in donors and self._goes_on(now_s):
            return
        self._stop_copying()
        if donors:
            self.donor = self._last_donor = min(donors, key=lambda rank: (rank <= self._last_donor, rank))
            self.target = None
            self._request(now_s)
        else:
            self._began = (now_s, step) if self.target is None else self._began
            self.target = furthest

    def copy_from(self, donor: int | None, now_s: float) -> None:
        """In place of `poll`, for a peer that nobody waits for. None ends a copy."""
        self.target, self._is_too_far = None, False
        if donor is None or donor != self.donor or not self._goes_on(now_s):
            self._stop_copying()
            if donor is not None:
                self.donor = donor
                self._request(now_s)

    def is_spoilt(self, rank: int, step: int) -> bool:
        return step <= self._spoilt.get(rank, -1)

    def tend(self, now_s: float) -> None:
        """Serve the requests that were put off, and let go of states that nobody will ask for again."""
        deferred, self._deferred = self._deferred, {}
        for rank, want in deferred.items():
            self.serve(rank, want, now_s)
        for rank in [rank for rank in self._offers if self._contacts.is_gone(rank, now_s)]:
            del self._offers[rank]

    def serve(self, rank: int, want: WantState, now_s: float) -> None:
        auditor, offer, offset = self._auditor, self._offers.pop(rank, None), want.offset
        length = min(want.length, _MOST_CHUNKS_A_WINDOW * self.chunk_bytes) or 1
        if offer is None or offer.digest != want.digest or offset >= offer.content.size:
            if want.after is not None and (
                auditor.base.step <= want.after or auditor.base.content.has_failed
            ):
                auditor.concede(rank, now_s)
            offer, offset, length = auditor.base, 0, 1
        if self._contacts.is_spare(rank) and not (offer.content.is_ready or offer.content.has_failed):
            self._deferred[rank] = want
            return
        # The asker then tries another donor, or this one after its next audit.
        if not (offer.known_digest or self._replica.activity.call_once(HASHING, offer.wait_for_digest)):
            return
        starts = range(offset, min(offset + length, offer.content.size), self.chunk_bytes)
        if starts[-1] + self.chunk_bytes < offer.content.size:
            self._offers[rank] = offer
        origin = offer.step, offer.tag, auditor.alarm.epoch, offer.digest
        size = 0 if self._replica.has_fixed_size else offer.content.size
        for start in starts:
            data = b"".join(stretches(offer.data, start, start + self.chunk_bytes))
            self._outbox.send((rank,), Chunk(*origin, start, data, offer.unaudited, size))

    def take(self, rank: int, chunk: Chunk, now_s: float) -> Snapshot | None:
        """Add a chunk. Return the state once it is whole and checked."""
        if rank != self.donor or chunk.epoch != self._auditor.alarm.epoch:
            return None
        if chunk.offset == 0 and chunk.digest != self._digest and chunk.step > self._replica.step:
            size = self._auditor.base.content.size if self._replica.has_fixed_size else chunk.size
            self._expect(chunk.digest, size)
        end, size = chunk.offset + len(chunk.data), len(self._data)
        if chunk.digest != self._digest or chunk.offset < self._filled or end > size:
            return None
        self._data.data[chunk.offset : end], self._ahead[chunk.offset] = chunk.data, end
        self._deadline_s = now_s + self._settings.timeout_s
        while self._filled in self._ahead:
            self._filled = self._ahead.pop(self._filled)
        if self._filled < size:
            if self._filled >= self._asked_until:
                self._request(now_s, min(-(-size // _WINDOWS), _MOST_CHUNKS_A_WINDOW * self.chunk_bytes))
            return None
        content = self._replica.activity.call_once(HASHING, self._replica.keep, [self._data.data])
        snapshot = Snapshot(chunk.step, chunk.tag, content, True, chunk.unaudited)
        self._stop_copying()
        if not self._replica.activity.call_once(
            HASHING, lambda: snapshot.digest == chunk.digest and snapshot.intact
        ):
            self._outbox.warnings.append(f"the state copied from rank {rank} fails its digest")
            self._spoilt[rank] = chunk.step
            return None
        return snapshot

    def _can_give(self, rank: int, peer: Progress, now_s: float) -> bool:
        step = self._replica.step
        if not ((heartbeat := self._contacts.live(rank, now_s)) and heartbeat.hears) or peer.is_stuck:
            return False
        has_base = peer.base_step > self._useless_step(rank)
        if self._is_too_far:
            return has_base or (not peer.has_sources and peer.step > self._useless_step(rank))
        return has_base and not (peer.unaudited and peer.unaudited.end > step)

    def _useless_step(self, rank: int) -> int:
        """The latest step of which a state from that rank would be of no use."""
        return max(self._replica.step + 1, self._spoilt.get(rank, 0))

    def _would_take_too_long(self, furthest: int, now_s: float) -> bool:
        (began_s, first), step, timeout_s = self._began, self._replica.step, self._settings.timeout_s
        allowed_s = max(self.allowed_timeouts * timeout_s, self.allowed_audits * self._auditor.interval_s)
        # The last few steps are always worth computing, however slow they are.
        if now_s - began_s < self.allowed_timeouts * timeout_s / 24 or step == first or furthest - step <= 2:
            return False
        return (now_s - began_s) / (step - first) * (furthest - step) > allowed_s

    def _goes_on(self, now_s: float) -> bool:
        """Whether the copy is still worth waiting for. After a silence it asks again."""
        assert self.donor is not None
        if self._deadline_s <= now_s < self._contacts.patience_s([self.donor], now_s):
            self._request(now_s)
        return now_s < self._deadline_s

    def _request(self, now_s: float, length: int = 0) -> None:
        assert self.donor is not None
        self._deadline_s = now_s + self._settings.timeout_s
        self._asked_until = self._filled + length
        after = self._useless_step(self.donor) if self._is_too_far else None
        self._outbox.send((self.donor,), WantState(self._digest, self._filled, after, length))

    def _stop_copying(self) -> None:
        self.donor = None
        self._expect(b"", 0)

    def _expect(self, digest: bytes, size: int) -> None:
        self._digest, self._data, self._filled, self._asked_until = digest, np.empty(size, np.uint8), 0, 0
        # The ends of chunks that came before an earlier one, by their starts.
        self._ahead: dict[int, int] = {}
