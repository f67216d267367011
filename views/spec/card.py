"""What, beside its weights, it takes to use a model."""

from dataclasses import dataclass

from mesh.views.spec.features import Features
from mesh.views.spec.job import ModelSpec

CARD_VERSION = 1


@dataclass(frozen=True)
class Card:
    version: int
    numerics: int
    #: None for the cubic.
    model: ModelSpec | None
    features: Features
