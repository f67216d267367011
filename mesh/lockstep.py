"""One peer's whole protocol, as a state machine with no sockets, clocks or threads.

The caller feeds it messages and the time, calls `work` for as long as that returns True and `tick`
regularly, and empties the lists of `context`. It must deliver a rank's messages from one process at
a time, calling `connect` when that process changes. Within that, messages may be lost, repeated,
delayed and reordered.
"""

import math
import random
from collections.abc import Collection

from mesh.agreement import Agreement
from mesh.audit import Auditor
from mesh.contacts import Contact, Contacts
from mesh.context import Context, Settings, Store
from mesh.errors import BadMessage, Refused
from mesh.limits import MAX_LOG_TAIL
from mesh.log import Entry
from mesh.messages import Beacon, Chunk, PeerMessage, Phase, Sums, WantState, WantSums
from mesh.ops import Op, rate_from_bits
from mesh.pace import Pace
from mesh.program import Program
from mesh.replica import Replica, Snapshot
from mesh.rounds import Rounds
from mesh.transfer import Transfer

_MAX_BEACON_INTERVAL_S = 0.25


class Lockstep:
    def __init__(
        self, settings: Settings, program: Program, store: Store, rng: random.Random, now_s: float
    ) -> None:
        self.context = context = Context(settings, store)
        self.log = context.log
        self.replica = replica = Replica(program, self.log)
        self.contacts = contacts = Contacts(context)
        self.agreement = Agreement(context, contacts)
        self.auditor = Auditor(context, contacts, replica)
        self.rounds = Rounds(context, contacts, replica, self.auditor, rng)
        self.transfer = Transfer(context, contacts, replica)
        self.pace = Pace(context, contacts, replica, self.rounds)
        self.evicted = self.log.has_retired(context.vows.identity)
        self.beacon_interval_s = min(settings.timeout_s / 8, _MAX_BEACON_INTERVAL_S)
        self._limit = 0
        self._reach = 0
        self._followed = len(self.log)
        self._epoch = 0
        self._sequence = 0
        self._beacon_due_s = -math.inf
        self._announced = Phase.STARTING
        self._saved: tuple[bytes, bool] | None = None
        self._save_due_s = now_s + settings.checkpoint_s
        if self.log.run:
            self._recover(now_s)

    @property
    def phase(self) -> Phase:
        replica = self.replica
        if self.evicted:
            return Phase.EVICTED
        if not replica.run:
            return Phase.IDLE
        if self.auditor.suspect:
            return Phase.REPLAYING
        if replica.fault:
            return Phase.HALTED
        if self.transfer.donor is not None:
            return Phase.COPYING
        if replica.step >= self.log.end:
            return Phase.FINISHED
        if replica.step >= self._limit:
            return Phase.PAUSED
        if replica.step >= self._reach:
            return Phase.HOLDING
        if replica.page.pending:
            return Phase.WAITING if self.pace.pause_at is None or self.pace.in_task else Phase.PAUSED
        return Phase.RUNNING

    def submit(self, entry: Entry, now_s: float, pinned: bool = False, evict: Collection[int] = ()) -> None:
        """Ask for an entry. Its reply will carry `entry.request`. With `pinned`, its step is final."""
        if entry.op is not Op.INIT:
            self.require_run()
        for rank in evict:
            if rank == self.context.rank:
                raise Refused(f"rank {rank} cannot evict itself; send this to a member that stays")
            repeated = rank < self.context.settings.peers and self.log.index_of(entry.request) is not None
            if rank not in self.context.members and not repeated:
                raise Refused(f"rank {rank} is not a member")
        self.agreement.submit(entry, now_s, pinned, evict)

    def require_run(self) -> None:
        if not self.log.run:
            raise Refused("the group has no run yet: send OP_INIT first, with `mesh init`")

    def connect(self, rank: int) -> None:
        """A new process speaks for `rank`."""
        self.contacts.all[rank] = Contact(loading_s=self.contacts.all[rank].loading_s)
        self.context.news = True

    def receive(self, rank: int, message: PeerMessage, now_s: float) -> None:
        """Take a message, or raise BadMessage. After anything but sums, `tick` before the next `work`."""
        if type(message) is Beacon:
            self._hear(rank, message, now_s)
        elif self.auditor.suspect or not self.replica.run or self.contacts.all[rank].objection:
            return
        elif type(message) is Sums:
            self.rounds.take(rank, message)
        elif type(message) is WantSums:
            self.rounds.serve(rank, message)
        elif type(message) is WantState:
            self.transfer.serve(rank, message, self._epoch)
        elif type(message) is Chunk and message.epoch == self._epoch:
            self._take_chunk(rank, message, now_s)

    def work(self, now_s: float) -> bool:
        """Compute a little. Return False when nothing can be done until a message or a tick."""
        replica, auditor = self.replica, self.auditor
        if auditor.suspect:
            auditor.replay()
            return True
        if replica.step >= self._reach or replica.fault:
            return False
        moved = self.rounds.work(self._reach, now_s)
        if auditor.alarm.epoch != self._epoch:
            self._follow_alarm()
        return moved

    def tick(self, now_s: float) -> None:
        """Do everything that is not a round."""
        context, replica, auditor = self.context, self.replica, self.auditor
        if not self.evicted:
            self.agreement.poll(now_s, self._frontier(), self.phase in (Phase.PAUSED, Phase.FINISHED))
            self._follow_log(now_s)
        peers = self.contacts.comparable(self._epoch, now_s)
        hold = self.agreement.hold
        if replica.run and not auditor.suspect and not self.evicted:
            self.transfer.poll(self._epoch, hold, now_s)
        self._limit = self.pace.limit(max((beacon.step for beacon in peers.values()), default=0))
        sidelined = self.evicted or self.transfer.donor is not None or context.rank not in context.members
        self._reach = 0 if sidelined or not replica.run else min(self._limit, hold)
        if self._at_rest():
            self._rest(peers, now_s)
        auditor.judge(now_s)
        if replica.run and now_s >= self._save_due_s and not auditor.suspect:
            self._save(auditor.base, now_s)
        self.pace.poll(self._limit, replica.step >= self._reach, now_s)
        self._announce(now_s)

    def close(self, now_s: float) -> None:
        """Checkpoint before an orderly exit."""
        if self.replica.run and not self.evicted:
            base = self.auditor.base
            current = self.replica.step > base.step and not self.auditor.suspect
            self._save(self.replica.snapshot() if current else base, now_s)

    def _frontier(self) -> int:
        suspect = self.auditor.suspect
        return suspect.step if suspect else self.rounds.frontier

    def _at_rest(self) -> bool:
        return self.phase in (Phase.PAUSED, Phase.FINISHED) and self.replica.step >= self._limit

    def _rest(self, peers: dict[int, Beacon], now_s: float) -> None:
        """No round will carry digests now, so beacons do."""
        replica, auditor = self.replica, self.auditor
        replica.page.clear_pending()
        replica.page.clear_err()
        digests = {rank: b.digest for rank, b in peers.items() if b.digest and b.step == replica.step}
        complete = all(rank in digests for rank in self.rounds.partners if self.contacts.live(rank, now_s))
        if digests and not auditor.compare(digests, now_s, complete):
            self._follow_alarm()
        else:
            self._save(auditor.base if auditor.base.step == replica.step else replica.snapshot(), now_s)

    def _save(self, snapshot: Snapshot, now_s: float) -> None:
        if self._saved not in ((snapshot.digest, snapshot.agreed), (snapshot.digest, True)):
            self._saved = snapshot.digest, snapshot.agreed
            self._save_due_s = now_s + self.context.settings.checkpoint_s
            self.context.store.checkpoint(self.replica.run, snapshot)

    def _recover(self, now_s: float) -> None:
        """Take the newest checkpoint that lies on the log's history, or else the initial state."""
        self.replica.reset()
        start, agreed = self.replica.snapshot(), True
        for snapshot in self.context.store.checkpoints(self.log.run):
            if self.log.supports(snapshot.tag, snapshot.step) and len(snapshot.data) == len(start.data):
                self.replica.load(snapshot)
                self.context.events.append(f"resuming from the checkpoint of step {snapshot.step}")
                start, agreed = snapshot, snapshot.agreed
                break
        self._saved = None
        self.context.store.discard_after(self.log.run, start.step)
        self._start_from(start, agreed, now_s)

    def _start_from(self, snapshot: Snapshot, agreed: bool, now_s: float) -> None:
        self.auditor.rebase(snapshot, agreed, now_s)
        self.transfer.cancel()
        self.rounds.restart()
        self.context.news = True

    def _take_chunk(self, rank: int, chunk: Chunk, now_s: float) -> None:
        if snapshot := self.transfer.take(rank, chunk, self.agreement.hold, now_s):
            self.replica.load(snapshot)
            self.context.notes.append(f"copied the state of step {snapshot.step} from rank {rank}")
            self._start_from(snapshot, False, now_s)

    def _follow_alarm(self) -> None:
        self._epoch, self._saved = self.auditor.alarm.epoch, None
        self.transfer.cancel()
        self.rounds.restart()

    def _follow_log(self, now_s: float) -> None:
        log, replica = self.log, self.replica
        entries, self._followed = log.entries[self._followed :], len(log)
        if not entries:
            return
        self.context.events.extend(map(_describe, entries))
        self.rounds.counters.inits += sum(entry.op is Op.INIT for entry in entries)
        self.evicted = log.has_retired(self.context.vows.identity)
        for contact in self.contacts.all.values():
            if contact.beacon and log.has_retired(contact.beacon.identity):
                contact.objection = self._objection(contact.beacon)
        suspect = self.auditor.suspect
        if log.run != replica.run:
            self.close(now_s)
            self._recover(now_s)
        elif not log.supports(replica.tag, suspect.step if suspect else replica.step):
            # Only a peer that was outside the entry's roster can have passed its step.
            self._recover(now_s)
        else:
            replica.follow_log()
            self.rounds.follow_log()

    def _hear(self, rank: int, beacon: Beacon, now_s: float) -> None:
        context, log, contact = self.context, self.log, self.contacts.all[rank]
        entries = (*beacon.tail, *(promise.entry for promise in beacon.promises))
        if any(len(entry.roster) != context.settings.peers for entry in entries):
            raise BadMessage("malformed message: a roster does not have one place for each peer")
        earlier = contact.beacon
        if self.evicted or (earlier and beacon.sequence <= earlier.sequence):
            return
        took_part = self.contacts.takes_part(rank, now_s)
        context.news |= not self.contacts.live(rank, now_s) and not contact.objection
        contact.beacon, contact.heard_s = beacon, now_s
        if beacon.retired == context.vows.identity and not log.has_retired(beacon.identity):
            self.evicted = True
            return
        if self._was_misled(beacon):
            context.notes.append(f"our log came from an evicted peer, and rank {rank} has the group's own")
            self.evicted = True
            return
        objection = self._objection(beacon)
        if objection and objection != contact.objection:
            context.notes.append(f"ignoring rank {rank}, which {objection}")
        contact.objection = objection
        if objection:
            return
        context.news |= beacon.length < len(log) and (earlier is None or beacon.length != earlier.length)
        self.agreement.hear(rank, beacon)
        self._follow_log(now_s)
        if beacon.tag != log.tag:
            return
        self.pace.hear(beacon, now_s)
        if self.replica.run:
            self.auditor.hear(rank, beacon.alarm, now_s)
            if self.auditor.alarm.epoch != self._epoch:
                self._follow_alarm()
        if self.contacts.takes_part(rank, now_s) and (rank in self.rounds.lost or not took_part):
            self.rounds.welcome(rank)

    def _was_misled(self, beacon: Beacon) -> bool:
        """An evicted peer may hold a commit that nobody else heard of, and teach it to a newcomer."""
        log = self.log
        return (
            (beacon.forked == self.context.vows.identity or log.conflicts(beacon.length, beacon.tag))
            and beacon.group == log.group
            and beacon.identity in log.roster
            and not log.has_admitted(self.context.vows.identity)
        )

    def _objection(self, beacon: Beacon) -> str:
        log = self.log
        if log.has_retired(beacon.identity):
            return "was evicted or replaced"
        if log.group and beacon.group and log.group != beacon.group:
            return "belongs to another run"
        if log.conflicts(beacon.length, beacon.tag):
            return "has a control log that differs from ours"
        return ""

    def _announce(self, now_s: float) -> None:
        context, log, auditor, phase = self.context, self.log, self.auditor, self.phase
        if phase is not self._announced:
            if phase is Phase.HALTED:
                context.notes.append(self.replica.fault)
            elif phase is Phase.FINISHED:
                context.events.append(f"finished at step {self.replica.step}")
            self._announced, context.news = phase, True
        if not context.news and now_s < self._beacon_due_s:
            return
        context.news, self._beacon_due_s = False, now_s + self.beacon_interval_s
        self._sequence += 1
        for rank, contact in self.contacts.all.items():
            theirs = contact.beacon
            known = min(theirs.length, len(log)) if theirs and not contact.objection else len(log)
            beacon = Beacon(
                sequence=self._sequence,
                identity=context.vows.identity,
                phase=phase,
                step=self.replica.step,
                frontier=self._frontier(),
                hears=self.contacts.live(rank, now_s) is not None,
                retired=theirs.identity if theirs and log.has_retired(theirs.identity) else 0,
                forked=theirs.identity if theirs and log.conflicts(theirs.length, theirs.tag) else 0,
                group=log.group,
                length=len(log),
                tag=log.tag,
                tail=tuple(log.entries[known : known + MAX_LOG_TAIL]),
                tail_after=log.tags[known],
                serial=context.vows.serial,
                promises=context.vows.promises,
                gate=context.vows.gate,
                stop_at=self.pace.stop_at,
                digest=self.replica.snapshot().digest if self._at_rest() else b"",
                alarm=auditor.alarm,
                finding=auditor.finding,
                base_agreed=auditor.base.agreed,
                trouble=(context.storage_trouble or self.replica.fault)[:2000],
            )
            context.messages.append(((rank,), beacon))


def _describe(entry: Entry) -> str:
    if entry.op is Op.INIT:
        return f"OP_INIT: a run of {entry.shards} shards begins at step {entry.step}"
    if entry.op is Op.SET_LR:
        return f"OP_SET_LR: the rate is {rate_from_bits(entry.rate_bits):.7g} from step {entry.step}"
    return f"the members are now {[rank for rank, identity in enumerate(entry.roster) if identity]}"
