"""Run a model forward over any number of examples."""

import math
from collections.abc import Iterator

import numpy as np

from mesh.kernels.basic.batches import CURSOR_WORDS
from mesh.kernels.core.backend import Array, Backend, download
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.columns import Batch
from mesh.program import Floats
from mesh.views.engine.plan import Arena, Plan
from mesh.views.engine.tape import Tape
from mesh.views.inference.metrics import Pairs
from mesh.views.inference.scores import Score, mean_scores
from mesh.views.model.model import Model
from mesh.views.model.objective import Objective
from mesh.views.model.resident import ResidentData

_MOST_ROWS, _MOST_ACTIVATIONS = 256, 1 << 24


class Inference:
    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self._backend = model, backend
        self._arena = Arena(backend)
        self._cursor = backend.zeros((CURSOR_WORDS,), np.int64)

    def predict(self, weights: Tensor, inputs: Array) -> Floats:
        """One flat row of outputs for each flat row of raw inputs."""
        tape, outputs = self._forward(weights, self._backend.upload(inputs))
        chunks = [download(self._backend, outputs)[:rows] for _, rows in self._sweep(tape, len(inputs))]
        return np.concatenate(chunks).reshape(len(inputs), -1)

    def evaluate(
        self, weights: Tensor, test: ResidentData, objective: Objective, pairs: Pairs | None = None
    ) -> dict[str, float]:
        """An Evaluation. Each example counts once."""
        tape, outputs = self._forward(weights, test.x)
        losses, scores = tape.plan.keep(objective.plan(tape, outputs, test.y)[0]), []
        for start, rows in self._sweep(tape, test.count):
            loss, hits = math.fsum(download(self._backend, losses)[:rows].ravel().tolist()), np.empty(0, bool)
            if self._model.features.is_classifier:
                guesses = download(self._backend, outputs)[:rows].argmax(axis=-1).reshape(rows, -1)
                hits = guesses == test.targets[start : start + rows]
            if pairs is not None:
                given = download(self._backend, outputs)[:rows].reshape(rows, -1)
                pairs.append((given, test.targets[start : start + rows]))
            scores.append(Score(loss, int(hits.sum()), hits.size))
        return mean_scores(scores, test.count * objective.terms)

    def _forward(self, weights: Tensor, data: Tensor) -> tuple[Tape, Tensor]:
        model = self._model
        rows = max(1, min(_MOST_ROWS, data.shape[0], _MOST_ACTIVATIONS // model.activations))
        tape = model.tape(Plan(self._arena), weights, Batch(self._cursor, 1, rows), training=False)
        return tape, tape.plan.keep(model.forward(tape, model.gather(tape, data)).data)

    def _sweep(self, tape: Tape, count: int) -> Iterator[tuple[int, int]]:
        run = tape.plan.bind()
        for start in range(0, count, tape.examples):
            rows = min(tape.examples, count - start)
            self._backend.write(self._cursor, np.array([0, start, rows, 0], np.int64))
            run()
            yield start, rows
