"""Trade heartbeats: whom to believe, what they teach the control log, and what to tell them."""

import math
import random
from collections.abc import Callable

from mesh.control.agreement import Agreement
from mesh.control.contacts import Contacts
from mesh.control.context import Context, new_identity
from mesh.errors import BadMessage
from mesh.limits import MAX_LOG_TAIL
from mesh.messages import Heartbeat, Progress

_MAX_BEACON_INTERVAL_S = 0.25


class Control:
    """It never touches the program, so it goes on while a step is computed."""

    def __init__(self, context: Context, rng: random.Random) -> None:
        self._context, self._log, self._rng = context, context.log, rng
        self.contacts = Contacts(context)
        self.agreement = Agreement(context, self.contacts)
        self.evicted = self._log.has_retired(context.hard_state.identity)
        self.interval_s = min(context.settings.timeout_s / 8, _MAX_BEACON_INTERVAL_S)
        self._known = len(self._log)
        self._sequence = 0
        self._due_s = -math.inf
        # By identity: the most writes that its folder has shown, or infinity once it has shown fewer.
        self._writes: dict[int, float] = {}

    def hear(self, rank: int, heartbeat: Heartbeat, now_s: float) -> bool:
        """Return whether the heartbeat is believed."""
        context, log, contact = self._context, self._log, self.contacts.all[rank]
        entries = (*heartbeat.tail, *(promise.entry for promise in heartbeat.promises))
        if entries and any(len(entry.roster) != context.settings.peers for entry in entries):
            raise BadMessage("malformed message: a roster does not have one place for each peer")
        earlier = contact.heartbeat
        if self.evicted or (earlier and heartbeat.sequence <= earlier.sequence):
            return False
        context.news |= not self.contacts.live(rank, now_s) and not contact.objection
        contact.heartbeat = heartbeat
        if heartbeat.retired == context.hard_state.identity and not log.has_retired(heartbeat.identity):
            self.evicted = True
            return False
        if self._was_misled(heartbeat):
            context.notes.append(f"our log came from an evicted peer, and rank {rank} has the group's own")
            self.evicted = True
            return False
        if heartbeat.restored == context.hard_state.identity:
            self._renounce(rank)
        self._note_writes(heartbeat, is_first=earlier is None)
        objection = self._objection(heartbeat)
        if objection and objection != contact.objection:
            context.notes.append(f"ignoring rank {rank}, which {objection}")
            context.news = True
        contact.objection = objection
        if objection:
            return False
        self.contacts.believe(rank, now_s)
        context.news |= heartbeat.length < len(log) and (
            earlier is None or heartbeat.length != earlier.length
        )
        self.agreement.hear(heartbeat)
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
        """Send heartbeats, if there is news or they are due."""
        context, log = self._context, self._log
        if not context.news and now_s < self._due_s:
            return
        context.news, self._due_s = False, now_s + self.interval_s
        self._sequence += 1
        hard_state, progress, has_request = context.hard_state, describe(), self.agreement.has_request
        for rank, contact in self.contacts.all.items():
            theirs = contact.heartbeat
            known = min(theirs.length, len(log)) if theirs and not contact.objection else len(log)
            heartbeat = Heartbeat(
                sequence=self._sequence,
                identity=hard_state.identity,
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
                serial=hard_state.serial,
                writes=hard_state.writes,
                opened_at=context.opened_at,
                promises=hard_state.promises,
                has_request=has_request,
                gate=hard_state.gate,
                stop_at=context.stop_at,
                trouble=context.storage_trouble[:2000],
                progress=progress,
            )
            context.messages.append(((rank,), heartbeat))

    def _review(self) -> None:
        """See whom the log's new entries have retired."""
        log = self._log
        if self._known != len(log):
            self._known, self.evicted = len(log), log.has_retired(self._context.hard_state.identity)
            for contact in self.contacts.all.values():
                if contact.heartbeat and log.has_retired(contact.heartbeat.identity):
                    contact.objection = self._objection(contact.heartbeat)

    def _note_writes(self, heartbeat: Heartbeat, is_first: bool) -> None:
        went_back = (heartbeat.opened_at if is_first else heartbeat.writes) < self._writes.get(
            heartbeat.identity, 0
        ) or any(
            promise.identity == heartbeat.identity and promise.serial > heartbeat.serial
            for promise in self._context.hard_state.promises
        )
        self._writes[heartbeat.identity] = math.inf if went_back else heartbeat.writes

    def _is_restored(self, heartbeat: Heartbeat) -> bool:
        return self._writes.get(heartbeat.identity) == math.inf

    def _renounce(self, witness: int) -> None:
        """A folder that has forgotten some of its past may have forgotten a promise, as an empty one has."""
        self._context.notes.append(
            f"rank {witness} has seen a later state of our folder, so it is from a backup; joining afresh"
        )
        self._context.believe(identity=new_identity(self._rng), promises=())

    def _was_misled(self, heartbeat: Heartbeat) -> bool:
        """An evicted peer may hold a commit that nobody else heard of, and teach it to a newcomer."""
        log = self._log
        return (
            (
                heartbeat.forked == self._context.hard_state.identity
                or log.conflicts(heartbeat.length, heartbeat.tag)
            )
            and heartbeat.group == log.group
            and heartbeat.identity in log.roster
            and not log.has_admitted(self._context.hard_state.identity)
        )

    def _objection(self, heartbeat: Heartbeat) -> str:
        log = self._log
        if log.has_retired(heartbeat.identity):
            return "was evicted or replaced"
        if log.group and heartbeat.group and log.group != heartbeat.group:
            return "belongs to another run"
        if log.conflicts(heartbeat.length, heartbeat.tag):
            return "has a control log that differs from ours"
        if self._is_restored(heartbeat):
            return "has a folder from a backup"
        return ""
