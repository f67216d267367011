"""Predict from the saved weights of a PyTorch model."""

import logging
from collections.abc import Mapping
from pathlib import Path

from mesh.kernels.core.backend import Array, Backend
from mesh.program import Floats
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.module import UserModule
from mesh.views.pytorch.runtime import Runtime
from mesh.views.spec.features import Features
from mesh.views.spec.job import ModelSpec


def predict_module(
    spec: ModelSpec,
    features: Features,
    job_folder: Path,
    trained_facts: Mapping[str, str],
    weights: dict[str, Floats],
    inputs: Array,
    backend: Backend,
) -> Floats:
    code = Code(job_folder)
    user = UserModule(spec, 0, code, Runtime(backend, 1))
    for source, digest in code.fingerprint().items():
        if trained_facts.get(source, digest) != digest:
            logging.getLogger("mesh").warning("%s has changed since the model was trained", source)
    user.adopt(weights, strict=True)
    return user.predict(inputs, features)
