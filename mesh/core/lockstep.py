"""The state machine's one door. It has no sockets, clocks or threads."""

import random
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

from mesh.carrier import Carrier
from mesh.control.context import Context, Settings
from mesh.control.outbox import Outbox, Port
from mesh.control.storage import StableStorage, Store
from mesh.core.departure import Departure
from mesh.core.losses import Losses, LossFeed
from mesh.core.parts import Parts
from mesh.core.position import AT_REST, Position
from mesh.core.recovery import Recovery
from mesh.core.standby import Standby
from mesh.core.status import Status, describe
from mesh.errors import OutOfStep, Refused, name_ranks
from mesh.exchange.fused import FusedSteps
from mesh.limits import NEVER, UNMEASURED_TIMEOUTS
from mesh.log import Entry
from mesh.messages import (
    Chunk,
    Gradients,
    Heartbeat,
    PeerMessage,
    Phase,
    Reply,
    Total,
    WantGradients,
    WantState,
)
from mesh.ops import Op
from mesh.program import Program
from mesh.state.activity import Activity, Lock
from mesh.state.replica import HASHING

T = TypeVar("T")

_OUT_OF_ROUNDS = (Phase.COPYING, Phase.CATCHING_UP, Phase.STANDBY)
_AT_A_STANDSTILL = (*AT_REST, Phase.WAITING, Phase.HOLDING, Phase.HALTED)


class Output(NamedTuple):
    replies: list[Reply]
    #: Lines for the log. Events are routine, and warnings tell of faults and their repair.
    events: list[str]
    warnings: list[str]
    losses: list[Losses]
    #: The replica's, by now. Run 0 is none.
    run: int
    step: int


