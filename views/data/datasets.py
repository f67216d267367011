"""Load a job's training and test sets, and work out their features."""

import hashlib
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mesh.errors import BadValue
from mesh.views.data.arrays import Array, idx_labels_beside, is_numpy, read_idx, read_numpy
from mesh.views.data.inputs import as_numbers, fit_shape, is_table, read_array_inputs
from mesh.views.data.text import BYTE_VOCABULARY, Stream, holds_ids, read_tokens
from mesh.views.spec.features import Features, name_key
from mesh.views.spec.job import DataSpec

_log = logging.getLogger("mesh")
_LARGE_TARGET, _TELLING_ROWS = 300, 20
_INDEX = re.compile(r"\d{1,9}(\.0*)?", re.ASCII)
_STATISTICS_ROWS = 1 << 14
_HASHED_TOKENS = 1 << 22


@dataclass(frozen=True)
class Examples:
    #: One flat example a row, as uint8 or float32.
    x: Array
    #: One row of float32 targets, or one int32 class index, for each example.
    y: Array


@dataclass(frozen=True)
class Data:
    features: Features
    train: Examples | Stream
    test: Examples | Stream | None
    #: One example's targets, as the file has them.
    target_shape: tuple[int, ...] = ()

    def digest(self) -> str:
        """Of what training sees, in its order, and not of how the files spell it."""
        scaling = self.features.shape, self.features.shift, self.features.scale
        digest = hashlib.sha256(repr(scaling).encode())
        if isinstance(self.train, Stream):
            for start in range(0, len(self.train.tokens), _HASHED_TOKENS):
                digest.update(self.train.tokens[start : start + _HASHED_TOKENS].astype(np.int32).data)
            size = f"{len(self.train.tokens)} tokens of {self.features.vocabulary} kinds"
            return f"{size}, SHA-256 {digest.hexdigest()[:24]}"
        digest.update(self.train.x.data)
        digest.update(self.train.y.data)
        digest.update(np.array(self.features.target_mean + self.features.target_deviation, "<f4").data)
        kinds = f" with {self.features.vocabulary} kinds of token" * bool(self.features.vocabulary)
        return f"{len(self.train.x)} examples{kinds}, SHA-256 {digest.hexdigest()[:24]}"


def load_data(spec: DataSpec, folder: Path, is_classifier: bool, takes_ids: bool = False) -> Data:
    """Paths in `spec` are relative to `folder`."""
    if (takes_ids or spec.context) and (spec.standardize or spec.scale != 1):
        raise BadValue("token ids cannot be scaled; remove data.scale and data.standardize")
    if spec.context:
        return _load_streams(spec, folder, spec.context)
    path = folder / Path(spec.train).expanduser()
    x, y, features = _read(path, spec.train_labels, spec, folder, is_classifier, None)
    if is_classifier:
        features = replace(features, classes=_classes(y, path))
    vocabulary = spec.vocabulary or (int(np.clip(x.max(), 0, 2**24 - 1)) + 1 if takes_ids else 0)
    features = replace(_with_scaling(features, x, spec), vocabulary=vocabulary)
    train, test, target_shape = _examples(x, y, features, path), None, y.shape[1:]
    if spec.test:
        path = folder / Path(spec.test).expanduser()
        x, y, _ = _read(path, spec.test_labels, spec, folder, is_classifier, features)
        test = _examples(x, y, features, path)
        if test.y.shape[1] != train.y.shape[1]:
            raise BadValue(
                f"{path} has {test.y.shape[1]} targets an example; the training set has {train.y.shape[1]}"
            )
    if spec.standardize_targets:
        return replace(_with_standard_targets(features, train, test), target_shape=target_shape)
    if not is_classifier and (most := max(train.y.max(), -train.y.min())) > _LARGE_TARGET:
        _log.warning("targets reach %g, and so train slowly; consider data.standardize_targets = true", most)
    return Data(features, train, test, target_shape)


def _load_streams(spec: DataSpec, folder: Path, context: int) -> Data:
    paths = [folder / Path(name).expanduser() for name in (spec.train, spec.test) if name]
    has_ids = holds_ids(paths[0])
    if holds_ids(paths[-1]) != has_ids:
        raise BadValue("data.train and data.test must both be text, or both be .npy files of token ids")
    if has_ids and not spec.vocabulary:
        raise BadValue(f"data.vocabulary must say how many kinds of token {paths[0]} may hold")
    if not has_ids and spec.vocabulary not in (0, BYTE_VOCABULARY):
        raise BadValue(f"the tokens of a text file are its bytes, so data.vocabulary is {BYTE_VOCABULARY}")
    vocabulary = spec.vocabulary or BYTE_VOCABULARY
    streams = {str(path): read_tokens(path, vocabulary) for path in paths[:1]}
    if spec.test:
        streams[f"the test set {paths[1]}"] = read_tokens(paths[1], vocabulary)
    elif spec.holdout:
        (tokens,) = streams.values()
        cut = len(tokens) - max(int(len(tokens) * spec.holdout), context + 1)
        streams = {f"{paths[0]}, less its held-out end,": tokens[: max(cut, 0)], "the end": tokens[cut:]}
    for name, tokens in streams.items():
        if len(tokens) <= context:
            raise BadValue(f"{name} has {len(tokens)} tokens; a context of {context} needs {context + 1}")
    features = Features(
        (context,), is_classifier=True, vocabulary=vocabulary, tokens="ids" if has_ids else "bytes"
    )
    train, *test = map(Stream, streams.values())
    return Data(features, train, test[0] if test else None)


