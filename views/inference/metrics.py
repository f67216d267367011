"""Probabilities and metrics, as scikit-learn defines them. They have the same bits on every machine."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mesh.kernels.core.backend import Array
from mesh.views.spec.features import Features

#: Gets an evaluation's flat outputs and their targets, some rows at a time.
Pairs = list[tuple[Array, Array]]
#: Gives `test_loss` and, for a classifier, `test_accuracy`. It adds to the list, if it gets one and can.
Evaluation = Callable[[Pairs | None], dict[str, float]]

_BINARY_LOSSES = ("bce", "bce_with_logits")
_MOST_CONFUSED_CLASSES = 1000
_LN2, _TERMS = 0.6931471805599453, 14


def measure(evaluate: Evaluation, features: Features, loss: str, only_loss: bool = False) -> dict[str, Any]:
    """The loss, and every metric that the model's kind of target has."""
    pairs: Pairs = []
    # A language model's logits would not fit in memory.
    figures = evaluate(None if only_loss or features.tokens != "none" else pairs)
    result: dict[str, Any] = {key.removeprefix("test_"): value for key, value in figures.items()}
    if not pairs:
        return result
    outputs, targets = map(np.concatenate, zip(*pairs, strict=True))
    if (chances := probabilities(outputs, features, loss)) is None or (targets % 1).any():
        return result | _errors(outputs, targets, features)
    return result | _of_classes(chances, targets.reshape(-1).astype(np.int64), features)


def probabilities(outputs: Array, features: Features, loss: str) -> Array | None:
    """In float64, with a column for each class. None if the outputs do not choose one class."""
    values = outputs.astype(np.float64)
    if loss in _BINARY_LOSSES and values.shape[1] == 1:
        if loss == "bce":
            return np.hstack([1 - values, values]).clip(0, 1)
        values = np.hstack([np.zeros_like(values), values])
    elif not (features.is_classifier or loss == "cross_entropy"):
        return None
    with np.errstate(invalid="ignore"):
        powers = _exp(values - values.max(axis=1, keepdims=True))
    chances: Array = powers / np.cumsum(powers, axis=1)[:, -1:]
    return chances


def class_names(features: Features, count: int) -> list[str]:
    return list(features.classes or map(str, range(count)))


def _exp(x: Array) -> Array:
    """For x up to 0, from operations that IEEE defines. NumPy's own depends on the processor."""
    twos = np.rint(np.nan_to_num(x := np.maximum(x, -800.0)) / _LN2)
    rest, total = x - twos * _LN2, np.ones_like(x)
    for term in range(_TERMS, 0, -1):
        total = 1 + total * rest / term
    power: Array = np.ldexp(total, twos.astype(np.int32))
    return power


def _mean(values: Array) -> float:
    return float(np.cumsum(values)[-1]) / values.size if values.size else math.nan


def _errors(outputs: Array, targets: Array, features: Features) -> dict[str, Any]:
    """In the targets' own units. With several targets, each figure is the mean of theirs."""
    errors = (outputs.astype(np.float64) - targets) * np.array(features.target_deviation or 1.0)
    mae = np.cumsum(np.abs(errors), axis=0)[-1] / len(errors)
    rmse = np.sqrt(np.cumsum(errors * errors, axis=0)[-1] / len(errors))
    each = {name: {"mae": float(mae[i]), "rmse": float(rmse[i])} for i, name in enumerate(features.labels)}
    return {"mae": _mean(mae), "rmse": _mean(rmse)} | ({"targets": each} if each else {})


def _of_classes(chances: Array, truth: Array, features: Features) -> dict[str, Any]:
    """With two classes, AUC and F1 are the positive one's. With more, they are means over the classes."""
    count, guesses = chances.shape[1], chances.argmax(axis=1)
    names = class_names(features, count)
    actual, guessed, right = (
        np.bincount(x, minlength=count) for x in (truth, guesses, truth[truth == guesses])
    )
    chosen = np.flatnonzero(actual + guessed) if count != 2 else np.array([int(names[0] != "+1")])
    result: dict[str, Any] = {"accuracy": int(right.sum()) / len(truth)}
    if ranked := [index for index in chosen if 0 < actual[index] < len(truth)]:
        result["auc"] = _mean(np.array([_auc(chances[:, index], truth == index) for index in ranked]))
    result["f1"] = _mean((2 * right / np.maximum(actual + guessed, 1))[chosen])
    if not np.isfinite(chances).all():
        result = dict.fromkeys(result, math.nan)
    elif count <= _MOST_CONFUSED_CLASSES:
        confusion = np.bincount(truth * count + guesses, minlength=count * count).reshape(count, count)
        result |= {"classes": names, "confusion": confusion.tolist()}
    return result


def _auc(scores: Array, is_positive: Array) -> float:
    """The share of pairs of a positive and a negative that are in order. A tie counts a half."""
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    below, up_to = (
        np.searchsorted(negatives, positives, "left"),
        np.searchsorted(negatives, positives, "right"),
    )
    return int((below + up_to).sum()) / (2 * len(positives) * len(negatives))
