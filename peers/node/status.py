"""Describe a peer's state for `mesh status` and the monitor."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from mesh.core.lockstep import Lockstep
from mesh.core.waits import present_wait
from mesh.limits import NEVER
from mesh.messages import Phase
from mesh.page import LOSS_RING
from mesh.peers.net.handshake import Handshake
from mesh.peers.store.folder import StateFolder

if TYPE_CHECKING:
    from mesh.views.spec.workload import Workload

_RATE_WINDOW_S = 2.0
_RESTING = (Phase.STARTING, Phase.IDLE, Phase.PAUSED, Phase.FINISHED, Phase.HALTED)


class Reporter:
    def __init__(
        self, rank: int, endpoints: Sequence[str], folder: StateFolder, handshake: Handshake
    ) -> None:
        self._rank, self._endpoints, self._folder, self._handshake = rank, list(endpoints), folder, handshake
        self.program: Workload | None = None
        self._published: dict[str, Any] = {}
        self._phase, self._observed_s, self._training_s = Phase.STARTING, 0.0, 0.0
        self._progress: deque[tuple[float, int]] = deque()
        self._audits: deque[tuple[int, int, str]] = deque(maxlen=8)

    def publish(self) -> Callable[[], dict[str, Any]]:
        """From now on, keep a status that any thread may read."""
        self._published = self.status(None)
        return lambda: self._published

    def observe(self, machine: Lockstep, now_s: float) -> None:
        """Call after each tick."""
        if self._phase not in _RESTING:
            self._training_s += now_s - self._observed_s
        self._phase, self._observed_s = machine.phase, now_s
        steps, progress = machine.rounds.counters.steps, self._progress
        # While a slow step is computed, the speed stays that of the steps before it.
        if not (progress and progress[-1][1] == steps and self._phase is Phase.RUNNING):
            progress.append((now_s, steps))
        while now_s - progress[0][0] > _RATE_WINDOW_S and len(progress) > 2:
            progress.popleft()
        base = machine.auditor.base
        if machine.replica.run and self._phase is not Phase.STARTING:
            audit = machine.log.tags[machine.log.run], base.step, base.digest.hex()
            if audit not in self._audits:
                self._audits.append(audit)
        if self._published:
            self._published = self.status(machine)

    def status(
        self, machine: Lockstep | None, digest: bool = False, losses: bool = False, now_s: float | None = None
    ) -> dict[str, Any]:
        """Its step, loss and digest are those of one state. The digest is given only if it has been taken."""
        status: dict[str, Any] = {
            "rank": self._rank,
            "pid": os.getpid(),
            "device": self.program.backend.name if self.program else "",
            "device_name": self.program.backend.description if self.program else "",
            "state": Phase.STARTING.value,
            "step": 0,
            "lr": None,
            "loss": None,
            "digest": None,
            "err": 0,
            "pending": 0,
            "round": 0,
            "counters": {"steps": 0, "timeouts": 0, "inits": 0},
            "peers": self._endpoints,
            "trouble": [seat.problem for seat in self._handshake.seats.values() if seat.problem],
        }
        if machine is None:
            return status
        now_s, activity = time.monotonic() if now_s is None else now_s, machine.activity
        replica, rounds, context, auditor = machine.replica, machine.rounds, machine.context, machine.auditor
        status |= {
            "state": machine.phase.value,
            "counters": asdict(rounds.counters),
            "members": context.members,
            "activity": activity.name and f"{activity.name}, for {activity.elapsed_s:.0f} s",
            "stuck": activity.is_stuck,
        }
        objections = [rank for rank, contact in machine.contacts.all.items() if contact.objection]
        status["trouble"] += filter(None, (replica.fault, context.storage_trouble, self._folder.trouble))
        status["trouble"] += [machine.contacts.describe(rank, now_s) for rank in objections]
        status["trouble"] += [f"this peer is stuck {status['activity']}"] * activity.is_stuck
        if machine.log.run and self.program and self.program.job:
            status["caution"] = self.program.job.caution(machine.log.steps)
        if not replica.run or machine.phase is Phase.STARTING:
            return status
        page, base, wait = replica.page, auditor.base, present_wait(machine, now_s)
        if wait.is_trouble:
            status["trouble"].append(f"this peer waits for {wait.cause}")
        recent = [_shortest(loss) for loss in replica.losses(LOSS_RING if losses else 1)]
        run, since_s, unaudited = machine.log.tags[replica.run], rounds.waiting_since_s, auditor.unaudited
        return status | {
            "step": replica.step,
            "lr": _shortest(page.lr),
            "loss": recent[-1] if recent else None,
            **({"losses": recent} if losses else {}),
            "digest": replica.current.digest.hex() if digest and replica.current else None,
            "err": page.err,
            "pending": page.pending,
            "round": page.round,
            "run": f"{run:016x}",
            "shards": replica.shards,
            "end": None if machine.log.end == NEVER else machine.log.end,
            "steps_per_s": self._steps_per_s(),
            "training_s": self._training_s,
            "waiting_on": wait.ranks,
            "waiting_for": wait.cause,
            "waiting_s": max(0.0, now_s - since_s) if since_s is not None and wait.ranks else 0.0,
            "covering": sorted(rounds.lost),
            "checkpoint_step": self._folder.saved_step,
            "audits": [[at, value] for its_run, at, value in self._audits if its_run == run],
            "agreed_step": None if base.unaudited and base.unaudited.end >= base.step else base.step,
            "unaudited": unaudited and [unaudited.first, unaudited.end],
            "repair": auditor.verdict,
        }

    def _steps_per_s(self) -> float:
        if self._phase in _RESTING or len(self._progress) < 2:
            return 0.0
        (first_s, first), (last_s, last) = self._progress[0], self._progress[-1]
        return (last - first) / max(last_s - first_s, 1e-6)


def _shortest(value: Any) -> float:
    """The shortest decimal that reads back as this float32, so that 0.005 prints as 0.005."""
    return float(str(np.float32(value)))
