"""Turn a peer's status into the fields of `mesh status --json`."""

import math
import os
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from mesh.core import Status
from mesh.messages import Phase
from mesh.peers.net.handshake import Handshake
from mesh.peers.store.folder import StateFolder
from mesh.program import Validating, Validation, validator_of

if TYPE_CHECKING:
    from mesh.views.spec.workload import Workload

_RATE_WINDOW_S = 2.0
# For a rank whose address is not known. Earlier clients dial every one that is listed.
_NOWHERE = "ipc:///nowhere"
_RESTING = (Phase.STARTING, Phase.IDLE, Phase.PAUSED, Phase.FINISHED, Phase.HALTED)


class Reporter:
    def __init__(self, rank: int, ranks: int, folder: StateFolder, handshake: Handshake) -> None:
        self._rank, self._ranks, self._folder, self._handshake = rank, ranks, folder, handshake
        self.program: Workload | None = None
        self._published: dict[str, Any] = {}
        self._phase, self._observed_s, self._training_s = Phase.STARTING, 0.0, 0.0
        self._progress: deque[tuple[float, int]] = deque()
        self._audits: deque[tuple[int, int, str]] = deque(maxlen=8)

    def publish(self) -> Callable[[], dict[str, Any]]:
        """From now on, keep a status that any thread may read."""
        self._published = self.fields(None)
        return lambda: self._published

    def observe(self, status: Status, now_s: float) -> None:
        """Call after each tick."""
        if self._phase not in _RESTING:
            self._training_s += now_s - self._observed_s
        self._phase, self._observed_s = status.phase, now_s
        steps, progress = status.steps, self._progress
        # While a slow step is computed, the speed stays that of the steps before it.
        if not (progress and progress[-1][1] == steps and self._phase is Phase.RUNNING):
            progress.append((now_s, steps))
        while now_s - progress[0][0] > _RATE_WINDOW_S and len(progress) > 2:
            progress.popleft()
        if training := status.training:
            audit = training.run_tag, training.base_step, training.base_digest.hex()
            if training.base_digest and audit not in self._audits:
                self._audits.append(audit)
        if self._published:
            self._published = self.fields(status)

    def fields(self, status: Status | None, digest: bool = False, losses: bool = False) -> dict[str, Any]:
        """With no status, those of a peer that is still loading."""
        ranks = range(max(self._ranks, self._rank + 1, status.ranks if status else 0))
        fields: dict[str, Any] = {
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
            "peers": [self._handshake.directory.endpoint(rank) or _NOWHERE for rank in ranks],
            "trouble": [remote.problem for remote in self._handshake.remotes.values() if remote.problem],
        }
        if status is None:
            return fields
        shared = self._handshake.shared
        fields |= {
            "state": status.phase.value,
            "counters": {"steps": status.steps, "timeouts": status.timeouts, "inits": status.inits},
            "paths": {**status.steps_by_path, "shared_memory": shared.deposits if shared else 0},
            "members": list(status.members),
            "standby": list(status.spares),
            **({"nccl": status.linking.value} if status.linking else {}),
            "activity": status.activity,
            "stuck": status.is_stuck,
            "trouble": [*fields["trouble"], *status.troubles, *filter(None, [self._folder.trouble])],
        }
        if status.run and self.program and self.program.job:
            fields["caution"] = self.program.job.caution(status.run_steps)
        if (training := status.training) is None:
            return fields
        if (validator := validator_of(self.program)) and (history := validator.history):
            fields["validation"] = _validation_fields(validator, history[-1])
        recent, unaudited = [_shortest(loss) for loss in training.losses], training.unaudited
        return fields | {
            "step": training.step,
            "lr": _shortest(training.rate),
            "loss": recent[-1] if recent else None,
            **({"losses": recent} if losses else {}),
            "digest": training.digest.hex() if digest and training.digest else None,
            "err": training.err,
            "pending": training.pending,
            "round": training.round,
            "run": f"{training.run_tag:016x}",
            "shards": training.shards,
            "end": training.end,
            "steps_per_s": self._steps_per_s(),
            "training_s": self._training_s,
            "waiting_on": training.wait.ranks,
            "waiting_for": training.wait.cause,
            "waiting_s": training.waiting_s,
            "covering": training.covering,
            "shares": [end - first for rank in ranks for first, end in [training.spans.get(rank, (0, 0))]],
            "step_time": training.step_time._asdict(),
            "checkpoint_step": self._folder.saved_step,
            "audits": [[step, value] for tag, step, value in self._audits if tag == training.run_tag],
            "agreed_step": training.agreed_step,
            "unaudited": unaudited and [unaudited.first, unaudited.end],
            "repair": training.repair,
        }

    def _steps_per_s(self) -> float:
        if self._phase in _RESTING or len(self._progress) < 2:
            return 0.0
        (first_s, first), (last_s, last) = self._progress[0], self._progress[-1]
        return (last - first) / max(last_s - first_s, 1e-6)


def _validation_fields(validator: Validating, latest: Validation) -> dict[str, Any]:
    loss, value = (number if math.isfinite(number) else None for number in (latest.loss, latest.value))
    best = validator.best
    return {
        "metric": validator.metric,
        "step": latest.step,
        "loss": loss,
        "value": value,
        "best_step": best and best.step,
        "best": best and best.value,
        "stopped": validator.end == latest.step,
    }


def _shortest(value: Any) -> float:
    """The shortest decimal that reads back as this float32, so that 0.005 prints as 0.005."""
    return float(str(np.float32(value)))