def _read(
    path: Path, labels: str, spec: DataSpec, folder: Path, is_classifier: bool, known: Features | None
) -> tuple[Array, Array, Features]:
    if not is_table(path):
        x = read_array_inputs(path)
        if is_numpy(path):
            y = read_numpy(path, "y")
        else:
            y = read_idx(folder / Path(labels).expanduser() if labels else idx_labels_beside(path))
        if y.shape[:1] != x.shape[:1]:
            raise BadValue(f"{path} has {len(x)} examples, but labels of shape {y.shape}")
        return x, y, Features(x.shape[1:], is_classifier=is_classifier)
    from mesh.views.data.tables import Table

    table = Table(path)
    if not spec.label:
        raise BadValue(f"data.label must name the target column of {path}, one of {table.columns[:30]}")
    skipped = {table.find(name) for name in (spec.label, *(() if known else spec.ignore))}
    inputs = [name for i, name in enumerate(table.columns) if i not in skipped and not table.is_blank(name)]
    columns = known.columns if known and known.columns else tuple(inputs)
    if not columns:
        raise BadValue(f"{path} has no input columns beside {spec.label!r}")
    y = table.words(spec.label) if is_classifier else table.numbers([spec.label])
    x = table.numbers(columns)
    if not known and len(x) >= _TELLING_ROWS and (np.diff(x[:, 0]) == 1).all():
        _log.warning("the input %r only counts the rows; consider listing it in data.ignore", columns[0])
    return x, y, Features((len(columns),), columns, spec.label, (), is_classifier)


def _words(y: Array, path: Path) -> tuple[list[str], Array]:
    """The distinct labels as text, and each example's place among them."""
    if y.size != len(y):
        raise BadValue(f"cross_entropy needs one class an example, but y in {path} has shape {y.shape}")
    distinct, places = np.unique(y.reshape(-1), return_inverse=True)
    words = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in distinct.tolist()]
    return [str(int(float(word))) if _INDEX.fullmatch(word) else word.strip() for word in words], places


def _classes(y: Array, path: Path) -> tuple[str, ...]:
    """Whole numbers from 0 up are indices already. Other labels are sorted, whatever their letter case."""
    words, _ = _words(y, path)
    if all(_INDEX.fullmatch(word) for word in words):
        return ()
    if y.dtype.kind == "f" and not (np.isfinite(y) & (y == np.round(y))).all():
        raise BadValue(f"y in {path} has labels that are not whole numbers; for regression use the loss mse")
    spellings = {name_key(word): word for word in reversed(words)}
    return tuple(spellings[key] for key in sorted(spellings))


def _examples(x: Array, y: Array, features: Features, path: Path) -> Examples:
    x = fit_shape(x, features, str(path))
    if not features.is_classifier:
        return Examples(x, as_numbers(y, f"y in {path}").reshape(len(x), -1))
    words, places = _words(y, path)
    index = {name_key(word): i for i, word in enumerate(features.classes)}
    index = index or {word: int(word) for word in words if _INDEX.fullmatch(word)}
    for place, word in enumerate(words):
        if name_key(word) not in index:
            row = int((places == place).argmax()) + 1
            raise BadValue(f"{path}, row {row}: the class {word[:60]!r} is not in the training set")
    return Examples(x, np.array([index[name_key(word)] for word in words], np.int32)[places].reshape(-1, 1))


def _with_scaling(features: Features, x: Array, spec: DataSpec) -> Features:
    if not spec.standardize:
        return replace(features, scale=(float(np.float32(spec.scale)),))
    mean, deviation = _moments(x.reshape(-1, x.shape[-1]))
    scale = spec.scale / deviation
    return replace(
        features,
        shift=tuple(mean.astype(np.float32).tolist()),
        scale=tuple(scale.astype(np.float32).tolist()),
    )


def _with_standard_targets(features: Features, train: Examples, test: Examples | None) -> Data:
    mean, deviation = (moment.astype(np.float32) for moment in _moments(train.y))

    def scaled(examples: Examples) -> Examples:
        return Examples(examples.x, (examples.y - mean) / deviation)

    features = replace(features, target_mean=tuple(mean.tolist()), target_deviation=tuple(deviation.tolist()))
    return Data(features, scaled(train), scaled(test) if test else None)


def _moments(rows: Array) -> tuple[Array, Array]:
    """Each column's mean and deviation. A constant column's deviation counts as 1."""
    mean = _column_sums(rows, np.zeros(rows.shape[1]), square=False) / len(rows)
    deviation = np.sqrt(_column_sums(rows, mean, square=True) / len(rows))
    return mean, np.where(deviation > 1e-30, deviation, 1.0)


def _column_sums(rows: Array, centre: Array, square: bool) -> Array:
    """In float64, first row to last. A running sum has one order; `sum` has whichever NumPy likes."""
    total = np.zeros(rows.shape[1])
    for start in range(0, len(rows), _STATISTICS_ROWS):
        terms = rows[start : start + _STATISTICS_ROWS].astype(np.float64) - centre
        terms = terms * terms if square else terms
        terms[0] += total
        total = np.cumsum(terms, axis=0)[-1]
    return total
