"""Save a model as model.json and weights.safetensors, and predict from those files."""

import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from mesh.errors import BadValue
from mesh.kernels import NUMERICS_VERSION
from mesh.kernels.core.backend import Array, Backend
from mesh.program import Floats
from mesh.schema import parse, plain
from mesh.views.cubic import evaluate_cubic
from mesh.views.inference.forward import Inference
from mesh.views.model.model import Model
from mesh.views.spec.card import CARD_VERSION, Card


def model_files(card: Card, weights: dict[str, Floats]) -> dict[str, bytes]:
    """The weights' file has no metadata, so that equal weights give equal bytes."""
    return {
        "model.json": json.dumps(plain(card), indent=2).encode() + b"\n",
        "weights.safetensors": safetensors.numpy.save(weights),
    }


def read_card(folder: Path) -> Card:
    path = folder / "model.json"
    try:
        fields = json.loads(path.read_bytes())
        for key, ours in (("version", CARD_VERSION), ("numerics", NUMERICS_VERSION)):
            if isinstance(fields, dict) and fields.get(key, ours) not in range(1, ours + 1):
                raise BadValue(f"it has {key} {fields[key]!r}, from a newer lockstep-mesh; upgrade")
        return parse(Card, fields)
    except FileNotFoundError as error:
        remedy = (
            "its run was stopped before its end, and `mesh run` with --steps writes the model of that step"
            if (folder / "state").is_dir()
            else "give the --out of `mesh run` or `mesh export`"
        )
        raise BadValue(f"{folder} has no model.json: {remedy}") from error
    except (OSError, ValueError, RecursionError, BadValue) as error:
        raise BadValue(f"cannot read {path}: {error}") from error


def read_weights(path: Path) -> dict[str, Array]:
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise BadValue(f"cannot read the weights in {path}: {error}") from error


def predict_saved(folder: Path, card: Card, inputs: Array, backend: Backend) -> Floats:
    weights = read_weights(folder / "weights.safetensors")
    if card.model is None:
        if "params" not in weights or weights["params"].shape != (4,):
            raise BadValue(f"the weights in {folder} are not the cubic's")
        return evaluate_cubic(weights["params"], inputs.astype(np.float32))
    model = Model(card.model, card.features)
    return Inference(model, backend).predict(backend.upload(model.parameters.flatten(weights)), inputs)
