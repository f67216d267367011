"""What, beside its weights, it takes to use a model."""

from dataclasses import dataclass, replace

from mesh.kernels import NUMERICS_VERSION
from mesh.schema import added, changed_fields
from mesh.views.spec.features import Features
from mesh.views.spec.job import ModelSpec, Precision

CARD_VERSION = 2
_TABLE_KEYS = {"labels", "id", "missing", "decimal", "numbered_columns"}


@dataclass(frozen=True)
class Card:
    version: int
    numerics: int
    #: None for the cubic, and for a script's model.
    model: ModelSpec | None
    features: Features
    #: The name of the script that trained it, if one did.
    script: str = added("")
    precision: Precision = added("fp32")


def card_of(
    model: ModelSpec | None, features: Features, script: str = "", precision: Precision = "fp32"
) -> Card:
    """It has the earliest version that can say it."""
    is_later = (
        bool(script)
        or precision != "fp32"
        or bool(features.encodings)
        or bool(model and (model.loss == "model" or not model.check or model.exact or model.class_weights))
    )
    return Card(CARD_VERSION if is_later else 1, NUMERICS_VERSION, model, features, script, precision)


def earliest(card: Card) -> Card:
    """Without a table's encodings, if they only say how to fill gaps."""
    plain = replace(card.features, encodings=(), decimal=card.features.decimal.replace(".", ""))
    is_needed = changed_fields(plain).keys() & _TABLE_KEYS or any(
        encoding.categories or encoding.offset or encoding.percent for encoding in card.features.encodings
    )
    return card if is_needed else card_of(card.model, plain, card.script, card.precision)
