"""Run a model forward over any number of examples."""

import math
from collections.abc import Iterator

import numpy as np

from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Array, Tier, download
from mesh.program import Floats
from mesh.views.data import Examples
from mesh.views.model import Model
from mesh.views.objective import Objective
from mesh.views.plan import Arena, Plan

_ROWS = 256


class Inference:
    def __init__(self, model: Model, tier: Tier) -> None:
        self._model, self._tier = model, tier
        self._arena = Arena(tier)
        self._cursor = tier.zeros((3,), np.int64)

    def predict(self, weights: Tensor, inputs: Array) -> Floats:
        """One flat row of outputs for each flat row of raw inputs."""
        plan, outputs = self._forward(weights, inputs)
        chunks = [download(self._tier, outputs)[:rows] for _, rows in self._sweep(plan, len(inputs))]
        return np.concatenate(chunks).reshape(len(inputs), -1)

    def evaluate(self, weights: Tensor, examples: Examples, objective: Objective) -> dict[str, float]:
        """The mean loss, summed exactly, and for a classifier the accuracy. Each example counts once."""
        plan, outputs = self._forward(weights, examples.x)
        losses, _ = objective.plan(plan, outputs, self._tier.upload(examples.y), self._cursor)
        count, correct, terms = len(examples.x), 0, []
        for start, rows in self._sweep(plan, count):
            terms += download(self._tier, losses)[:rows].tolist()
            if self._model.features.is_classifier:
                guesses = download(self._tier, outputs)[:rows].argmax(axis=1)
                correct += int((guesses == examples.y[start : start + rows, 0]).sum())
        results = {"test_loss": math.fsum(terms) / (count * objective.terms)}
        return results | {"test_accuracy": correct / count} if self._model.features.is_classifier else results

    def _forward(self, weights: Tensor, inputs: Array) -> tuple[Plan, Tensor]:
        plan = Plan(self._arena, self._model.layout, weights, 1, min(_ROWS, len(inputs)))
        return plan, self._model.forward(plan, self._tier.upload(inputs), self._cursor)[-1]

    def _sweep(self, plan: Plan, count: int) -> Iterator[tuple[int, int]]:
        run = plan.bind()
        for start in range(0, count, plan.rows):
            rows = min(plan.rows, count - start)
            self._tier.write(self._cursor, np.array([0, start, rows], np.int64))
            run()
            yield start, rows
