"""Pause, resume, single tasks and stop: control that changes no bits, and so needs nobody's consent."""

from dataclasses import dataclass
from typing import Literal

from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.exchange.rounds import Rounds
from mesh.limits import MAX_STEP, NEVER, REMEMBERED_MOVES
from mesh.messages import Heartbeat, Move, PausePoint, Progress, Reply
from mesh.page import STEPS_PER_TASK
from mesh.state.replica import Replica


@dataclass
class _Waiter:
    request: str
    kind: Literal["pause", "resume", "task"]
    until: int | None = None
    #: The step at which the request moved the pause point; None until it has.
    first_step: int | None = None
    timeouts: int = 0
    deadline_s: float = 0.0


class RunControl:
    def __init__(self, context: Context, contacts: Contacts, replica: Replica, rounds: Rounds) -> None:
        self._settings, self._storage, self._outbox = context
        self._rank = context.settings.rank
        self._contacts, self._replica, self._rounds = contacts, replica, rounds
        #: The step at which the group's peers exit, once somebody has asked.
        self.stop_at: int | None = None
        self.stopped = False
        self._stop_deadline_s = 0.0
        self._waiters: list[_Waiter] = []
        self._followed = self._point

    @property
    def pause_at(self) -> int | None:
        log, point = self._storage.log, self._point
        if point.run == log.run:
            return point.limit
        return log.init.step if log.run and log.init.paused else None

    @property
    def in_task(self) -> bool:
        return any(waiter.kind == "task" and waiter.first_step is not None for waiter in self._waiters)

    def limit(self, furthest: int) -> int:
        """The step at which to rest. A peer that got past the pause point draws the others after it."""
        stops = [step for step in (self.pause_at, self.stop_at) if step is not None]
        return min(self._replica.end, max(furthest, min(stops, default=NEVER)))

    def pause(self, request: str) -> None:
        self._waiters.append(_Waiter(request, "pause"))

    def resume(self, request: str, until: int | None = None) -> None:
        self._waiters.append(_Waiter(request, "resume", until))

    def task(self, request: str) -> None:
        self._waiters.append(_Waiter(request, "task"))

    def stop(self, request: str, now_s: float) -> None:
        self._plan_stop(self._first_unbegun(now_s), now_s)
        self._outbox.replies.append(Reply(request, {"step": self._replica.step}))

    def hear(self, heartbeat: Heartbeat, now_s: float) -> None:
        ours, theirs = self._point, heartbeat.gate
        if theirs.run == self._storage.log.run and theirs.order > ours.order:
            self._storage.believe(gate=theirs)
        if heartbeat.stop_at is not None:
            self._plan_stop(heartbeat.stop_at, now_s)

    def attend(self, now_s: float) -> None:
        """Move the pause point as requests ask, and answer those that wait for no step."""
        # Just after a start, a pause point that we have not heard of yet could outrank ours.
        if not self._waiters or not self._contacts.has_listened(now_s):
            return
        for waiter in list(self._waiters):
            if waiter.first_step is None:
                self._begin(waiter, now_s)
            if waiter.kind == "resume":
                self._confirm(waiter, now_s)

    def poll(self, limit: int, held: bool, is_audited: bool, now_s: float) -> None:
        """Answer the requests that wait for a step."""
        replica, rounds = self._replica, self._rounds
        rounds.timer.is_patient = self.pause_at is not None
        if self._followed is not self._point:
            self._followed = self._point
            rounds.begin_task(now_s)
        if not self._waiters and self.stop_at is None:
            return
        heard, is_spare = self._contacts.everyone_live(now_s), self._contacts.is_spare(self._rank)
        live = {rank: heartbeat for rank, heartbeat in heard.items() if not self._contacts.is_spare(rank)}
        here = replica.step >= limit or bool(replica.fault) or not replica.run
        everywhere = here and all(heartbeat.progress.step >= replica.step for heartbeat in live.values())
        held |= is_spare
        # Steps may be slow without being stuck: their rounds have their own timeouts.
        is_slow = not (here or held or replica.page.pending) or (
            bool(live) and now_s < self._contacts.patience_s(list(live), now_s)
        )
        for waiter in [w for w in self._waiters if w.kind != "resume" and w.first_step is not None]:
            timed_out = rounds.timer.timeouts > waiter.timeouts
            late = now_s >= waiter.deadline_s and not is_slow
            given_up = late and (here or held) if waiter.kind == "task" else late or replica.page.pending
            if everywhere or timed_out or given_up:
                self._release(waiter, timed_out, now_s)
        if self.stop_at is not None:
            told = all(heartbeat.stop_at is not None for heartbeat in heard.values())
            is_over = (everywhere and is_audited) or bool(replica.page.pending) or is_spare
            self.stopped |= (told and is_over) or (now_s >= self._stop_deadline_s and not is_slow)

    @property
    def _point(self) -> PausePoint:
        return self._storage.hard_state.gate

    def _begin(self, waiter: _Waiter, now_s: float) -> None:
        step = self._replica.step
        waiter.timeouts, waiter.deadline_s = self._rounds.timer.timeouts, now_s + self._settings.timeout_s
        if earlier := next((m for m in self._point.moves if m.request == waiter.request), None):
            waiter.first_step = earlier.step
            return
        limit = waiter.until
        if waiter.kind == "pause":
            limit = min(self._first_unbegun(now_s), NEVER if self.pause_at is None else self.pause_at)
        elif waiter.kind == "task":
            if self.pause_at is None:
                self._reply(waiter, "OP_TASK needs a paused run: use `mesh pause`, or `mesh init --paused`")
                return
            if self.in_task:
                self._reply(waiter, "another OP_TASK is still running")
                return
            # A peer that has restarted may still be on its way back to the group's step.
            step = max([step, *(peer.step for peer in self._peers(now_s) if peer.step > step + 1)])
            limit = min(step + STEPS_PER_TASK, MAX_STEP)
        waiter.first_step = step
        self._move_pause_point(limit, now_s, Move(waiter.request, step))

    def _confirm(self, waiter: _Waiter, now_s: float) -> None:
        """A resume is acknowledged once all who are there have it, and some disk does."""
        live = self._contacts.everyone_live(now_s).values()
        told = [heartbeat for heartbeat in live if heartbeat.gate.order >= self._point.order]
        is_stored = not self._storage.trouble or any(not heartbeat.trouble for heartbeat in told)
        if (is_stored and len(told) == len(live)) or now_s >= waiter.deadline_s:
            lost = f"the run goes on, but a restart would pause it again: {self._storage.trouble}"
            self._reply(waiter, "" if is_stored else lost)

    def _release(self, waiter: _Waiter, timed_out: bool, now_s: float) -> None:
        if waiter.kind == "pause":
            self._reply(waiter)
            return
        assert waiter.first_step is not None
        done = min(max(0, self._replica.step - waiter.first_step), STEPS_PER_TASK)
        if timed_out and self.pause_at is not None:
            self._move_pause_point(self._rounds.frontier, now_s)
            self._followed = self._point
        self._reply(waiter, self._replica.fault, value=done, err=int(timed_out))

    def _reply(self, waiter: _Waiter, error: str = "", **result: int) -> None:
        self._waiters.remove(waiter)
        self._outbox.replies.append(Reply(waiter.request, {"step": self._replica.step, **result}, error))

    def _peers(self, now_s: float) -> list[Progress]:
        live = self._contacts.everyone_live(now_s).values()
        return [
            heartbeat.progress for heartbeat in live if self._storage.log.supports(heartbeat.progress.tag, 0)
        ]

    def _first_unbegun(self, now_s: float) -> int:
        """A step that nobody has begun. Partners can be one ahead of our last published gradients."""
        rounds = self._rounds
        theirs = [peer.frontier for peer in self._peers(now_s)]
        return min(max([rounds.frontier + bool(rounds.assignment.partners), *theirs]), MAX_STEP)

    def _move_pause_point(self, limit: int | None, now_s: float, *moves: Move) -> None:
        point = self._point
        # By the wall clock, so that it also outranks an earlier one on a member that is away.
        version = max(point.version + 1, int((now_s + self._settings.clock_offset_s) * 1000))
        remembered = (*point.moves, *moves)[-REMEMBERED_MOVES:]
        self._storage.believe(
            gate=PausePoint(self._storage.log.run, min(version, MAX_STEP), self._rank, limit, remembered)
        )

    def _plan_stop(self, step: int, now_s: float) -> None:
        if self.stop_at is None:
            self._stop_deadline_s = now_s + self._settings.timeout_s
        if self.stop_at is None or step < self.stop_at:
            self.stop_at, self._outbox.news = step, True
