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


class Transfer:
    """The receiver pulls one chunk at a time, so a slow or dead one costs its donor no queue."""

    chunk_bytes = CHUNK_BYTES
    #: How long the group may wait for steps to be computed again: the longer of so many of each.
    allowed_timeouts, allowed_audits = 12.0, 2.0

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
        self._digest, self._data, self._filled = b"", np.empty(0, np.uint8), 0
        self._offers: dict[int, Snapshot] = {}

    def cancel(self) -> None:
        """Forget both directions, because the history that they belong to is over."""
        self._offers.clear()
        self._spoilt.clear()
        self._stop_copying()
        self.target, self._is_too_far = None, False

    def poll(self, peers: Mapping[int, Progress], hold: int, now_s: float) -> None:
        """Copy or compute if rounds cannot close the gap, and move on from a donor that has gone quiet."""
        step = self._replica.step
        # One step behind is normal in lockstep.
        least = step + (1 if self.target is None else 0)
        ahead = {rank: peer for rank, peer in peers.items() if least < peer.step <= hold}
        if not ahead:
            if self.donor is not None:
                self._stop_copying()
            self.target, self._is_too_far = None, False
            return
        furthest = max(peer.step for peer in ahead.values())
        self._is_too_far |= self.target is not None and self._would_take_too_long(furthest, now_s)
        donors = [rank for rank, peer in ahead.items() if self._can_give(rank, peer, now_s)]
        if self.donor in donors:
            assert self.donor is not None
            if now_s < self._deadline_s:
                return
            if now_s < self._contacts.patience_s([self.donor], now_s):
                self._request(now_s)
                return
        self._stop_copying()
        if donors:
            self.donor = self._last_donor = min(donors, key=lambda rank: (rank <= self._last_donor, rank))
            self.target = None
            self._request(now_s)
        else:
            self._began = (now_s, step) if self.target is None else self._began
            self.target = furthest

    def serve(self, rank: int, want: WantState, now_s: float) -> None:
        auditor, offer, offset = self._auditor, self._offers.pop(rank, None), want.offset
        if offer is None or offer.digest != want.digest or offset >= offer.content.size:
            if want.after is not None and (
                auditor.base.step <= want.after or auditor.base.content.has_failed
            ):
                auditor.concede(rank, now_s)
            offer, offset = auditor.base, 0
        # The asker then tries another donor, or this one after its next audit.
        if not (offer.known_digest or self._replica.activity.call_once(HASHING, offer.wait_for_digest)):
            return
        end = offset + self.chunk_bytes
        if end < len(offer.data):
            self._offers[rank] = offer
        data, size = (
            b"".join(stretches(offer.data, offset, end)),
            0 if self._replica.has_fixed_size else len(offer.data),
        )
        origin = offer.step, offer.tag, auditor.alarm.epoch, offer.digest
        self._outbox.send((rank,), Chunk(*origin, offset, data, offer.unaudited, size))

    def take(self, rank: int, chunk: Chunk, now_s: float) -> Snapshot | None:
        """Add a chunk. Return the state once it is whole and checked."""
        if rank != self.donor or chunk.epoch != self._auditor.alarm.epoch:
            return None
        if chunk.offset == 0 and chunk.digest != self._digest and chunk.step > self._replica.step:
            size = self._auditor.base.content.size if self._replica.has_fixed_size else chunk.size
            self._digest, self._data, self._filled = chunk.digest, np.empty(size, np.uint8), 0
        end, size = self._filled + len(chunk.data), len(self._data)
        if chunk.digest != self._digest or chunk.offset != self._filled or end > size:
            return None
        self._data.data[self._filled : end], self._filled = chunk.data, end
        if end < size:
            self._request(now_s)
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

    def _request(self, now_s: float) -> None:
        assert self.donor is not None
        self._deadline_s = now_s + self._settings.timeout_s
        after = self._useless_step(self.donor) if self._is_too_far else None
        self._outbox.send((self.donor,), WantState(self._digest, self._filled, after))

    def _stop_copying(self) -> None:
        self.donor, self._digest, self._data, self._filled = None, b"", np.empty(0, np.uint8), 0
