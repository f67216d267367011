"""One peer's whole protocol, as a state machine with no sockets, clocks or threads.

The caller feeds it messages and the time, calls `work` for as long as that returns True and `tick`
regularly, and empties the lists of `context`. It must deliver a rank's heartbeats from one process at
a time, calling `connect` when that process changes. Within that, messages may be lost, repeated,
delayed and reordered. While the program is at work, the caller may go on through `attend`.
"""

import random
from collections.abc import Collection, Mapping

from mesh.control.contacts import BEHIND
from mesh.control.context import Context, Settings, Store, name_ranks
from mesh.control.heartbeats import Control
from mesh.core.run_control import RunControl
from mesh.errors import Refused
from mesh.exchange.rounds import Rounds
from mesh.log import ControlLog, Entry
from mesh.messages import Chunk, Gradients, Heartbeat, PeerMessage, Phase, Progress, WantGradients, WantState
from mesh.ops import Op, rate_from_bits
from mesh.program import Program
from mesh.snapshot import Snapshot
from mesh.state.activity import Activity
from mesh.state.audit import Auditor, PeerDigest
from mesh.state.checkpoints import read_checkpoints
from mesh.state.replica import Replica
from mesh.state.transfer import Transfer

_AT_REST = (Phase.PAUSED, Phase.FINISHED)


