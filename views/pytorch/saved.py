"""Predict from the saved weights of a PyTorch model."""

from pathlib import Path

from mesh.kernels.tier import Array, Tier
from mesh.program import Floats
from mesh.views.features import Features
from mesh.views.job import ModelSpec
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.module import UserModule
from mesh.views.pytorch.runtime import Runtime


def predict_module(
    spec: ModelSpec,
    features: Features,
    job_folder: Path,
    weights: dict[str, Floats],
    inputs: Array,
    tier: Tier,
) -> Floats:
    user = UserModule(spec, 0, Code(job_folder), Runtime(tier, 1))
    user.adopt(weights, strict=True)
    return user.predict(inputs, features)
