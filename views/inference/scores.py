"""Total an evaluation from its chunks of examples."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Score(NamedTuple):
    summed_loss: float
    #: Only a classifier makes guesses.
    right: int
    guesses: int


def mean_scores(scores: Sequence[Score], terms: int) -> dict[str, float]:
    """The mean of the loss's `terms`, summed exactly, and for a classifier the accuracy."""
    losses, right, guesses = zip(*scores, strict=True)
    accuracy = {"test_accuracy": sum(right) / sum(guesses)} if any(guesses) else {}
    return {"test_loss": math.fsum(losses) / terms} | accuracy
