"""Trade heartbeats: whom to believe, what they teach the control log, and what to tell them."""

import math
import random
from collections.abc import Callable

from mesh.control.addresses import AddressBook
from mesh.control.agreement import Agreement
from mesh.control.contacts import HAS_LEFT, Contacts
from mesh.control.context import Context
from mesh.control.storage import new_identity
from mesh.errors import BadMessage
from mesh.limits import MAX_LOG_TAIL
from mesh.messages import Heartbeat, Progress, Proposal

_MAX_INTERVAL_S = 0.25


class Heartbeats:
    """It never touches the program, so it goes on while a step is computed."""

    def __init__(
        self, context: Context, contacts: Contacts, agreement: Agreement, rng: random.Random
    ) -> None:
        self._settings, self._storage, self._outbox = context
        self._log, self._rng = self._storage.log, rng
        self._contacts, self._agreement = contacts, agreement
        self.book = AddressBook(context)
        self.evicted = self._log.has_retired(self._storage.hard_state.identity)
        self.interval_s = min(self._settings.timeout_s / 8, _MAX_INTERVAL_S)
        self._known = len(self._log)
        self._sequence = 0
        self._due_s = -math.inf
        # By identity: the most writes that its folder has shown, or infinity once it has shown fewer.
        self._writes: dict[int, float] = {}

    def hear(self, rank: int, heartbeat: Heartbeat, now_s: float) -> bool:
        """Return whether the heartbeat is believed."""
        log, contact = self._log, self._contacts.all[rank]
        entries = (*heartbeat.tail, *(promise.entry for promise in heartbeat.promises))
        if entries and any(len(entry.roster) < self._settings.peers for entry in entries):
            raise BadMessage("malformed message: a roster does not have a place for each of the first peers")
        earlier = contact.heartbeat
        if self.evicted or (earlier and heartbeat.sequence <= earlier.sequence):
            return False
        self._outbox.news |= not self._contacts.live(rank, now_s) and not contact.objection
        contact.heartbeat, contact.spoke_s = heartbeat, now_s
        if heartbeat.retired == self._storage.hard_state.identity and not log.has_retired(heartbeat.identity):
            self.evicted = True
            return False
        if self._was_misled(heartbeat):
            self._outbox.warnings.append(
                f"our log came from an evicted peer, and rank {rank} has the group's own"
            )
            self.evicted = True
            return False
        if heartbeat.restored == self._storage.hard_state.identity:
            self._renounce(f"rank {rank} has seen a later state of our folder, so it is from a backup")
        self._note_writes(heartbeat, is_first=earlier is None)
        objection = self._objection(heartbeat)
        if objection not in ("", HAS_LEFT, contact.objection):
            self._outbox.warnings.append(f"ignoring rank {rank}, which {objection}")
            self._outbox.news = True
        contact.objection = objection
        if objection:
            return False
        self._contacts.believe(rank, now_s)
        self._outbox.news |= heartbeat.length < len(log) and (
            earlier is None or heartbeat.length != earlier.length
        )
        self.book.learn(heartbeat.addresses)
        self._agreement.hear(heartbeat)
        self._review()
        return True

    def poll(self, now_s: float, frontier: int, at_rest: bool) -> None:
        self._contacts.started_s = min(self._contacts.started_s, now_s)
        if self._storage.trouble and now_s >= self._due_s:
            self._storage.keep()
        if not self.evicted and self._is_orphaned(now_s):
            self._renounce("the peer that offered to admit us is gone")
        if not self.evicted:
            self._agreement.poll(now_s, frontier, at_rest)
            self._review()

    def announce(self, describe: Callable[[], Progress], stop_at: int | None, now_s: float) -> None:
        """Send heartbeats, if there is news or they are due."""
        log = self._log
        if not self._outbox.news and now_s < self._due_s:
            return
        self._outbox.news, self._due_s = False, now_s + self.interval_s
        self._sequence += 1
        hard_state, progress, has_request = self._storage.hard_state, describe(), self._agreement.has_request
        live = self._contacts.everyone_live(now_s)
        hearing = sum(1 << rank for rank in live)
        for rank, contact in self._contacts.all.items():
            theirs = contact.heartbeat
            known = min(theirs.length, len(log)) if theirs and not contact.objection else len(log)
            heartbeat = Heartbeat(
                sequence=self._sequence,
                identity=hard_state.identity,
                hears=rank in live,
                retired=theirs.identity if theirs and log.has_retired(theirs.identity) else 0,
                forked=theirs.identity if theirs and log.conflicts(theirs.length, theirs.tag) else 0,
                restored=theirs.identity if theirs and self._is_restored(theirs) else 0,
                group=log.group,
                length=len(log),
                stored=self._storage.stored,
                tag=log.tag,
                tail=tuple(log.entries[known : known + MAX_LOG_TAIL]),
                tail_after=log.tags[known],
                serial=hard_state.serial,
                writes=hard_state.writes,
                opened_at=self._storage.opened_at,
                promises=hard_state.promises,
                has_request=has_request,
                gate=hard_state.gate,
                stop_at=stop_at,
                trouble=self._storage.trouble[:2000],
                progress=progress,
                standing=self._contacts.own,
                hearing=hearing,
                is_admitted=hard_state.identity in log.roster,
                addresses_tag=self.book.tag,
                addresses=self.book.addresses if theirs and theirs.addresses_tag != self.book.tag else (),
            )
            self._outbox.send((rank,), heartbeat)

    def _review(self) -> None:
        """See whom the log's new entries have admitted and retired."""
        log = self._log
        if self._known != len(log):
            self._known, self.evicted = len(log), log.has_retired(self._storage.hard_state.identity)
            self._contacts.meet(*self._storage.members)
            for contact in self._contacts.all.values():
                if contact.heartbeat and log.has_retired(contact.heartbeat.identity):
                    contact.objection = self._objection(contact.heartbeat)

    def _note_writes(self, heartbeat: Heartbeat, is_first: bool) -> None:
        writes = heartbeat.opened_at if is_first else heartbeat.writes
        went_back = writes < self._writes.get(heartbeat.identity, 0) or any(
            promise.identity == heartbeat.identity and promise.serial > heartbeat.serial
            for promise in self._storage.hard_state.promises
        )
        self._writes[heartbeat.identity] = math.inf if went_back else heartbeat.writes

    def _is_restored(self, heartbeat: Heartbeat) -> bool:
        return self._writes.get(heartbeat.identity) == math.inf

    def _is_orphaned(self, now_s: float) -> bool:
        """Whether only promises to peers that are gone keep a newcomer from taking the group's log."""
        contacts, hard_state = self._contacts, self._storage.hard_state
        if not hard_state.promises or self._log.has_admitted(hard_state.identity):
            return False
        live = contacts.everyone_live(now_s)

        def is_gone(promise: Proposal) -> bool:
            if heartbeat := live.get(promise.origin):
                return heartbeat.identity != promise.identity
            return promise.origin in contacts.all and contacts.is_gone(promise.origin, now_s)

        is_behind = any(b.is_admitted and b.length > len(self._log) for b in live.values())
        return is_behind and all(map(is_gone, hard_state.promises))

    def _renounce(self, cause: str) -> None:
        """Become somebody else, who has promised nothing, as a peer with an empty folder is."""
        self._outbox.warnings.append(f"{cause}; joining afresh")
        self._storage.believe(identity=new_identity(self._rng), promises=())

    def _was_misled(self, heartbeat: Heartbeat) -> bool:
        """An evicted peer may hold a commit that no member heard of, and teach it to a newcomer."""
        log, identity = self._log, self._storage.hard_state.identity
        is_forked = heartbeat.forked == identity or log.conflicts(heartbeat.length, heartbeat.tag)
        if not is_forked or heartbeat.group != log.group:
            return False
        if log.has_admitted(identity):
            # That commit may be our own admission. Whoever promised it, and holds another, has overruled it.
            is_new = len(log) > 1 and identity not in log.entries[-2].roster
            return is_new and heartbeat.identity in log.roster
        is_later = heartbeat.is_admitted and not log.has_admitted(heartbeat.identity)
        return heartbeat.identity in log.roster or (is_later and heartbeat.length >= len(log))

    def _objection(self, heartbeat: Heartbeat) -> str:
        log = self._log
        if log.has_retired(heartbeat.identity):
            return HAS_LEFT if heartbeat.identity in log.leavers else "was evicted or replaced"
        if log.group and heartbeat.group and log.group != heartbeat.group:
            return "belongs to another run"
        if log.conflicts(heartbeat.length, heartbeat.tag):
            return "has a control log that differs from ours"
        if self._is_restored(heartbeat):
            return "has a folder from a backup"
        return ""
