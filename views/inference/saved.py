"""Predict and generate from the saved weights of a model of layers."""

from collections.abc import Iterator, Sequence

from mesh.kernels.core.backend import Array, Backend
from mesh.program import Floats
from mesh.views.data.datasets import Data, Examples
from mesh.views.data.text import Stream
from mesh.views.inference.forward import Inference
from mesh.views.inference.generation import generate
from mesh.views.inference.metrics import Pairs
from mesh.views.inference.sampler import Sampling
from mesh.views.model.model import Model
from mesh.views.model.objective import Objective
from mesh.views.model.resident import place
from mesh.views.spec.features import Features
from mesh.views.spec.job import ModelSpec


class SavedNetwork:
    def __init__(
        self,
        spec: ModelSpec,
        features: Features,
        weights: dict[str, Array],
        backend: Backend,
        precision: str = "fp32",
    ) -> None:
        self._model, self._backend = Model(spec, features, precision=precision), backend
        self._weights, self._loss = backend.upload(self._model.parameters.flatten(weights)), spec.loss

    def predict(self, inputs: Array) -> Floats:
        return Inference(self._model, self._backend).predict(self._weights, inputs)

    def evaluate(self, examples: Examples | Stream, pairs: Pairs | None) -> dict[str, float]:
        """With the examples given, an Evaluation."""
        model, objective = self._model, Objective(self._loss, self._model)
        objective.check(Data(model.features, examples, None))
        resident = place(self._backend, examples, model, each_once=True)
        return Inference(model, self._backend).evaluate(self._weights, resident, objective, pairs)

    def generate(self, prompt: Sequence[int], settings: Sampling) -> Iterator[list[int]]:
        return generate(self._backend, self._model, self._weights, prompt, settings)
