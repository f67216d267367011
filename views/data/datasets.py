"""Load a job's training, validation and test sets, and work out their features."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mesh.errors import BadValue
from mesh.schema import changed_fields
from mesh.views.data.arrays import Array, is_idx, is_numpy, is_pictures
from mesh.views.data.classes import class_indices, learn_classes, say_classes
from mesh.views.data.inputs import fit_shape, inputs_of, open_source
from mesh.views.data.report import counted, say, warn
from mesh.views.data.scaling import with_scaling, with_standard_targets
from mesh.views.data.source import Role, Source
from mesh.views.data.text import BYTE_VOCABULARY, Stream, holds_ids, read_tokens
from mesh.views.spec.features import Features
from mesh.views.spec.job import DataSpec

_LARGE_TARGET = 300
_HASHED_TOKENS = 1 << 22
_FOR_TABLES = {"id", "header", "categories", "missing", "decimal"}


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
    validation: Examples | Stream | None = None

    @property
    def sets(self) -> list[Examples | Stream]:
        return [examples for examples in (self.train, self.validation, self.test) if examples]

    def digest(self, examples: Examples | Stream | None = None) -> str:
        """Of what the model sees of a set, by default the training set, and not of how the files spell it."""
        scaling, examples = (
            (self.features.shape, self.features.shift, self.features.scale),
            examples or self.train,
        )
        digest = hashlib.sha256(repr(scaling).encode())
        if isinstance(examples, Stream):
            for start in range(0, len(examples.tokens), _HASHED_TOKENS):
                digest.update(examples.tokens[start : start + _HASHED_TOKENS].astype(np.int32).data)
            size = f"{len(examples.tokens)} tokens of {self.features.vocabulary} kinds"
            return f"{size}, SHA-256 {digest.hexdigest()[:24]}"
        digest.update(examples.x.data)
        digest.update(examples.y.data)
        digest.update(np.array(self.features.target_mean + self.features.target_deviation, "<f4").data)
        kinds = f" with {self.features.vocabulary} kinds of token" * bool(self.features.vocabulary)
        return f"{len(examples.x)} examples{kinds}, SHA-256 {digest.hexdigest()[:24]}"


def load_data(spec: DataSpec, folder: Path, is_classifier: bool, takes_ids: bool = False) -> Data:
    """Paths in `spec` are relative to `folder`."""
    if (takes_ids or spec.context) and (spec.standardize or spec.scale != 1):
        raise BadValue("token ids cannot be scaled; remove data.scale and data.standardize")

    def located(name: str) -> Path | None:
        return folder / Path(name).expanduser() if name else None

    path, held_out, test = (
        folder / Path(spec.train).expanduser(),
        located(spec.validation_file),
        located(spec.test),
    )
    _require_fitting_keys(spec, path)
    if spec.context:
        return _load_streams(spec, spec.context, path, held_out, test)
    source = open_source(path, "train", None, spec.header is not False, located(spec.train_labels))
    data = _learn(source, spec, is_classifier, takes_ids)
    if held_out:
        data = replace(data, validation=_like(data, held_out, "validation", None))
    if test:
        data = replace(data, test=_like(data, test, "test", located(spec.test_labels)))
    if len(data.sets) > 1:
        named = {"train": data.train, "validate": data.validation, "test": data.test}
        sizes = [f"{len(part.x):,} to {use}" for use, part in named.items() if isinstance(part, Examples)]
        say(f"examples: {', '.join(sizes)}")
    return data


def read_examples(
    path: Path, features: Features, role: Role = "test", labels: Path | None = None
) -> Examples | Stream:
    """A file with targets, for a model whose features are known. `labels` is for IDX images."""
    if features.tokens != "none":
        if holds_ids(path, features.vocabulary) != (features.tokens == "ids"):
            raise BadValue(f"{path} and the training set must both be text, or both be files of token ids")
        return _stream(read_tokens(path, features.vocabulary), features.shape[0], f"the {role} set {path}")
    source = open_source(path, role, features, labels=labels)
    if features.is_classifier:
        rows, words = source.words(features)
        y = class_indices(words, rows, features.classes, path)
    else:
        rows, y = source.targets(features)
    return _examples(inputs_of(source, features, rows), y, features)


def held_out_examples(
    spec: DataSpec, folder: Path, features: Features, stored: Mapping[str, str]
) -> Examples | Stream:
    """The test set, or else the validation set, of a job that has one. `stored` is its run's fingerprint."""
    if spec.test:
        labels = folder / Path(spec.test_labels).expanduser() if spec.test_labels else None
        return read_examples(folder / Path(spec.test).expanduser(), features, "test", labels)
    if spec.validation_file and not (spec.context and spec.holdout):
        return read_examples(folder / Path(spec.validation_file).expanduser(), features, "validation")
    data = load_as_stored(spec, folder, features.is_classifier, bool(features.vocabulary), stored)
    examples = data.test or data.validation
    assert examples
    return examples


def load_as_stored(
    spec: DataSpec, folder: Path, is_classifier: bool, takes_ids: bool, stored: Mapping[str, str] | None
) -> Data:
    """With a stored run's fingerprint, its training set must be what it was, as its release read it."""
    if stored is None:
        return load_data(spec, folder, is_classifier, takes_ids)
    refusals = []
    for reader in (spec.reader, 1) if spec.labels else (spec.reader,):
        try:
            data = load_data(replace(spec, reader=reader), folder, is_classifier, takes_ids)
        except BadValue as error:
            refusals.append(error)
            continue
        if data.digest() == stored.get("data"):
            return data
        refusals.append(BadValue(f"{folder / spec.train} has changed since the model was trained"))
    raise refusals[0]


