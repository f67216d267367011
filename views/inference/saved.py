"""Predict and generate from the saved weights of a model of layers."""

from collections.abc import Iterator, Sequence

from mesh.kernels.core.backend import Array, Backend
from mesh.program import Floats
from mesh.views.inference.forward import Inference
from mesh.views.inference.generation import generate
from mesh.views.inference.sampler import Sampling
from mesh.views.model.model import Model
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
        self._weights = backend.upload(self._model.parameters.flatten(weights))

    def predict(self, inputs: Array) -> Floats:
        return Inference(self._model, self._backend).predict(self._weights, inputs)

    def generate(self, prompt: Sequence[int], settings: Sampling) -> Iterator[list[int]]:
        return generate(self._backend, self._model, self._weights, prompt, settings)
