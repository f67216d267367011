"""What a peer last heard from each of the others."""

import math
from dataclasses import dataclass

from mesh.context import Context
from mesh.messages import Beacon, Phase

_TAKING_PART = {Phase.RUNNING, Phase.WAITING, Phase.PAUSED, Phase.FINISHED, Phase.COPYING}


@dataclass
class Contact:
    beacon: Beacon | None = None
    heard_s: float = -math.inf
    #: When the peer last said that it is still loading its job.
    loading_s: float = -math.inf
    #: Why its beacons are not believed, if so.
    objection: str = ""


class Contacts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._silence_s = context.settings.timeout_s / 2
        self.all = {rank: Contact() for rank in range(context.settings.peers) if rank != context.rank}

    def live(self, rank: int, now_s: float) -> Beacon | None:
        """The peer's latest beacon, if it is recent and believed."""
        contact = self.all[rank]
        return (
            contact.beacon if now_s - contact.heard_s <= self._silence_s and not contact.objection else None
        )

    def everyone_live(self, now_s: float) -> dict[int, Beacon]:
        return {rank: beacon for rank in self.all if (beacon := self.live(rank, now_s))}

    def comparable(self, epoch: int, now_s: float) -> dict[int, Beacon]:
        """The live peers whose state lies on our own history."""
        return {
            rank: beacon
            for rank, beacon in self.everyone_live(now_s).items()
            if beacon.alarm.epoch == epoch
            and beacon.phase is not Phase.REPLAYING
            and self._context.log.supports(beacon.tag, beacon.step)
        }

    def takes_part(self, rank: int, now_s: float) -> bool:
        """Whether waiting for the peer's sums can succeed."""
        beacon = self.live(rank, now_s)
        return beacon is not None and beacon.hears and beacon.phase in _TAKING_PART

    def is_loading(self, rank: int, now_s: float) -> bool:
        return now_s - self.all[rank].loading_s <= self._context.settings.timeout_s

    def is_admitted(self, rank: int) -> bool:
        """Whether the peer still has the folder that recorded the log, and so all its promises."""
        context = self._context
        if rank == context.rank:
            return context.vows.identity in context.log.roster
        beacon = self.all[rank].beacon
        return beacon is not None and beacon.identity in context.log.roster

    def describe(self, rank: int, now_s: float) -> str:
        """Why a peer may be keeping us waiting."""
        contact = self.all[rank]
        if contact.objection:
            return f"rank {rank} {contact.objection}"
        beacon = self.live(rank, now_s)
        if beacon is None:
            return f"rank {rank} is {'starting' if self.is_loading(rank, now_s) else 'away'}"
        if beacon.trouble:
            return f"rank {rank} says: {beacon.trouble}"
        return f"rank {rank} is {beacon.phase} at step {beacon.step}"
