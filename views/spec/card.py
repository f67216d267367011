"""What, beside its weights, it takes to use a model."""

from dataclasses import dataclass

from mesh.kernels import NUMERICS_VERSION
from mesh.schema import added
from mesh.views.spec.features import Features
from mesh.views.spec.job import ModelSpec, Precision

CARD_VERSION = 2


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
        or (model is not None and (model.loss == "model" or not model.check or model.exact))
    )
    return Card(CARD_VERSION if is_later else 1, NUMERICS_VERSION, model, features, script, precision)
