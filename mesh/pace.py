"""Pause, resume, single tasks and stop: control that changes no bits, and so needs nobody's consent."""

from dataclasses import dataclass

from mesh.contacts import Contacts
from mesh.context import Context
from mesh.errors import Refused
from mesh.limits import MAX_STEP, NEVER
from mesh.messages import Beacon, Gate, Reply
from mesh.page import STEPS_PER_TASK
from mesh.replica import Replica
from mesh.rounds import Rounds


@dataclass(frozen=True)
class _Waiter:
    request: str
    is_task: bool
    first_step: int
    timeouts: int
    deadline_s: float


class Pace:
    def __init__(self, context: Context, contacts: Contacts, replica: Replica, rounds: Rounds) -> None:
        self._context, self._contacts, self._replica, self._rounds = context, contacts, replica, rounds
        #: The step at which the group's daemons exit, once somebody has asked.
        self.stop_at: int | None = None
        self.stopped = False
        self._stop_deadline_s = 0.0
        self._waiters: list[_Waiter] = []

    @property
    def pause_at(self) -> int | None:
        log, gate = self._context.log, self._context.vows.gate
        if gate.run == log.run:
            return gate.limit
        return log.init.step if log.run and log.init.paused else None

    @property
    def in_task(self) -> bool:
        return any(waiter.is_task for waiter in self._waiters)

    def limit(self, furthest: int) -> int:
        """The step at which to rest. A peer that got past the gate draws the others after it."""
        gates = [step for step in (self.pause_at, self.stop_at) if step is not None]
        return min(self._context.log.end, max(furthest, min(gates, default=NEVER)))

    def pause(self, request: str, now_s: float) -> None:
        step = self._first_unbegun(now_s)
        if self.pause_at is None or step < self.pause_at:
            self._set_gate(step, now_s)
        self._await(request, False, now_s)

    def resume(self, request: str, now_s: float, until: int | None = None) -> None:
        self._set_gate(until, now_s)
        self._context.replies.append(Reply(request, {"step": self._replica.step}))

    def task(self, request: str, now_s: float) -> None:
        if self.pause_at is None:
            raise Refused("OP_TASK needs a paused run: use `mesh pause`, or `mesh init --paused`")
        if self.in_task:
            raise Refused("another OP_TASK is still running")
        self._set_gate(min(self._replica.step + STEPS_PER_TASK, MAX_STEP), now_s)
        self._await(request, True, now_s)

    def stop(self, request: str, now_s: float) -> None:
        self._stop_at(self._first_unbegun(now_s), now_s)
        self._context.replies.append(Reply(request, {"step": self._replica.step}))

    def hear(self, beacon: Beacon, now_s: float) -> None:
        if beacon.gate.run == self._context.log.run and beacon.gate.order > self._context.vows.gate.order:
            self._context.believe(gate=beacon.gate)
            self._rounds.begin_task(now_s)
        if beacon.stop_at is not None:
            self._stop_at(beacon.stop_at, now_s)

    def poll(self, limit: int, held: bool, now_s: float) -> None:
        replica, rounds = self._replica, self._rounds
        rounds.patient = self.pause_at is not None
        if not self._waiters and self.stop_at is None:
            return
        live = self._contacts.everyone_live(now_s).values()
        here = replica.step >= limit or bool(replica.fault) or not replica.run
        everywhere = here and all(beacon.step >= replica.step for beacon in live)
        for waiter in list(self._waiters):
            timed_out = rounds.counters.timeouts > waiter.timeouts
            late = now_s >= waiter.deadline_s
            # A task may be slow without being stuck: its rounds have their own timeouts.
            given_up = late and (here or held) if waiter.is_task else late or replica.page.pending
            if everywhere or timed_out or given_up:
                self._release(waiter, timed_out)
        if self.stop_at is not None:
            told = all(beacon.stop_at is not None for beacon in live)
            stuck = bool(replica.page.pending)
            self.stopped = (told and (everywhere or stuck)) or now_s >= self._stop_deadline_s

    def _release(self, waiter: _Waiter, timed_out: bool) -> None:
        replica = self._replica
        self._waiters.remove(waiter)
        result = {"step": replica.step}
        if waiter.is_task:
            result |= {"value": max(0, replica.step - waiter.first_step), "err": int(timed_out)}
            if timed_out and self.pause_at is not None:
                self._publish_gate(self._rounds.frontier)
        error = replica.fault if waiter.is_task else ""
        self._context.replies.append(Reply(waiter.request, result, error))

    def _first_unbegun(self, now_s: float) -> int:
        """A step that nobody has begun. Partners can be one ahead of our last published sums."""
        rounds = self._rounds
        steps = [
            b.frontier for b in self._contacts.everyone_live(now_s).values() if b.tag == self._replica.tag
        ]
        return min(max([rounds.frontier + bool(rounds.partners), *steps]), MAX_STEP)

    def _await(self, request: str, is_task: bool, now_s: float) -> None:
        deadline_s = now_s + self._context.settings.timeout_s
        self._waiters.append(
            _Waiter(request, is_task, self._replica.step, self._rounds.counters.timeouts, deadline_s)
        )

    def _set_gate(self, limit: int | None, now_s: float) -> None:
        self._publish_gate(limit)
        self._rounds.begin_task(now_s)

    def _publish_gate(self, limit: int | None) -> None:
        context = self._context
        context.believe(gate=Gate(context.log.run, context.vows.gate.version + 1, context.rank, limit))

    def _stop_at(self, step: int, now_s: float) -> None:
        if self.stop_at is None:
            self._stop_deadline_s = now_s + self._context.settings.timeout_s
        if self.stop_at is None or step < self.stop_at:
            self.stop_at, self._context.news = step, True