class Lockstep:
    """Events go in. Messages leave through the port, writes through the store, and the rest through `drain`.

    The caller passes on messages and requests, calls `work` for as long as that returns True, and calls
    `tick` regularly. It must deliver a rank's heartbeats from one process at a time, calling `connect` when
    that process changes. Within that, messages may be lost, repeated, delayed and reordered.
    """

    def __init__(
        self,
        settings: Settings,
        program: Program,
        store: Store,
        port: Port,
        rng: random.Random,
        now_s: float,
        fused: FusedSteps | None = None,
        lock: Lock | None = None,
        carrier: Carrier | None = None,
    ) -> None:
        """The caller holds `lock`, which is released during each long call."""
        self._port, self._outbox = port, Outbox(port)
        context = Context(settings, StableStorage(store, settings.peers, self._outbox), self._outbox)
        activity = Activity(settings.timeout_s, lock)
        self._parts = parts = Parts(context, program, activity, fused, carrier, rng, now_s)
        self._log, self._replica, self._auditor = parts.log, parts.replica, parts.auditor
        self._rounds = parts.rounds
        self._recovery, self._feed = Recovery(parts), LossFeed(parts.replica)
        self._standby, self._departure = Standby(parts), Departure(parts)
        self._losses: list[Losses] = []
        self._position = Position(parts, self._recovery)
        if self._log.run:
            self._recovery.restore(now_s)
            self._position.note_restore()

    @property
    def phase(self) -> Phase:
        return self._position.phase

    @property
    def leads(self) -> bool:
        return self._position.leads

    @property
    def is_intact(self) -> bool:
        """Whether the program holds a whole state, and not that of a step that has begun."""
        return self._replica.is_intact

    @property
    def awaited(self) -> Sequence[int] | None:
        """While the open round waits, the ranks of which a message may complete it."""
        return self._rounds.assignment.partners if self._rounds.missing else None

    @property
    def awaits_carrier(self) -> bool:
        """Whether the open round may be completed without any message."""
        return bool(self._rounds.missing and self._rounds.carried and self._rounds.carried.is_under_way)

    @property
    def has_news(self) -> bool:
        """Whether the others should hear from us, and so a tick should come, at once."""
        return self._outbox.news

    @property
    def tick_interval_s(self) -> float:
        """The longest time between two ticks."""
        return self._parts.heartbeats.interval_s

    def status(self, now_s: float, losses: int = 1) -> Status:
        return describe(
            self._parts, self.phase, self._position.is_at_rest, self._recovery.inits, losses, now_s
        )

    def drain(self) -> Output | None:
        outbox = self._outbox
        if not (self._losses or outbox.replies or outbox.events or outbox.warnings):
            return None
        lists = outbox.replies, outbox.events, outbox.warnings, self._losses
        outbox.replies, outbox.events, outbox.warnings, self._losses = [], [], [], []
        return Output(*lists, self._replica.run, self._replica.step)

    # What comes from other peers.

    def connect(self, rank: int) -> None:
        """A new process speaks for `rank`."""
        self._parts.contacts.connect(rank)
        self._recovery.connect(rank)
        if self._rounds.carried:
            self._rounds.carried.note_restart(rank)

    def relocate(self, rank: int, endpoint: str) -> None:
        """A process that is not where we dial its rank has said where it is."""
        self._parts.heartbeats.book.relocate(rank, endpoint)

    def note_loading(self, rank: int, now_s: float) -> None:
        """The process at `rank` is there, and still loads its job."""
        self._parts.contacts.meet(rank)
        self._parts.contacts.all[rank].loading_s = now_s

    def receive(self, rank: int, message: PeerMessage, now_s: float) -> None:
        """Take a message, or raise BadMessage. After any but Gradients or a Total, `tick` before `work`."""
        parts = self._parts
        if type(message) is Heartbeat:
            if parts.heartbeats.hear(rank, message, now_s) and message.tag == self._log.tag:
                parts.run_control.hear(message, now_s)
        elif self._auditor.suspect or not self._replica.run or parts.contacts.all[rank].objection:
            return
        elif type(message) is Gradients:
            self._rounds.take(rank, message)
        elif type(message) is Total:
            parts.follower.take(rank, message)
        elif type(message) is WantGradients:
            self._rounds.serve(rank, message)
        elif type(message) is WantState:
            parts.transfer.serve(rank, message, now_s)
        elif type(message) is Chunk and (snapshot := parts.transfer.take(rank, message, now_s)):
            self._recovery.adopt_copy(rank, snapshot, now_s)
            self._standby.note_copy(now_s)

    # What comes from clients. A request's reply comes through `drain`, under the request's id.

    def submit(self, entry: Entry, now_s: float, pinned: bool = False, evict: Collection[int] = ()) -> None:
        """Ask for an entry of the control log. With `pinned`, its step is final."""
        parts = self._parts
        if entry.op is not Op.INIT:
            self.require_run(now_s)
        for rank in evict:
            if rank == parts.settings.rank:
                raise Refused(f"rank {rank} cannot evict itself; send this to a member that stays")
            repeated = rank < len(self._log.roster) and self._log.index_of(entry.request) is not None
            if rank not in parts.storage.members and not repeated:
                raise Refused(f"rank {rank} is not a member")
        parts.agreement.submit(entry, now_s, pinned, evict)

    def leave(self, request: str, now_s: float) -> None:
        self.require_run(now_s)
        self._departure.ask(request, now_s)

    def pause(self, request: str) -> None:
        self._parts.run_control.pause(request)

    def resume(self, request: str, until: int | None = None) -> None:
        if self.phase is Phase.HALTED:
            raise Refused(self._replica.fault)
        if self.phase is Phase.FINISHED:
            raise Refused(f"the run has finished at step {self._replica.step}; `mesh init` begins another")
        self._parts.run_control.resume(request, until)

    def task(self, request: str) -> None:
        self._parts.run_control.task(request)

    def stop(self, request: str, now_s: float) -> None:
        self._parts.run_control.stop(request, now_s)

    def require_run(self, now_s: float) -> None:
        if self._log.run:
            return
        contacts = self._parts.contacts
        live = contacts.everyone_live(now_s)
        if unheard := [rank for rank in contacts.all if rank not in live or live[rank].length]:
            raise Refused(f"this peer has no run, and has yet to learn whether {name_ranks(unheard)} has one")
        raise Refused("the group has no run yet: send OP_INIT first, with `mesh init`")

    def take_digest(self) -> bytes:
        """Of the present state, which must be intact. It stays in the status until the next step."""
        if digest := (snapshot := self._replica.snapshot()).known_digest or self.call(
            HASHING, snapshot.wait_for_digest
        ):
            return digest
        again = self._replica.snapshot()
        return self.call(HASHING, lambda: again.digest)

    def call(self, activity: str, function: Callable[[], T]) -> T:
        """Run a long call of the caller's, such as an evaluation, with the lock released."""
        return self._parts.activity.call_once(activity, function)

    def release(self, activity: str) -> None:
        """As `call`, for all that the caller does until `acquire`."""
        self._parts.activity.begin(activity)

    def acquire(self) -> None:
        self._parts.activity.end()

    # What time brings.

    def work(self, now_s: float) -> bool:
        """Compute a little. Return False if that takes a message or a tick."""
        replica = self._replica
        self._rounds.meter.lap(now_s)
        if self._recovery.needs_tick:
            self.tick(now_s)
            return True
        if (replica.step >= self._position.reach or replica.fault) and not self._auditor.suspect:
            return False
        moved = self._compute(now_s)
        self._rounds.answer_early_requests()
        if not replica.has_fixed_size and replica.early_end != NEVER:
            self._recovery.needs_tick |= moved
        if self._feed.is_due:
            self._losses += self._feed.take()
        return moved

    def tick(self, now_s: float) -> None:
        """Do everything that is not a round."""
        parts, replica, auditor, recovery = self._parts, self._replica, self._auditor, self._recovery
        position, recovery.needs_tick = self._position, False
        self._losses += self._feed.take()
        self._poll_control(now_s)
        if fault := parts.contacts.fault_with(OutOfStep.WORDS):
            raise OutOfStep(fault)
        while len(replica.log) < len(self._log):
            if self._log.run != replica.run:
                self.close(now_s)
            if recovery.follow_log(now_s):
                position.note_restore()
        parts.run_control.attend(now_s)
        if replica.run and not parts.heartbeats.evicted:
            recovery.listen(now_s)
        peers = parts.contacts.comparable(replica.log, recovery.epoch, now_s)
        is_active = replica.run and not (auditor.suspect or auditor.is_halted or parts.heartbeats.evicted)
        if replica.run:
            self._rounds.review(bool(is_active) and position.phase not in _OUT_OF_ROUNDS, now_s)
        if is_active:
            recovery.keep_up(peers, now_s)
            parts.transfer.tend(now_s)
        if is_active and not (auditor.suspect or replica.fault):
            self._standby.poll(peers, now_s)
            if parts.contacts.own.is_spare == (parts.settings.rank in self._rounds.assignment.spans):
                self._rounds.review(False, now_s)
        # A stepwise program cannot rest inside a step, so one that has begun counts as taken.
        steps = (peer.frontier if replica.stepwise else peer.step for peer in peers.values())
        position.set_limits(max([(replica.step + 1) * replica.is_in_step, *steps]))
        if position.is_at_rest:
            recovery.rest(peers, now_s)
        auditor.judge(now_s)
        if is_active and not auditor.suspect:
            parts.checkpointer.poll(not self._rounds.assignment.partners, now_s)
        parts.run_control.poll(position.limit, replica.step >= position.reach, not auditor.sources, now_s)
        position.announce(now_s)

    def attend(self, now_s: float) -> None:
        """`tick`, for another thread, while the lock is released.

        That thread may also deliver heartbeats and requests, and use `connect`, `status` and `drain`.
        """
        self._recovery.needs_tick = True
        self._parts.activity.observe(now_s)
        if self._rounds.carried:
            self._rounds.carried.watch(now_s)
        self._poll_control(now_s)
        if self._recovery.run == self._log.run:
            self._parts.run_control.attend(now_s)
        self._position.announce(now_s)

    def halt(self, fault: str) -> None:
        """After an exception, have the heartbeats of `attend` give its cause."""
        self._replica.fault = fault

    def close(self, now_s: float) -> None:
        """Begin the checkpoint of an orderly exit."""
        self._losses += self._feed.take()
        if self._replica.run and not self._parts.heartbeats.evicted:
            self._parts.checkpointer.save(not self._auditor.suspect, now_s)

    def _compute(self, now_s: float) -> bool:
        replica, auditor, rounds, recovery = self._replica, self._auditor, self._rounds, self._recovery
        if auditor.suspect:
            auditor.replay()
            return True
        own, follower = self._parts.contacts.own, self._parts.follower
        if own.follows and follower.can_advance:
            rounds.skip()
            follower.advance()
            recovery.needs_tick |= not follower.can_advance
            return True
        if own.is_spare:
            return self._standby.probe(self._position.reach)
        if (target := self._parts.transfer.target) is not None:
            replica.run_alone(min(target, self._position.reach))
            recovery.needs_tick |= replica.step >= target
            return True
        serial = replica.serial
        moved = rounds.work(self._position.reach, now_s)
        if (
            own.follows
            and replica.serial > serial
            and (rounds.is_counted_on or not rounds.assignment.partners)
        ):
            self._standby.note_round()
        if auditor.alarm.epoch != recovery.epoch:
            recovery.start_afresh()
        elif rounds.lost and not rounds.lost.isdisjoint(auditor.sources):
            recovery.needs_tick = True
        return moved

    def _poll_control(self, now_s: float) -> None:
        parts, backlog = self._parts, self._port.backlog()
        stuck_s = now_s - UNMEASURED_TIMEOUTS * parts.settings.timeout_s
        self._outbox.is_sending = self.awaits_carrier or any(
            since_s > stuck_s and parts.contacts.takes_part(rank, now_s) for rank, since_s in backlog.items()
        )
        parts.heartbeats.poll(now_s, self._position.frontier, (phase := self.phase) in AT_REST)
        self._departure.poll(phase not in _AT_A_STANDSTILL, now_s)
