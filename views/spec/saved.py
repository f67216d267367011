"""The files of a saved model: model.json and weights.safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.numpy

from mesh.errors import BadValue
from mesh.kernels import NUMERICS_VERSION
from mesh.kernels.core.backend import Array
from mesh.program import Floats
from mesh.schema import parse, plain
from mesh.views.spec.card import CARD_VERSION, Card

WEIGHTS_FILE = "weights.safetensors"


class Origin(NamedTuple):
    """What the run that trained a PyTorch model recorded, since the files do not hold the model's code."""

    job_folder: Path
    fingerprint: Mapping[str, str]
    collate: str = ""


def model_files(card: Card, weights: dict[str, Floats]) -> dict[str, bytes]:
    return {
        "model.json": json.dumps(plain(card), indent=2).encode() + b"\n",
        WEIGHTS_FILE: weights_file(weights),
    }


def weights_file(weights: dict[str, Floats]) -> bytes:
    """It has no metadata, so that equal weights give equal bytes."""
    return safetensors.numpy.save(weights)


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
            if any(folder.glob("state/*/*"))
            else "give the --out of `mesh run` or `mesh export`"
        )
        raise BadValue(f"{folder} has no model.json: {remedy}") from error
    except (OSError, ValueError, RecursionError, BadValue) as error:
        raise BadValue(f"cannot read {path}: {error}") from error


def read_weights(path: Path) -> dict[str, Array]:
    # Importing this teaches NumPy bfloat16.
    import ml_dtypes  # noqa: F401

    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise BadValue(f"cannot read the weights in {path}: {error}") from error
