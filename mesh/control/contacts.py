"""What a peer last heard from each of the others."""

import math
from dataclasses import dataclass

from mesh.control.context import Context
from mesh.log import ControlLog
from mesh.messages import Beacon, Phase, Progress

BEHIND = frozenset({Phase.COPYING, Phase.CATCHING_UP})
_TAKING_PART = BEHIND | {Phase.RUNNING, Phase.WAITING, Phase.PAUSED, Phase.FINISHED}


@dataclass
class Contact:
    beacon: Beacon | None = None
    #: When a beacon of its was last believed, and when one last showed it at work that ends by itself.
    heard_s: float = -math.inf
    working_s: float = -math.inf
    #: When the peer last said that it is still loading its job.
    loading_s: float = -math.inf
    #: Why its beacons are not believed, if so.
    objection: str = ""


class Contacts:
    def __init__(self, context: Context) -> None:
        self._context = context
        #: When we began to listen.
        self.started_s = math.inf
        self._timeout_s = context.settings.timeout_s
        self._silence_s = self._timeout_s / 2
        self.all = {rank: Contact() for rank in range(context.settings.peers) if rank != context.rank}

    def connect(self, rank: int) -> None:
        """A new process speaks for `rank`."""
        self.all[rank] = Contact(loading_s=self.all[rank].loading_s)
        self._context.news = True

    def believe(self, rank: int, now_s: float) -> None:
        """Take the rank's latest beacon as a sign of life."""
        contact = self.all[rank]
        assert contact.beacon
        progress, contact.heard_s = contact.beacon.progress, now_s
        if (progress.activity or progress.phase in BEHIND) and not progress.is_stuck:
            contact.working_s = now_s

    def live(self, rank: int, now_s: float) -> Beacon | None:
        """The peer's latest beacon, if it is recent and believed."""
        contact = self.all[rank]
        return (
            contact.beacon if now_s - contact.heard_s <= self._silence_s and not contact.objection else None
        )

    def everyone_live(self, now_s: float) -> dict[int, Beacon]:
        since_s = now_s - self._silence_s
        return {
            rank: contact.beacon
            for rank, contact in self.all.items()
            if contact.heard_s >= since_s and contact.beacon and not contact.objection
        }

    def comparable(self, log: ControlLog, epoch: int, now_s: float) -> dict[int, Progress]:
        """The live peers that hear us, and whose state lies on the log's history."""
        return {
            rank: progress
            for rank, beacon in self.everyone_live(now_s).items()
            if (progress := beacon.progress).alarm.epoch == epoch
            and progress.phase is not Phase.REPLAYING
            and log.supports(progress.tag, progress.step)
        }

    def takes_part(self, rank: int, now_s: float) -> bool:
        """Whether waiting for the peer's sums can succeed."""
        beacon = self.live(rank, now_s)
        return bool(
            beacon and beacon.hears and beacon.progress.phase in _TAKING_PART and not beacon.progress.is_stuck
        )

    def patience_s(self, awaited: list[int], now_s: float) -> float:
        """Until when to wait for some ranks: while one is at work, and none has been silent for a timeout."""
        contacts = [self.all[rank] for rank in awaited]
        working_s = now_s if self._context.is_sending else max(contact.working_s for contact in contacts)
        return min(working_s, *(contact.heard_s for contact in contacts)) + self._timeout_s

    def is_gone(self, rank: int, now_s: float) -> bool:
        contact = self.all[rank]
        is_stuck = contact.beacon is not None and contact.beacon.progress.is_stuck
        return is_stuck or now_s - max(contact.heard_s, self.started_s) >= self._timeout_s

    def has_listened(self, now_s: float) -> bool:
        """Whether, since our start, we have heard all that the members who are there know."""
        context = self._context
        return now_s - self.started_s > self._silence_s or all(
            (beacon := self.live(rank, now_s)) and beacon.tag == context.log.tag
            for rank in context.members
            if rank != context.rank
        )

    def is_loading(self, rank: int, now_s: float) -> bool:
        return now_s - self.all[rank].loading_s <= self._timeout_s

    def is_admitted(self, rank: int) -> bool:
        """Whether the peer still has the folder that recorded the log, and so all its promises."""
        context = self._context
        if rank == context.rank:
            return context.vows.identity in context.log.roster
        contact = self.all[rank]
        return bool(
            contact.beacon and not contact.objection and contact.beacon.identity in context.log.roster
        )

    def describe(self, rank: int, now_s: float) -> str:
        """Why a peer may be keeping us waiting."""
        contact = self.all[rank]
        if contact.objection:
            return f"rank {rank} {contact.objection}"
        beacon = self.live(rank, now_s)
        if beacon is None:
            return f"rank {rank} is {'starting' if self.is_loading(rank, now_s) else 'away'}"
        progress = beacon.progress
        if progress.is_stuck:
            return f"rank {rank} is stuck {progress.activity} at step {progress.step}"
        if trouble := beacon.trouble or progress.fault:
            return f"rank {rank} says: {trouble}"
        if not beacon.hears:
            return f"rank {rank} does not hear us"
        return f"rank {rank} is {progress.activity or progress.phase} at step {progress.step}"
