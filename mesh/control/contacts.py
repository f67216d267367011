"""What a peer last heard from each of the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mesh.control.context import Context
from mesh.log import ControlLog
from mesh.messages import Heartbeat, Phase, Progress, Standing

HAS_LEFT = "has left"
BEHIND = frozenset({Phase.COPYING, Phase.CATCHING_UP})
_TAKING_PART = BEHIND | {Phase.RUNNING, Phase.WAITING, Phase.PAUSED, Phase.FINISHED}


@dataclass
class Contact:
    heartbeat: Heartbeat | None = None
    #: When a heartbeat of its was last believed, and when one last showed it at work that ends by itself.
    heard_s: float = -math.inf
    working_s: float = -math.inf
    #: When the peer last said that it is still loading its job.
    loading_s: float = -math.inf
    #: Why its heartbeats are not believed, if so.
    objection: str = ""
    #: When the latest came, believed or not.
    spoke_s: float = -math.inf
    #: As it was last believed. It outlasts a silence, and the process.
    standing: Standing = field(default_factory=Standing)


class Contacts:
    def __init__(self, context: Context) -> None:
        self._settings, self._storage, self._outbox = context
        self._rank = context.settings.rank
        #: When we began to listen.
        self.started_s = math.inf
        self._timeout_s = self._settings.timeout_s
        self._silence_s = self._timeout_s / 2
        self.all: dict[int, Contact] = {}
        self.own = Standing(is_spare=self._storage.hard_state.is_spare)
        self.meet(*range(self._settings.peers), *self._storage.members)

    def meet(self, *ranks: int) -> None:
        for rank in ranks:
            if rank not in self.all and rank != self._rank:
                self.all[rank] = Contact()

    def connect(self, rank: int) -> None:
        """A new process speaks for `rank`."""
        earlier = self.all.get(rank, Contact())
        self.all[rank] = Contact(loading_s=earlier.loading_s, standing=earlier.standing)
        self._outbox.news = True

    def declare(self, **changes: Any) -> None:
        """Change our own standing."""
        if any(getattr(self.own, name) != value for name, value in changes.items()):
            self.own, self._outbox.news = replace(self.own, **changes), True
            if self.own.is_spare != self._storage.hard_state.is_spare:
                self._storage.believe(is_spare=self.own.is_spare)

    def standing(self, rank: int) -> Standing:
        return self.own if rank == self._rank else self.all[rank].standing

    def is_spare(self, rank: int) -> bool:
        return self.standing(rank).is_spare or self._storage.log.is_leaver(rank)

    def believe(self, rank: int, now_s: float) -> None:
        """Take the rank's latest heartbeat as a sign of life."""
        contact = self.all[rank]
        assert contact.heartbeat
        progress, contact.heard_s = contact.heartbeat.progress, now_s
        contact.standing = contact.heartbeat.standing
        if (progress.activity or progress.phase in BEHIND) and not progress.is_stuck:
            contact.working_s = now_s

    def live(self, rank: int, now_s: float) -> Heartbeat | None:
        """The peer's latest heartbeat, if it is recent and believed."""
        contact = self.all[rank]
        return (
            contact.heartbeat
            if now_s - contact.heard_s <= self._silence_s and not contact.objection
            else None
        )

    def everyone_live(self, now_s: float) -> dict[int, Heartbeat]:
        since_s = now_s - self._silence_s
        return {
            rank: contact.heartbeat
            for rank, contact in self.all.items()
            if contact.heard_s >= since_s and contact.heartbeat and not contact.objection
        }

    def comparable(self, log: ControlLog, epoch: int, now_s: float) -> dict[int, Progress]:
        """The live peers that hear us, and whose state lies on the log's history."""
        return {
            rank: progress
            for rank, heartbeat in self.everyone_live(now_s).items()
            if (progress := heartbeat.progress).alarm.epoch == epoch
            and progress.phase is not Phase.REPLAYING
            and log.supports(progress.tag, progress.step)
        }

    def takes_part(self, rank: int, now_s: float) -> bool:
        """Whether waiting for the peer's gradients can succeed."""
        heartbeat = self.live(rank, now_s)
        return bool(
            heartbeat
            and heartbeat.hears
            and heartbeat.progress.phase in _TAKING_PART
            and not heartbeat.progress.is_stuck
        )

    def has_stopped_past(self, rank: int, serial: int, now_s: float) -> bool:
        """Whether the peer has ended that round, and no later round of its will tell us so."""
        beat = self.live(rank, now_s)
        return bool(beat and beat.progress.serial > serial and beat.progress.phase is not Phase.RUNNING)

    def patience_s(self, awaited: Sequence[int], now_s: float) -> float:
        """Until when to wait for some ranks: while one is at work, and none has been silent for a timeout."""
        contacts = [self.all[rank] for rank in awaited]
        working_s = now_s if self._outbox.is_sending else max(contact.working_s for contact in contacts)
        return min(working_s, *(contact.heard_s for contact in contacts)) + self._timeout_s

    def is_gone(self, rank: int, now_s: float) -> bool:
        contact = self.all[rank]
        is_stuck = contact.heartbeat is not None and contact.heartbeat.progress.is_stuck
        return is_stuck or now_s - max(contact.heard_s, self.started_s) >= self._timeout_s

    def has_listened(self, now_s: float) -> bool:
        """Whether, since our start, we have heard all that the members who are there know."""
        return now_s - self.started_s > self._silence_s or all(
            (heartbeat := self.live(rank, now_s)) and heartbeat.tag == self._storage.log.tag
            for rank in self._storage.members
            if rank != self._rank
        )

    def is_loading(self, rank: int, now_s: float) -> bool:
        return now_s - self.all[rank].loading_s <= self._timeout_s

    def is_admitted(self, rank: int) -> bool:
        """Whether the peer still has the folder that recorded the log, and so all its promises."""
        if rank == self._rank:
            return self._storage.hard_state.identity in self._storage.log.roster
        contact = self.all[rank]
        return bool(
            contact.heartbeat
            and not contact.objection
            and contact.heartbeat.identity in self._storage.log.roster
        )

    def objections(self, now_s: float) -> list[str]:
        """To the peers that still speak, but for any that has left in good order."""
        recent = (rank for rank, c in self.all.items() if now_s - c.spoke_s < self._timeout_s)
        return [
            self.describe(rank, now_s) for rank in recent if self.all[rank].objection not in ("", HAS_LEFT)
        ]

    def fault_with(self, words: str) -> str:
        """A believed peer's fault that has these words, even if the peer has left since."""
        heard = (contact.heartbeat for contact in self.all.values() if not contact.objection)
        return next((beat.progress.fault for beat in heard if beat and words in beat.progress.fault), "")

    def describe(self, rank: int, now_s: float) -> str:
        """Why a peer may be keeping us waiting."""
        contact = self.all[rank]
        if contact.objection:
            return f"rank {rank} {contact.objection}"
        heartbeat = self.live(rank, now_s)
        if heartbeat is None:
            return f"rank {rank} is {'starting' if self.is_loading(rank, now_s) else 'away'}"
        progress = heartbeat.progress
        if progress.is_stuck:
            return f"rank {rank} is stuck {progress.activity} at step {progress.step}"
        if trouble := heartbeat.trouble or progress.fault:
            return f"rank {rank} says: {trouble}"
        if not heartbeat.hears:
            return f"rank {rank} does not hear us"
        return f"rank {rank} is {progress.activity or progress.phase} at step {progress.step}"
