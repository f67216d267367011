"""Pass each round's total on to a peer that catches up, so that nobody has to wait while it copies a state.

It keeps the totals that come meanwhile. Applying one is far quicker than computing it, so it gains ground.
"""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.messages import Total
from mesh.program import Floats
from mesh.state.audit import Auditor
from mesh.state.replica import Replica

# A follower holds at most so many totals, or so many bytes if that is more. Past that, its donor waits.
_MOST_TOTALS, _MOST_BYTES = 16, 256 << 20
# What a small total is counted as.
_LEAST_BYTES = 4096
_UNSENT_TOTALS = 2
#: So many missing steps are computed. For more, a newer base is copied.
LONGEST_GAP = 2


class _Sent(NamedTuple):
    step: int
    time_s: float


class Feeder:
    """The donor's side."""

    def __init__(self, context: Context, contacts: Contacts, replica: Replica, auditor: Auditor) -> None:
        self._rank, self._outbox = context.settings.rank, context.outbox
        self._contacts, self._replica, self._auditor = contacts, replica, auditor
        #: For each follower, the totals that it may still hold.
        self.followers: dict[int, deque[_Sent]] = {}
        # The ranks that wait for a base of ours, each with the earliest step that will do.
        self._wanted: dict[int, int] = {}

    def review(self, partners: Collection[int], now_s: float) -> None:
        followers, self._wanted = {}, {}
        for rank, heartbeat in self._contacts.everyone_live(now_s).items():
            standing, progress = heartbeat.standing, heartbeat.progress
            if standing.donor != self._rank or rank in partners or progress.is_stuck:
                continue
            if standing.wants_base is not None:
                self._wanted[rank] = standing.wants_base
            if standing.follows:
                followers[rank] = sent = self.followers.get(rank, deque())
                while sent and sent[0].step < max(progress.step, standing.wants_base or 0):
                    sent.popleft()
        self.followers = followers

    def leave_out(self, partners: Collection[int]) -> None:
        """A follower that has become a partner gets the gradients themselves."""
        self.followers = {rank: sent for rank, sent in self.followers.items() if rank not in partners}

    def provide_base(self, has_partners: bool, now_s: float) -> None:
        """By an audit, or if there is nobody to compare with, by the present state."""
        auditor = self._auditor
        for rank, step in self._wanted.items():
            if auditor.base.step < step <= self._replica.step:
                if has_partners:
                    auditor.due_s = min(auditor.due_s, now_s)
                else:
                    auditor.concede(rank, now_s)
                    self._outbox.news = True

    def waits_for(self) -> list[int]:
        """The followers that cannot take another total yet. One that waits for our base holds nobody up."""
        size, backlog = max(4 * self._replica.program.width, _LEAST_BYTES), self._outbox.backlog()
        return [
            rank
            for rank, sent in self.followers.items()
            if (len(sent) >= _UNSENT_TOTALS and backlog.get(rank, np.inf) <= sent[-_UNSENT_TOTALS + 1].time_s)
            or (
                len(sent) >= max(_MOST_TOTALS, _MOST_BYTES // size)
                and self._wanted.get(rank, 0) <= self._auditor.base.step
            )
        ]

    def feed(self, total: Floats, now_s: float) -> None:
        replica, sources = self._replica, frozenset({self._rank, *self._auditor.sources})
        message = Total(replica.serial, replica.step, *self._auditor.era, sources, total.data.cast("B"))
        self._outbox.send(list(self.followers), message)
        for sent in self.followers.values():
            sent.append(_Sent(replica.step, now_s))


class Follower:
    def __init__(self, context: Context, contacts: Contacts, replica: Replica, auditor: Auditor) -> None:
        self._rank = context.settings.rank
        self._contacts, self._replica, self._auditor = contacts, replica, auditor
        # By round.
        self._totals: dict[int, Total] = {}

    @property
    def first_step(self) -> int | None:
        """That of the earliest total that is of use."""
        return self._totals[min(self._totals)].step if self._totals else None

    @property
    def can_advance(self) -> bool:
        """Whether the next round's total is in hand, or a later one shows that it was lost."""
        if not self._totals:
            return False
        replica = self._replica
        if replica.serial not in self._totals:
            self._totals = {serial: t for serial, t in self._totals.items() if serial > replica.serial}
        total = self._totals.get(replica.serial) or self._totals.get(min(self._totals, default=0))
        return bool(
            total and total.step <= replica.step + LONGEST_GAP and replica.accepts(total.tag, total.step)
        )

    def take(self, rank: int, total: Total) -> None:
        own, is_current = self._contacts.own, total.epoch == self._auditor.alarm.epoch
        if own.follows and own.donor == rank and is_current and total.serial >= self._replica.serial:
            self._totals[total.serial] = total

    def drop_before(self, step: int) -> None:
        self._totals = {serial: total for serial, total in self._totals.items() if total.step >= step}

    def clear(self) -> None:
        self._totals = {}

    def advance(self) -> None:
        """Take one round, which `can_advance` allows."""
        replica = self._replica
        replica.heading = replica.step + 1
        if replica.begin():
            return
        total = self._totals.pop(replica.serial, None)
        if total and total.step == replica.step and len(total.payload) == 4 * replica.program.width:
            self._auditor.rely_on(total.sources - {self._rank})
            replica.apply({(0, replica.shards): np.frombuffer(total.payload, np.float32)})
        else:
            replica.apply({})
