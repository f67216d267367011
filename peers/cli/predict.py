"""`mesh predict`: run a file of examples through a finished run or a live peer."""

import csv
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array
from mesh.peers.client import Client
from mesh.peers.store.history import read_history
from mesh.peers.store.outdir import state_folders
from mesh.peers.text import cell
from mesh.program import Floats
from mesh.schema import parse
from mesh.views.data.inputs import read_inputs
from mesh.views.spec.card import Card
from mesh.views.spec.features import Features, spread
from mesh.views.spec.job import names_function

if TYPE_CHECKING:
    from mesh.views.pytorch.job.saved import SavedModule

# What the built-in program predicts from, if no file is given.
_DEFAULT_POINTS = 64


def predict_live(client: Client, path: Path | None) -> tuple[dict[str, Floats], Features]:
    card = parse(Card, client.describe())
    return {"outputs": client.predict(_inputs(path, card))}, card.features


def predict_finished(folder: Path, path: Path | None, device: str) -> tuple[dict[str, Floats], Features]:
    """The outputs by name."""
    from mesh.views.programs import load_model
    from mesh.views.spec.saved import WEIGHTS_FILE, read_card

    card = read_card(folder)
    is_read_by_pytorch = card.features.inputs == "compound" or names_function(str(path))
    inputs = path if path and card.model and card.model.torch and is_read_by_pytorch else _inputs(path, card)
    if isinstance(inputs, Path) and card.features.inputs == "file":
        raise BadValue(
            "this model was trained on a file, which the job may have scaled; give a file here too"
        )
    if card.model and card.model.torch:
        outputs = saved_module(folder, card, folder / WEIGHTS_FILE, device).outputs(inputs)
    else:
        assert not isinstance(inputs, Path)
        outputs = {"outputs": load_model(folder, card, device).predict(inputs)}
    if card.features.target_mean:
        outputs = {"outputs": card.features.in_target_units(next(iter(outputs.values())))}
    return outputs, card.features


def saved_module(folder: Path, card: Card, weights: Path, device: str) -> "SavedModule":
    """The run in `folder` says where the code of its PyTorch model is."""
    from mesh.views.pytorch.job.saved import SavedModule
    from mesh.views.spec.saved import Origin, read_weights

    assert card.model
    if (history := read_history([folder, *state_folders(folder)])) is None:
        raise BadValue(f"{folder} does not say where {card.model.torch} is; use load_state_dict, or --to")
    identity = history.run_identity
    origin = Origin(Path(identity.job_folder), identity.facts, identity.facts.get("data.collate", ""))
    return SavedModule(card.model, card.features, read_weights(weights), device, origin, card.precision)


def print_predictions(outputs: Floats, features: Features, as_json: bool) -> None:
    """A line an example: a classifier's class, or else the outputs, which read back as the same float32."""
    classes = [features.classes[i] if features.classes else i for i in outputs.argmax(axis=1).tolist()]
    if as_json:
        numbers = [[float(str(value)) if np.isfinite(value) else None for value in row] for row in outputs]
        print(json.dumps({"outputs": numbers} | ({"classes": classes} if features.is_classifier else {})))
    else:
        rows = ([cell(str(name))] for name in classes) if features.is_classifier else outputs
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(str, row) for row in rows)


def _inputs(path: Path | None, card: Card) -> Array:
    if card.script:
        raise BadValue(f"only {card.script} knows how to run its model; load the weights there")
    if path is not None and card.features.inputs == "compound":
        raise BadValue("this model takes several inputs, which a live peer does not; use `mesh predict DIR`")
    if path is not None:
        return read_inputs(path, card.features)
    if card.model is not None:
        raise BadValue("give a file of examples to predict from")
    return spread(_DEFAULT_POINTS).reshape(-1, 1)
