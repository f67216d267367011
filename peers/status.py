"""Describe a peer's state for `mesh status` and the monitor."""

import os
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from mesh.limits import NEVER
from mesh.lockstep import Lockstep
from mesh.messages import Phase
from mesh.page import LOSS_RING
from mesh.peers.folder import StateFolder
from mesh.peers.handshake import Handshake

_RATE_WINDOW_S = 2.0
_RESTING = (Phase.STARTING, Phase.IDLE, Phase.PAUSED, Phase.FINISHED, Phase.HALTED)


class Reporter:
    def __init__(
        self, rank: int, endpoints: Sequence[str], folder: StateFolder, handshake: Handshake
    ) -> None:
        self._rank, self._endpoints, self._folder, self._handshake = rank, list(endpoints), folder, handshake
        self.device = self.device_name = ""
        self._phase, self._observed_s, self._training_s = Phase.STARTING, 0.0, 0.0
        self._progress: deque[tuple[float, int]] = deque()
        self._audits: deque[tuple[int, int, str]] = deque(maxlen=8)

    def observe(self, machine: Lockstep, now_s: float) -> None:
        """Call after each tick."""
        if self._phase not in _RESTING:
            self._training_s += now_s - self._observed_s
        self._phase, self._observed_s = machine.phase, now_s
        self._progress.append((now_s, machine.rounds.counters.steps))
        while now_s - self._progress[0][0] > _RATE_WINDOW_S and len(self._progress) > 2:
            self._progress.popleft()
        base = machine.auditor.base
        if (
            machine.replica.run
            and (audit := (machine.log.tags[machine.log.run], base.step, base.digest.hex()))
            not in self._audits
        ):
            self._audits.append(audit)

    def status(self, machine: Lockstep | None, digest: bool, losses: bool, busy: bool) -> dict[str, Any]:
        """With `busy`, another thread is inside a step, so the state is given as of its latest digest."""
        status: dict[str, Any] = {
            "rank": self._rank,
            "pid": os.getpid(),
            "device": self.device,
            "device_name": self.device_name,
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
        now_s, replica, rounds, context = time.monotonic(), machine.replica, machine.rounds, machine.context
        status |= {
            "state": machine.phase.value,
            "counters": asdict(rounds.counters),
            "members": context.members,
        }
        objections = [rank for rank, contact in machine.contacts.all.items() if contact.objection]
        status["trouble"] += filter(None, (replica.fault, context.storage_trouble, self._folder.trouble))
        status["trouble"] += [machine.contacts.describe(rank, now_s) for rank in objections]
        if not replica.run:
            return status
        page, step, since_s = replica.page, replica.step, rounds.waiting_since_s
        if digest:
            snapshot = replica.latest if busy else replica.snapshot()
            step, status["digest"] = snapshot.step, snapshot.digest.hex()
        first = max(machine.log.init.step, replica.step - LOSS_RING)
        recent = [
            _shortest(page.losses[t % LOSS_RING])
            for t in range(first if losses else max(first, step - 1), step)
        ]
        waiting = since_s is not None and machine.phase is not Phase.FINISHED
        run = machine.log.tags[replica.run]
        return status | {
            "step": step,
            "lr": _shortest(page.lr),
            "loss": recent[-1] if recent else None,
            **({"losses": recent} if losses else {}),
            "err": page.err,
            "pending": page.pending,
            "round": page.round,
            "run": f"{run:016x}",
            "shards": replica.shards,
            "end": None if machine.log.end == NEVER else machine.log.end,
            "steps_per_s": self._steps_per_s(),
            "training_s": self._training_s,
            "waiting_on": list(rounds.missing) if waiting else [],
            "waiting_s": now_s - since_s if since_s is not None and waiting else 0.0,
            "covering": sorted(rounds.lost),
            "checkpoint_step": self._folder.saved_step,
            "audits": [[at, value] for its_run, at, value in list(self._audits) if its_run == run],
            "agreed_step": machine.auditor.base.step if machine.auditor.base.agreed else None,
            "repair": machine.auditor.verdict,
        }

    def _steps_per_s(self) -> float:
        if self._phase in _RESTING or len(self._progress) < 2:
            return 0.0
        (first_s, first), (last_s, last) = self._progress[0], self._progress[-1]
        return (last - first) / max(last_s - first_s, 1e-6)


def _shortest(value: Any) -> float:
    """The shortest decimal that reads back as this float32, so that 0.005 prints as 0.005."""
    return float(str(np.float32(value)))
