"""Trade beacons: whom to believe, what they teach the control log, and what to tell them."""

import math
import random
from collections.abc import Callable

from mesh.control.agreement import Agreement
from mesh.control.contacts import Contacts
from mesh.control.context import Context, new_identity
from mesh.errors import BadMessage
from mesh.limits import MAX_LOG_TAIL
from mesh.messages import Beacon, Progress

_MAX_BEACON_INTERVAL_S = 0.25


class Control:
    """It never touches the program, so it goes on while a step is computed."""

    def __init__(self, context: Context, rng: random.Random) -> None:
        self._context, self._log, self._rng = context, context.log, rng
        self.contacts = Contacts(context)
        self.agreement = Agreement(context, self.contacts)
        self.evicted = self._log.has_retired(context.vows.identity)
        self.interval_s = min(context.settings.timeout_s / 8, _MAX_BEACON_INTERVAL_S)
        self._known = len(self._log)
        self._sequence = 0
        self._due_s = -math.inf
        # By identity: the most writes that its folder has shown, or infinity once it has shown fewer.
        self._writes: dict[int, float] = {}

    def hear(self, rank: int, beacon: Beacon, now_s: float) -> bool:
        """Return whether the beacon is believed."""
        context, log, contact = self._context, self._log, self.contacts.all[rank]
        entries = (*beacon.tail, *(promise.entry for promise in beacon.promises))
        if entries and any(len(entry.roster) != context.settings.peers for entry in entries):
            raise BadMessage("malformed message: a roster does not have one place for each peer")
        earlier = contact.beacon
        if self.evicted or (earlier and beacon.sequence <= earlier.sequence):
            return False
        context.news |= not self.contacts.live(rank, now_s) and not contact.objection
        contact.beacon = beacon
        if beacon.retired == context.vows.identity and not log.has_retired(beacon.identity):
            self.evicted = True
            return False
        if self._was_misled(beacon):
            context.notes.append(f"our log came from an evicted peer, and rank {rank} has the group's own")
            self.evicted = True
            return False
        if beacon.restored == context.vows.identity:
            self._renounce(rank)
        self._note_writes(beacon, is_first=earlier is None)
        objection = self._objection(beacon)
        if objection and objection != contact.objection:
            context.notes.append(f"ignoring rank {rank}, which {objection}")
            context.news = True
        contact.objection = objection
        if objection:
            return False
        self.contacts.believe(rank, now_s)
        context.news |= beacon.length < len(log) and (earlier is None or beacon.length != earlier.length)
        self.agreement.hear(beacon)
        self._review()
        return True

    def poll(self, now_s: float, frontier: int, at_rest: bool) -> None:
        self.contacts.started_s = min(self.contacts.started_s, now_s)
        if self._context.storage_trouble and now_s >= self._due_s:
            self._context.keep()
        if not self.evicted:
            self.agreement.poll(now_s, frontier, at_rest)
            self._review()

    def announce(self, describe: Callable[[], Progress], now_s: float) -> None:
        """Send beacons, if there is news or they are due."""
        context, log = self._context, self._log
        if not context.news and now_s < self._due_s:
            return
        context.news, self._due_s = False, now_s + self.interval_s
        self._sequence += 1
        vows, progress, has_request = context.vows, describe(), self.agreement.has_request
        for rank, contact in self.contacts.all.items():
            theirs = contact.beacon
            known = min(theirs.length, len(log)) if theirs and not contact.objection else len(log)
            beacon = Beacon(
                sequence=self._sequence,
                identity=vows.identity,
                hears=self.contacts.live(rank, now_s) is not None,
                retired=theirs.identity if theirs and log.has_retired(theirs.identity) else 0,
                forked=theirs.identity if theirs and log.conflicts(theirs.length, theirs.tag) else 0,
                restored=theirs.identity if theirs and self._is_restored(theirs) else 0,
                group=log.group,
                length=len(log),
                stored=context.stored,
                tag=log.tag,
                tail=tuple(log.entries[known : known + MAX_LOG_TAIL]),
                tail_after=log.tags[known],
                serial=vows.serial,
                writes=vows.writes,
                opened_at=context.opened_at,
                promises=vows.promises,
                has_request=has_request,
                gate=vows.gate,
                stop_at=context.stop_at,
                trouble=context.storage_trouble[:2000],
                progress=progress,
            )
            context.messages.append(((rank,), beacon))

    def _review(self) -> None:
        """See whom the log's new entries have retired."""
        log = self._log
        if self._known != len(log):
            self._known, self.evicted = len(log), log.has_retired(self._context.vows.identity)
            for contact in self.contacts.all.values():
                if contact.beacon and log.has_retired(contact.beacon.identity):
                    contact.objection = self._objection(contact.beacon)

    def _note_writes(self, beacon: Beacon, is_first: bool) -> None:
        went_back = (beacon.opened_at if is_first else beacon.writes) < self._writes.get(
            beacon.identity, 0
        ) or any(
            promise.identity == beacon.identity and promise.serial > beacon.serial
            for promise in self._context.vows.promises
        )
        self._writes[beacon.identity] = math.inf if went_back else beacon.writes

    def _is_restored(self, beacon: Beacon) -> bool:
        return self._writes.get(beacon.identity) == math.inf

    def _renounce(self, witness: int) -> None:
        """A folder that has forgotten some of its past may have forgotten a promise, as an empty one has."""
        self._context.notes.append(
            f"rank {witness} has seen a later state of our folder, so it is from a backup; joining afresh"
        )
        self._context.believe(identity=new_identity(self._rng), promises=())

    def _was_misled(self, beacon: Beacon) -> bool:
        """An evicted peer may hold a commit that nobody else heard of, and teach it to a newcomer."""
        log = self._log
        return (
            (beacon.forked == self._context.vows.identity or log.conflicts(beacon.length, beacon.tag))
            and beacon.group == log.group
            and beacon.identity in log.roster
            and not log.has_admitted(self._context.vows.identity)
        )

    def _objection(self, beacon: Beacon) -> str:
        log = self._log
        if log.has_retired(beacon.identity):
            return "was evicted or replaced"
        if log.group and beacon.group and log.group != beacon.group:
            return "belongs to another run"
        if log.conflicts(beacon.length, beacon.tag):
            return "has a control log that differs from ours"
        if self._is_restored(beacon):
            return "has a folder from a backup"
        return ""
