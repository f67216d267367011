"""Predict from the saved weights of a PyTorch model."""

import logging

from mesh.kernels.core.backend import Array, Backend
from mesh.program import Floats
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.module import UserModule
from mesh.views.pytorch.runtime import Runtime
from mesh.views.spec.features import Features
from mesh.views.spec.fingerprint import changed_sources
from mesh.views.spec.job import ModelSpec
from mesh.views.spec.saved import Origin


class SavedModule:
    def __init__(
        self, spec: ModelSpec, features: Features, weights: dict[str, Array], backend: Backend, origin: Origin
    ) -> None:
        code = Code(origin.job_folder)
        self._user, self._features = UserModule(spec, 0, code, Runtime(backend, 1)), features
        for source in changed_sources(code.digests(), origin.fingerprint):
            logging.getLogger("mesh").warning("%s has changed since the model was trained", source)
        self._user.adopt(weights, strict=True)

    def predict(self, inputs: Array) -> Floats:
        return self._user.predict(inputs, self._features)