class Lockstep:
    def __init__(
        self, settings: Settings, program: Program, store: Store, rng: random.Random, now_s: float
    ) -> None:
        self.context = context = Context(settings, store)
        self.log = context.log
        self.activity = Activity(settings.timeout_s)
        # The replica's own copy of the log gets new entries only between two calls of the program.
        self.replica = replica = Replica(program, ControlLog(self.log.entries), self.activity)
        self.control = Control(context, rng)
        self.contacts = contacts = self.control.contacts
        self.agreement = self.control.agreement
        self.auditor = Auditor(context, contacts, replica)
        self.rounds = Rounds(context, contacts, replica, self.auditor, rng)
        self.transfer = Transfer(context, contacts, replica, self.auditor)
        self.run_control = RunControl(context, contacts, replica, self.rounds)
        self._limit = self._reach = self._epoch = 0
        #: The run whose state is in place.
        self._ready_run = 0
        self._must_tick = False
        self._taking_part: set[int] = set()
        self._announced = Phase.STARTING, False
        #: The digests last saved: of a base under True, and of a later state of our own under False.
        self._saved: dict[bool, bytes] = {}
        self._save_due_s = now_s + settings.checkpoint_s
        self._own_save_due_s = now_s
        if self.log.run:
            self._recover(now_s)

    @property
    def evicted(self) -> bool:
        return self.control.evicted

    @property
    def phase(self) -> Phase:
        replica = self.replica
        if self.control.evicted:
            return Phase.EVICTED
        if self._ready_run != self.log.run:
            return Phase.STARTING
        if not replica.run:
            return Phase.IDLE
        if self.auditor.suspect:
            return Phase.REPLAYING
        if replica.fault:
            return Phase.HALTED
        if self.transfer.donor is not None:
            return Phase.COPYING
        if self.transfer.target is not None:
            return Phase.CATCHING_UP
        if replica.step >= self.log.end:
            return Phase.FINISHED
        if replica.step >= self._limit:
            return Phase.PAUSED
        if replica.step >= self._reach:
            return Phase.HOLDING
        if replica.page.pending:
            return (
                Phase.WAITING
                if self.run_control.pause_at is None or self.run_control.in_task
                else Phase.PAUSED
            )
        return Phase.RUNNING

    @property
    def is_at_rest(self) -> bool:
        return self.replica.step >= self._limit and self.phase in _AT_REST

    def submit(self, entry: Entry, now_s: float, pinned: bool = False, evict: Collection[int] = ()) -> None:
        """Ask for an entry. Its reply will carry `entry.request`. With `pinned`, its step is final."""
        if entry.op is not Op.INIT:
            self.require_run(now_s)
        for rank in evict:
            if rank == self.context.rank:
                raise Refused(f"rank {rank} cannot evict itself; send this to a member that stays")
            repeated = rank < self.context.settings.peers and self.log.index_of(entry.request) is not None
            if rank not in self.context.members and not repeated:
                raise Refused(f"rank {rank} is not a member")
        self.agreement.submit(entry, now_s, pinned, evict)

    def require_run(self, now_s: float) -> None:
        if self.log.run:
            return
        live = self.contacts.everyone_live(now_s)
        if unheard := [rank for rank in self.contacts.all if rank not in live or live[rank].length]:
            raise Refused(f"this peer has no run, and has yet to learn whether {name_ranks(unheard)} has one")
        raise Refused("the group has no run yet: send OP_INIT first, with `mesh init`")

    def connect(self, rank: int) -> None:
        """A new process speaks for `rank`."""
        self.contacts.connect(rank)
        self._taking_part.discard(rank)

    def receive(self, rank: int, message: PeerMessage, now_s: float) -> None:
        """Take a message, or raise BadMessage. After anything but gradients, `tick` before the next `work`."""
        if type(message) is Heartbeat:
            if self.control.hear(rank, message, now_s) and message.tag == self.log.tag:
                self.run_control.hear(message, now_s)
        elif self.auditor.suspect or not self.replica.run or self.contacts.all[rank].objection:
            return
        elif type(message) is Gradients:
            self.rounds.take(rank, message)
        elif type(message) is WantGradients:
            self.rounds.serve(rank, message)
        elif type(message) is WantState:
            self.transfer.serve(rank, message, now_s)
        elif type(message) is Chunk and (snapshot := self.transfer.take(rank, message, now_s)):
            self._adopt_copy(rank, snapshot, now_s)

    def work(self, now_s: float) -> bool:
        """Compute a little. Return False when nothing can be done until a message or a tick."""
        replica, auditor, transfer = self.replica, self.auditor, self.transfer
        if self._must_tick:
            self.tick(now_s)
            return True
        if auditor.suspect:
            auditor.replay()
            return True
        if replica.step >= self._reach or replica.fault:
            return False
        if transfer.target is not None:
            replica.run_alone(min(transfer.target, self._reach))
            self._must_tick |= replica.step >= transfer.target
            return True
        moved = self.rounds.work(self._reach, now_s)
        if auditor.alarm.epoch != self._epoch:
            self._start_afresh()
        elif self.rounds.lost and not self.rounds.lost.isdisjoint(auditor.sources):
            self._must_tick = True
        return moved

    def attend(self, now_s: float) -> None:
        """`tick`, for the time in which `activity` has released the state machine.

        Until it is acquired again, the caller may also deliver heartbeats, `connect`, `submit`, and use `pace`.
        """
        self._must_tick = True
        self.activity.observe(now_s)
        self.control.poll(now_s, self._frontier(), self.phase in _AT_REST)
        if self._ready_run == self.log.run:
            self.run_control.attend(now_s)
        self._announce(now_s)

    def tick(self, now_s: float) -> None:
        """Do everything that is not a round."""
        replica, auditor = self.replica, self.auditor
        self._must_tick = False
        self.control.poll(now_s, self._frontier(), self.phase in _AT_REST)
        while len(replica.log) < len(self.log):
            self._follow_log(now_s)
        self.run_control.attend(now_s)
        if replica.run and not self.evicted:
            self._listen(now_s)
        peers = self.contacts.comparable(replica.log, self._epoch, now_s)
        is_active = bool(replica.run) and not (auditor.suspect or auditor.is_halted or self.evicted)
        if is_active:
            self._keep_up(peers, now_s)
        self._limit = self.run_control.limit(max([0, *(peer.step for peer in peers.values())]))
        is_member = not self.evicted and self.context.rank in self.context.members
        may_step = is_member and replica.run and self.transfer.donor is None
        self._reach = min(self._limit, self.agreement.hold) if may_step else 0
        if self.is_at_rest:
            self._rest(peers, now_s)
        auditor.judge(now_s)
        if is_active and now_s >= self._save_due_s and not auditor.suspect:
            self._checkpoint(not self.rounds.partners and now_s >= self._own_save_due_s, now_s)
        self.run_control.poll(self._limit, replica.step >= self._reach, not auditor.sources, now_s)
        self._announce(now_s)

    def close(self, now_s: float) -> None:
        """Checkpoint before an orderly exit."""
        if self.replica.run and not self.evicted:
            self._checkpoint(not self.auditor.suspect, now_s)

    def _frontier(self) -> int:
        if self.replica.run != self.log.run:
            return self.log.init.step
        suspect = self.auditor.suspect
        return max(suspect.step if suspect else 0, self.rounds.frontier)

    def _listen(self, now_s: float) -> None:
        """Act on what the latest heartbeats say of alarms, and of who is back."""
        auditor, rounds, taking_part = self.auditor, self.rounds, set()
        for rank, heartbeat in self.contacts.everyone_live(now_s).items():
            if heartbeat.tag != self.replica.log.tag:
                continue
            auditor.hear(rank, heartbeat.progress, now_s)
            if auditor.alarm.epoch != self._epoch:
                self._start_afresh()
            if not self.contacts.takes_part(rank, now_s):
                continue
            taking_part.add(rank)
            if rank in rounds.lost and self._needs_a_newer_base(heartbeat.progress, now_s):
                auditor.due_s = min(auditor.due_s, now_s)
            elif rank in rounds.lost or rank not in self._taking_part:
                rounds.welcome(rank)
        self._taking_part = taking_part

    def _needs_a_newer_base(self, returning: Progress, now_s: float) -> bool:
        """An audit among those who stayed spares the group a wait for the steps since the last one."""
        auditor, step = self.auditor, self.replica.step
        is_old = (
            auditor.base.step + 2 < step and now_s - auditor.based_s > self.context.settings.timeout_s / 2
        )
        return is_old and bool(auditor.sources) and returning.step + 1 < step

    def _keep_up(self, peers: Mapping[int, Progress], now_s: float) -> None:
        """Go back if a source of our state can no longer vouch for it, and forward if others are ahead."""
        replica, auditor, transfer = self.replica, self.auditor, self.transfer
        void = [
            rank
            for rank in auditor.sources
            if rank not in self.rounds.partners
            or (rank in peers and peers[rank].phase in BEHIND and peers[rank].step + 1 < replica.step)
        ]
        if void:
            auditor.fall_back(void, now_s)
            self._start_afresh()
        if replica.fault and (ahead := [rank for rank, peer in peers.items() if peer.step > replica.step]):
            auditor.sound(f"our training diverged, and that of {name_ranks(ahead)} did not", now_s)
            self._start_afresh()
            return
        was_computing = transfer.target is not None
        transfer.poll(peers, self.agreement.hold, now_s)
        if was_computing != (transfer.target is not None):
            if not was_computing:
                self.context.events.append(f"catching up from step {replica.step} to step {transfer.target}")
            self.rounds.restart()

    def _rest(self, peers: Mapping[int, Progress], now_s: float) -> None:
        """No round will carry digests now, so heartbeats do."""
        replica, auditor, rounds = self.replica, self.auditor, self.rounds
        replica.page.clear_pending()
        replica.page.clear_err()
        digests = {
            rank: PeerDigest(peer.digest, bool(peer.unaudited))
            for rank, peer in peers.items()
            if peer.digest and peer.step == replica.step
        }
        if not auditor.compare(digests, now_s):
            self._start_afresh()
        elif auditor.base.step == replica.step or not self._expects_digests(now_s):
            self._checkpoint(True, now_s)
        gone = [rank for rank in auditor.sources if self.contacts.is_gone(rank, now_s)]
        self._must_tick |= rounds.cover(gone)

    def _expects_digests(self, now_s: float) -> bool:
        partners = self.rounds.partners
        return bool(partners) and all(self.contacts.live(rank, now_s) for rank in partners)

    def _checkpoint(self, with_own: bool, now_s: float) -> None:
        """Save the base and, `with_own`, the state that we have reached since."""
        auditor, store, run = self.auditor, self.context.store, self.replica.run
        # The initial state can be drawn again, so it is saved only as the state at which a run rests.
        is_initial = auditor.base.step == self.replica.log.init.step
        snapshots = [] if is_initial else [auditor.base]
        if with_own and (self.replica.step > auditor.base.step or is_initial):
            snapshots.append(auditor.own_state())
        for snapshot in snapshots:
            if self._saved.get(snapshot.is_base) != snapshot.digest:
                self._saved[snapshot.is_base] = snapshot.digest
                self._save_due_s = now_s + self.context.settings.checkpoint_s
                self._own_save_due_s = now_s + auditor.interval_s
                store.checkpoint(run, snapshot)

    def _recover(self, now_s: float) -> None:
        replica, auditor = self.replica, self.auditor
        is_new_run, self._ready_run = replica.run != replica.log.run, -1
        self.activity.forget()
        base, own = read_checkpoints(self.context, replica)
        if replica.step > replica.log.init.step:
            self.context.events.append(f"resuming from the checkpoint of step {replica.step}")
        self._discard_after(replica.step)
        if is_new_run:
            auditor.open_run()
        auditor.adopt(base, now_s, own)
        self._own_save_due_s, self._ready_run = now_s + auditor.interval_s, replica.run
        self._limit = self._reach = self.run_control.limit(0)
        self._start_afresh()

    def _adopt_copy(self, rank: int, snapshot: Snapshot, now_s: float) -> None:
        replica = self.replica
        is_ours = all(log.supports(snapshot.tag, snapshot.step) for log in (self.log, replica.log))
        if is_ours and replica.step < snapshot.step <= self.agreement.hold:
            replica.load(snapshot)
            doubt = f", in which {snapshot.unaudited} are unaudited" if snapshot.unaudited else ""
            self.context.notes.append(f"copied the state of step {snapshot.step} from rank {rank}{doubt}")
            given_up = self.auditor.base.step
            self.auditor.adopt(snapshot, now_s)
            self._discard_after(given_up)
            self._save_due_s = now_s
            self._start_afresh()

    def _discard_after(self, step: int) -> None:
        discard = self.context.store.discard_after
        self.activity.call_once("waiting for the disk", discard, self.replica.run, step)

    def _start_afresh(self) -> None:
        """The state did not reach its step through the last round, or an alarm has voided that round."""
        self._epoch, self.context.news, self._must_tick = self.auditor.alarm.epoch, True, True
        self._saved.clear()
        self.transfer.cancel()
        self.rounds.restart()

    def _follow_log(self, now_s: float) -> None:
        replica, suspect = self.replica, self.auditor.suspect
        if self.log.run != replica.run:
            self.close(now_s)
        log = replica.log
        for entry in self.log.entries[len(log) :]:
            log.append(entry)
            self.context.events.append(_describe(entry))
            self.rounds.counters.inits += entry.op is Op.INIT
        # Within a run, only a peer that was outside an entry's roster can have passed its step.
        if log.supports(replica.tag, suspect.step if suspect else replica.step):
            replica.follow_log()
            self.rounds.follow_log()
        else:
            self._recover(now_s)

    def _announce(self, now_s: float) -> None:
        context, replica, phase = self.context, self.replica, self.phase
        shows_digest = replica.current is not None and phase in _AT_REST
        if (phase, shows_digest) != self._announced:
            if phase is Phase.HALTED:
                context.notes.append(replica.fault)
            elif phase is Phase.FINISHED and phase is not self._announced[0]:
                context.events.append(f"finished at step {replica.step}")
            self._announced, context.news = (phase, shows_digest), True
        self.control.announce(self._progress, now_s)

    def _progress(self) -> Progress:
        replica, auditor, phase = self.replica, self.auditor, self.phase
        return Progress(
            phase=phase,
            step=replica.step,
            frontier=self._frontier(),
            tag=0 if phase is Phase.STARTING else replica.tag,
            digest=replica.current.digest if replica.current and self.is_at_rest else b"",
            alarm=auditor.alarm,
            finding=auditor.finding,
            is_settled=auditor.settled,
            base_step=auditor.base.step,
            unaudited=auditor.base.unaudited,
            has_sources=bool(auditor.sources),
            activity=self.activity.name or "sending its sums" * self.context.is_sending,
            is_stuck=self.activity.is_stuck,
            fault=replica.fault[:2000],
        )


def _describe(entry: Entry) -> str:
    if entry.op is Op.INIT:
        return f"OP_INIT: a run of {entry.shards} shards begins at step {entry.step}"
    if entry.op is Op.SET_LR:
        return f"OP_SET_LR: the rate is {rate_from_bits(entry.rate_bits):.7g} from step {entry.step}"
    return f"the members are now {[rank for rank, identity in enumerate(entry.roster) if identity]}"
