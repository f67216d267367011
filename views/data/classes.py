"""A classifier's classes: which there are, each example's, and what each weighs."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mesh.errors import BadValue
from mesh.program import Floats
from mesh.schema import suggest
from mesh.views.data.arrays import Array
from mesh.views.data.names import exact_key, group, is_short, places_of, warn_of_near_misses
from mesh.views.data.report import listing, quoted, say, warn
from mesh.views.data.source import Words
from mesh.views.spec.features import name_key

_INDEX = re.compile(r"\d{1,9}(\.0*)?", re.ASCII)
#: Short as these are, their letter case means nothing.
_PAIRS = ({"y", "n"}, {"yes", "no"}, {"t", "f"}, {"m", "f"})


def learn_classes(words: Words, path: Path, match_case: bool | None) -> tuple[str, ...]:
    """Whole numbers from 0 up are indices already, and need no names. Other labels are sorted."""
    if all(_INDEX.fullmatch(word) for word in words.spellings):
        return ()
    counts = Counter[str]()
    for word, count in zip(words.spellings, np.bincount(words.codes).tolist(), strict=True):
        counts[exact_key(word) if _INDEX.fullmatch(word) else word.strip()] += count
    groups = group(counts, bool(match_case))
    for first, *others in groups if match_case is None else ():
        if other := next((word for word in others if exact_key(word) != exact_key(first)), None):
            both = f"{path} has the labels {quoted(first)} and {quoted(other)}"
            if is_short(first) and not any({*map(name_key, counts)} <= pair for pair in _PAIRS):
                raise BadValue(f"{both}; set data.match_case = true if they are two classes, or false if one")
            warn(f"{both}, which are taken as one class; data.match_case = true makes them two")
    warn_of_near_misses(groups, counts, f"the classes of {path}")
    # NumPy writes 1 as 1.000000000000000000e+00.
    return tuple(exact_key(first) if "e+" in first else first for first, *_ in groups)


def class_indices(words: Words, rows: Array, classes: Sequence[str], path: Path) -> Array:
    """A column of int32."""
    places = np.array(_places(words.spellings, classes), np.int32)[words.codes]
    if (places < 0).any():
        word = quoted(words.spellings[words.codes[at := int(places.argmin())]])
        raise BadValue(f"{path}, row {rows[at] + 1}: the class {word} is not in the training set")
    return places.reshape(-1, 1)


def say_classes(y: Array, classes: Sequence[str]) -> None:
    counts = zip(*np.unique(y, return_counts=True), strict=True)
    say(f"classes: {listing([f'{quoted(classes[i]) if classes else i} ({n:,})' for i, n in counts])}")


def class_weights(given: str | Mapping[str, float], y: Array, classes: Sequence[str], outputs: int) -> Floats:
    """Balanced weights are scikit-learn's: the examples, over the classes times the class's examples."""
    if isinstance(given, str):
        counts = np.bincount(y.reshape(-1), minlength=outputs)
        balanced: Floats = (y.size / (np.count_nonzero(counts) * np.maximum(counts, 1))).astype(np.float32)
        return balanced
    weights, places = np.ones(outputs, np.float32), _places(list(given), classes)
    for name, place in zip(given, places, strict=True):
        if not 0 <= place < outputs:
            hint = suggest(name, classes) if classes else f"the classes go from 0 to {outputs - 1}"
            raise BadValue(f"model.class_weights names no class: {quoted(name)}; {hint}")
        weights[place] = given[name]
    if len(set(places)) < len(places):
        raise BadValue("model.class_weights names a class twice")
    return weights


def _places(words: list[str], classes: Sequence[str]) -> list[int]:
    if classes:
        return places_of(words, classes)
    return [int(key) if _INDEX.fullmatch(key) else -1 for key in map(exact_key, words)]
