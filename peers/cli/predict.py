"""`mesh predict`: run a file of examples through a stored run or a live peer."""

import csv
import io
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array
from mesh.peers.cli.stored import StoredModel
from mesh.peers.client import Client
from mesh.peers.files import write_atomically
from mesh.peers.text import cell
from mesh.program import Floats
from mesh.schema import parse
from mesh.views.data.inputs import inputs_of, open_source
from mesh.views.data.source import Source
from mesh.views.inference.metrics import class_names, probabilities
from mesh.views.spec.card import Card
from mesh.views.spec.features import flat_outputs, spread
from mesh.views.spec.job import names_function

# What the built-in program predicts from, if no file is given.
_DEFAULT_POINTS = 64


class Predictions(NamedTuple):
    #: By name.
    outputs: dict[str, Floats]
    card: Card
    source: Source | None

    @property
    def flat(self) -> Floats:
        return flat_outputs(self.outputs, self.card.features)


def predict_live(client: Client, path: Path | None) -> Predictions:
    card = parse(Card, client.describe(whole=True))
    inputs, source = _inputs(path, card)
    return Predictions({"outputs": client.predict(inputs)}, card, source)


def predict_stored(model: StoredModel, path: Path | None, device: str) -> Predictions:
    from mesh.views.programs import load_model

    card, is_pytorch = model.card, model.card.model and model.card.model.torch
    if path and is_pytorch and (card.features.inputs == "compound" or names_function(str(path))):
        if card.features.inputs == "file":
            raise BadValue(
                "this model was trained on a file, which the job may have scaled; give a file here too"
            )
        return Predictions(model.module(device).outputs(path), card, None)
    inputs, source = _inputs(path, card)
    if is_pytorch:
        outputs = model.module(device).outputs(inputs)
    else:
        outputs = {"outputs": load_model(model.weights, card, device).predict(inputs)}
    if card.features.target_mean:
        outputs = {"outputs": card.features.in_target_units(next(iter(outputs.values())))}
    return Predictions(outputs, card, source)


def print_predictions(predictions: Predictions, as_json: bool) -> None:
    """A line an example: a classifier's class, or else the outputs, which read back as the same float32."""
    outputs, features = predictions.flat, predictions.card.features
    classes = [features.classes[i] if features.classes else i for i in outputs.argmax(axis=1).tolist()]
    if as_json:
        numbers = [[float(str(value)) if np.isfinite(value) else None for value in row] for row in outputs]
        print(json.dumps({"outputs": numbers} | ({"classes": classes} if features.is_classifier else {})))
    else:
        rows = ([cell(str(name))] for name in classes) if features.is_classifier else outputs
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(str, row) for row in rows)


def write_table(predictions: Predictions, path: Path, with_probabilities: bool) -> None:
    """The ids, the prediction, and each class's probability. Several targets have a prediction each."""
    outputs, (_, card, source) = predictions.flat, predictions
    if card.features.tokens != "none":
        raise BadValue("a language model's outputs do not make a table; use mesh generate, or an .npy file")
    ids = source.ids(card.features) if source else None
    columns = [(ids[0], list(map(cell, ids[1])))] if ids else []
    chances = probabilities(outputs, card.features, card.model.loss if card.model else "")
    if chances is not None:
        names = class_names(card.features, chances.shape[1])
        # An empty cell, and not a guess, where the outputs are not finite.
        texts, is_finite = np.array([*map(cell, names), ""], object), np.isfinite(chances).all(axis=1)
        columns.append(("prediction", texts[np.where(is_finite, chances.argmax(axis=1), -1)].tolist()))
        columns += zip(names, chances.T.tolist(), strict=True) if with_probabilities else ()
    elif with_probabilities:
        raise BadValue("--probabilities is for a model that chooses one class; this one gives numbers")
    else:
        suffixes = card.features.labels or range(outputs.shape[1])
        titles = ["prediction"] if outputs.shape[1] == 1 else [f"prediction_{suffix}" for suffix in suffixes]
        columns += zip(titles, outputs.T.astype(str).tolist(), strict=True)
    writer = csv.writer(text := io.StringIO(), "excel-tab" if path.suffix.lower() == ".tsv" else "excel")
    writer.writerow(cell(title) for title, _ in columns)
    writer.writerows(zip(*(cells for _, cells in columns), strict=True))
    write_atomically(path, text.getvalue().encode())


def _inputs(path: Path | None, card: Card) -> tuple[Array, Source | None]:
    if card.script:
        raise BadValue(f"only {card.script} knows how to run its model; load the weights there")
    if path is not None and card.features.inputs == "compound":
        raise BadValue("this model takes several inputs, which a live peer does not; use `mesh predict DIR`")
    if path is not None:
        source = open_source(path, "predict", card.features)
        return inputs_of(source, card.features, np.arange(source.count)), source
    if card.model is not None:
        raise BadValue("give a file of examples to predict from")
    return spread(_DEFAULT_POINTS).reshape(-1, 1), None
