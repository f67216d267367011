"""`mesh evaluate DIR`: a stored model's metrics on examples with targets."""

import json
import math
from pathlib import Path
from typing import Any

from mesh.errors import BadValue
from mesh.peers.cli.output import print_fields
from mesh.peers.cli.stored import StoredModel
from mesh.peers.text import printable
from mesh.schema import parse
from mesh.views.programs import StoredJob, evaluate_model
from mesh.views.spec.job import Job

_MOST_SHOWN_CLASSES, _MOST_NAME_CHARACTERS = 30, 16


def evaluate(model: StoredModel, data: Path | None, device: str) -> dict[str, Any]:
    """By default on the job's test set, or else on its validation set."""
    if model.card.model is None:
        raise BadValue(f"only a job file's model can be evaluated, and {model.folder} holds another")
    stored = None
    if history := model.history:
        identity = history.run_identity
        stored = StoredJob(parse(Job, identity.job), Path(identity.job_folder), identity.facts)
    return evaluate_model(model.weights, model.card, stored, data, device)


def print_figures(figures: dict[str, Any], as_json: bool) -> None:
    if as_json:
        # JSON has no NaN.
        print(json.dumps(json.loads(json.dumps(figures), parse_constant=lambda _: None)))
        return
    single = {key: value for key, value in figures.items() if not isinstance(value, list | dict)}
    print_fields(single | {f"target {name}": own for name, own in figures.get("targets", {}).items()}, False)
    names = [printable(name)[:_MOST_NAME_CHARACTERS] for name in figures.get("classes", ())]
    if 0 < len(names) <= _MOST_SHOWN_CLASSES and not math.isnan(figures["accuracy"]):
        rows = [["true \\ predicted", *names]]
        rows += [[name, *map(str, counts)] for name, counts in zip(names, figures["confusion"], strict=True)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        print()
        for name, *cells in rows:
            print(name.ljust(first), *map(str.rjust, cells, widths), sep="  ")