def split(groups: Array, share: float) -> tuple[Array, Array]:
    """The places to train on, and those held out: that share of each group, but never all of one."""
    # The job's seed has no part in this, so that all runs of a sweep are validated on the same examples.
    lots = np.frombuffer(hashlib.shake_128(b"validation").digest(8 * len(groups)), "<u8")
    order = np.lexsort((lots, groups))
    # Evenly through the groups, so that rounding does not add up over many small ones.
    is_held = np.diff(np.floor(np.arange(len(order) + 1) * share + 0.5)) > 0
    starts = np.unique(groups[order], return_index=True)[1]
    is_held[starts[np.logical_and.reduceat(is_held, starts)]] = False
    if not is_held.any():
        raise BadValue(f"data.validation = {share:g} holds out none of {counted(len(order), 'example')}")
    return np.sort(order[~is_held]), np.sort(order[is_held])


def _require_fitting_keys(spec: DataSpec, path: Path) -> None:
    is_table = not (spec.context or is_pictures(path) or is_numpy(path) or is_idx(path))
    if not is_table and (keys := changed_fields(spec).keys() & _FOR_TABLES):
        raise BadValue(f"data.{min(keys)} is for a table, which {path} is not")
    if spec.size and not is_pictures(path):
        raise BadValue(f"data.size is for a folder of pictures, which {path} is not")


def _learn(source: Source, spec: DataSpec, is_classifier: bool, takes_ids: bool) -> Data:
    features = source.describe(Features((1,), is_classifier=is_classifier), spec)
    target_shape: tuple[int, ...] = ()
    if is_classifier:
        rows, words = source.words(features)
        match_case = spec.match_case if spec.reader > 1 else False
        features = replace(features, classes=learn_classes(words, source.path, match_case))
        y = class_indices(words, rows, features.classes, source.path)
        say_classes(y, features.classes)
    else:
        rows, y = source.targets(features)
        target_shape, y = y.shape[1:], y.reshape(len(y), -1)
    held = None
    if share := spec.validation_share:
        kept, out = split(y[:, 0] if is_classifier else np.zeros(len(y)), share)
        held, rows, y = (rows[out], y[out]), rows[kept], y[kept]
    features = source.learn(features, spec, rows)
    if spec.augment and len(features.shape) != 3:
        raise BadValue(f"data.augment is for images of (height, width, channels), not of {features.shape}")
    x = source.inputs(features, rows)
    vocabulary = spec.vocabulary or (int(np.clip(x.max(), 0, 2**24 - 1)) + 1 if takes_ids else 0)
    features = replace(with_scaling(features, x, spec), vocabulary=vocabulary)
    if spec.standardize_targets:
        features = with_standard_targets(features, y)
    elif not is_classifier and (most := max(y.max(), -y.min())) > _LARGE_TARGET:
        warn(f"targets reach {most:g}, and so train slowly; consider data.standardize_targets = true")
    train = _examples(fit_shape(x, features, str(source.path)), y, features)
    validation = _examples(inputs_of(source, features, held[0]), held[1], features) if held else None
    return Data(features, train, None, target_shape, validation)


def _like(data: Data, path: Path, role: Role, labels: Path | None) -> Examples:
    examples = read_examples(path, data.features, role, labels)
    assert isinstance(examples, Examples) and isinstance(data.train, Examples)
    if (given := examples.y.shape[1]) != (wanted := data.train.y.shape[1]):
        raise BadValue(f"{path} has {given} targets an example; the training set has {wanted}")
    return examples


def _examples(x: Array, y: Array, features: Features) -> Examples:
    y = y.reshape(len(x), -1)
    if y.shape[1] == len(features.target_mean):
        y = (y - np.array(features.target_mean, np.float32)) / np.array(features.target_deviation, np.float32)
    return Examples(x, y)


def _load_streams(spec: DataSpec, context: int, path: Path, held_out: Path | None, test: Path | None) -> Data:
    """Shares are cut from the end: the test set's, and before it the validation set's."""
    has_ids = holds_ids(path, spec.vocabulary)
    if has_ids and not spec.vocabulary:
        raise BadValue(
            f"{path} is not text, but token ids; data.vocabulary must say how many kinds there are"
        )
    if not has_ids and spec.vocabulary not in (0, BYTE_VOCABULARY):
        raise BadValue(f"the tokens of a text file are its bytes, so data.vocabulary is {BYTE_VOCABULARY}")
    vocabulary = spec.vocabulary or BYTE_VOCABULARY
    features = Features(
        (context,), is_classifier=True, vocabulary=vocabulary, tokens="ids" if has_ids else "bytes"
    )
    tokens, name = read_tokens(path, vocabulary), str(path)
    say(f"{path.name} has {counted(count := len(tokens), 'token id' if has_ids else 'byte')}")
    others: dict[Role, Examples | Stream] = {}
    wanted: dict[Role, tuple[Path | None, float]] = {
        "test": (test, spec.holdout),
        "validation": (held_out, spec.validation_share),
    }
    for role, (file, share) in wanted.items():
        if file:
            others[role] = read_examples(file, features, role)
        elif share:
            cut = max(len(tokens) - max(int(count * share), context + 1), 0)
            tokens, others[role], name = tokens[:cut], Stream(tokens[cut:]), f"{path}, less its held-out end,"
    return Data(features, _stream(tokens, context, name), others.get("test"), (), others.get("validation"))


def _stream(tokens: Array, context: int, name: str) -> Stream:
    if len(tokens) <= context:
        raise BadValue(f"{name} has {len(tokens)} tokens; a context of {context} needs {context + 1}")
    return Stream(tokens)
