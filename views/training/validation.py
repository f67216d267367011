"""Validate every so many steps, keep the best weights, and stop early. All of it is part of the state."""

import hashlib
import math
import struct
from collections.abc import Sequence
from typing import Protocol

import safetensors.numpy

from mesh.errors import BadValue
from mesh.limits import NEVER
from mesh.page import ViewPage
from mesh.program import Floats, Piece, Validating, Validation
from mesh.views.inference.metrics import Evaluation, measure
from mesh.views.spec.fingerprint import validation_part
from mesh.views.spec.job import Job
from mesh.views.spec.saved import weights_file
from mesh.views.spec.workload import Serving

BEST = "best"
_RISING = ("accuracy", "auc", "f1")
_MOST_RECORDS = 1 << 14
_RECORD = struct.Struct("<qdd")
#: The best record, the validations since, the number of records, and the bytes of the best weights.
_TRAILER = struct.Struct("<qddqqq")
_NONE = Validation(-1, math.inf, math.inf)


class Validator:
    """A Validating. Every peer evaluates the whole set itself, so its state needs no exchange."""

    def __init__(
        self, job: Job, epoch_steps: int, digest: str, serving: Serving, evaluate: Evaluation
    ) -> None:
        """`evaluate` is of the validation set, which has that digest."""
        self._serving, self._evaluate, self._loss = serving, evaluate, job.model.loss
        self.metric, self._patience = job.validation.metric, job.validation.patience
        self._every = job.validation.every or epoch_steps
        self.fingerprint = validation_part(job.validation, self._every, digest)
        self.reset(0)

    def require_metric(self) -> None:
        """Find out now, and not an epoch into the run, whether the job has its metric."""
        if self.metric != "loss":
            self.score(0)

    def reset(self, first_step: int) -> None:
        self._first_step, self._stale, self.end = first_step, 0, NEVER
        self.history: Sequence[Validation] = ()
        self._keep(None, b"")

    def next_step(self, step: int) -> int:
        return step + self._every - (step - self._first_step) % self._every

    def validate(self, step: int) -> None:
        if self.gains(record := self.score(step)):
            self._keep(record, weights_file(self._serving.weights()))
        self._stale = 0 if self.best is record else self._stale + 1
        self.history = (*self.history[1 - _MOST_RECORDS :], record)
        self._note_end()

    def score(self, step: int) -> Validation:
        """Of the present weights."""
        figures = measure(self._evaluate, self._serving.card.features, self._loss, self.metric == "loss")
        if self.metric not in figures:
            known = [name for name, value in figures.items() if isinstance(value, float)]
            raise BadValue(
                f"validation.metric cannot be {self.metric}: on this validation set, the model has "
                f"{', '.join(known) or 'no figure'}"
            )
        # A NaN's bits depend on the device.
        loss, value = (math.nan if math.isnan(x) else x for x in (figures["loss"], figures[self.metric]))
        return Validation(step, loss, value)

    def gains(self, record: Validation) -> bool:
        if self.best is None:
            return math.isfinite(record.value)
        return record.value > self.best.value if self.metric in _RISING else record.value < self.best.value

    def save(self) -> list[Piece]:
        return [self.best_file, self._tail()]

    def checksum(self) -> bytes:
        return self._best_digest + self._tail()

    def load(self, state: memoryview) -> memoryview:
        step, loss, value, self._stale, records, size = _TRAILER.unpack(state[-_TRAILER.size :])
        middle = len(state) - _TRAILER.size - records * _RECORD.size
        self.history = tuple(map(Validation._make, _RECORD.iter_unpack(state[middle : -_TRAILER.size])))
        self._keep(Validation(step, loss, value) if size else None, bytes(state[middle - size : middle]))
        self._note_end()
        return state[: middle - size]

    def _keep(self, record: Validation | None, weights: bytes) -> None:
        self.best, self.best_file, self._best_digest = record, weights, hashlib.sha256(weights).digest()

    def _note_end(self) -> None:
        self.end = self.history[-1].step if self._patience and self._stale >= self._patience else NEVER

    def _tail(self) -> bytes:
        trailer = _TRAILER.pack(*(self.best or _NONE), self._stale, len(self.history), len(self.best_file))
        return b"".join([*(_RECORD.pack(*record) for record in self.history), trailer])


class KeepingBest:
    """A Serving that is also a Keeping. A last step between two validations may be the best too."""

    kept = (BEST,)

    def __init__(self, serving: Serving, validator: Validator, page: ViewPage) -> None:
        self._serving, self._validator, self._page = serving, validator, page
        self.card, self.predict = serving.card, serving.predict
        self.weights, self.statistics = serving.weights, serving.statistics

    def evaluate(self) -> dict[str, float]:
        best = self._best()
        figures = {"best_step": best.step, "best_validation_loss": best.loss}
        return self._serving.evaluate() | figures | {f"best_validation_{self._validator.metric}": best.value}

    def kept_weights(self, name: str) -> dict[str, Floats]:
        is_kept = self._best() is self._validator.best
        return safetensors.numpy.load(self._validator.best_file) if is_kept else self.weights()

    def _best(self) -> Validation:
        validator, step = self._validator, self._page.step
        is_known = validator.history and validator.history[-1].step == step
        present = validator.history[-1] if is_known else validator.score(step)
        return present if validator.best is None or validator.gains(present) else validator.best


class _Extensible(Protocol):
    page: ViewPage
    serving: Serving | None
    validator: Validating | None
    fingerprint: dict[str, str]


def add_validation(
    program: _Extensible, job: Job, epoch_steps: int, digest: str, evaluate: Evaluation
) -> Validator:
    """`evaluate` is of the validation set, which has that digest."""
    assert program.serving
    program.validator = validator = Validator(job, epoch_steps, digest, program.serving, evaluate)
    program.serving = KeepingBest(program.serving, validator, program.page)
    program.fingerprint |= validator.fingerprint
    return validator
