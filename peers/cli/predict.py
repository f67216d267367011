"""`mesh predict`: run a file of examples through a finished run or a live peer."""

import csv
import json
import sys
from pathlib import Path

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

# What the built-in program predicts from, if no file is given.
_DEFAULT_POINTS = 64


def predict_live(client: Client, path: Path | None) -> tuple[Floats, Features]:
    card = parse(Card, client.describe())
    return client.predict(_inputs(path, card)), card.features


def predict_finished(folder: Path, path: Path | None, device: str) -> tuple[Floats, Features]:
    from mesh.views.programs import load_model
    from mesh.views.spec.saved import Origin, read_card

    card, origin = read_card(folder), None
    inputs = _inputs(path, card)
    if card.model and card.model.torch and (history := read_history(state_folders(folder))):
        origin = Origin(Path(history.run_identity.job_folder), history.run_identity.facts)
    outputs = load_model(folder, card, device, origin).predict(inputs)
    return card.features.in_target_units(outputs), card.features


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
    if path is not None:
        return read_inputs(path, card.features)
    if card.model is not None:
        raise BadValue("give a file of examples to predict from")
    return spread(_DEFAULT_POINTS).reshape(-1, 1)
