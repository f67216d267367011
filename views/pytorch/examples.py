"""Fetch batches for a PyTorch model, from a job's files or from a user's map-style data set."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import Subset, TensorDataset, default_collate

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array
from mesh.views.data.datasets import Examples
from mesh.views.data.text import Stream
from mesh.views.spec.features import Features

_log = logging.getLogger("mesh")
# Stored runs hold digests that depend on these three, which so must stay as they are.
_SAMPLED_EXAMPLES = 64
_MOST_CHECKED_EXAMPLES, _MOST_CHECKED_BYTES = 1 << 14, 1 << 27
_GATHERED_BYTES = 1 << 24


class Batch(NamedTuple):
    #: Each is a tensor, or a list or dict of them.
    x: Any
    y: Any


class Loader(Protocol):
    count: int

    def fetch(self, indices: Array) -> Batch: ...


class TorchData(NamedTuple):
    features: Features
    train: Loader
    test: Loader | None
    digest: str


class FromFiles:
    def __init__(self, examples: Examples | Stream, features: Features, each_once: bool) -> None:
        """With `each_once`, a stream's examples do not overlap."""
        self._features, self._is_stream = features, isinstance(examples, Stream)
        if isinstance(examples, Stream):
            (context,) = features.shape
            windows = sliding_window_view(examples.tokens, context + 1)[:: context if each_once else 1]
            examples = Examples(windows[:, :-1], windows[:, 1:])
        self._examples, self.count = examples, len(examples.x)

    def fetch(self, indices: Array) -> Batch:
        x, y = as_inputs(self._examples.x[indices], self._features), self._examples.y[indices]
        if not self._features.is_classifier:
            return Batch(x, torch.tensor(y))
        return Batch(x, torch.tensor((y if self._is_stream else y[:, 0]).astype(np.int64)))


class FromDataset:
    def __init__(self, dataset: Any, key: str) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise BadValue(f"{key} must return a map-style data set with at least one example")
        self._dataset, self._key, self.count = dataset, key, len(dataset)

    def fetch(self, indices: Array) -> Batch:
        many, wanted = getattr(self._dataset, "__getitems__", None), indices.tolist()
        items = many(wanted) if many else [self._dataset[index] for index in wanted]
        if not all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
            raise BadValue(f"each example of {self._key} must be a pair: the input, and the target")
        return Batch(*default_collate(items))

    def features(self, is_classifier: bool) -> Features:
        x = self.fetch(np.arange(1)).x
        if not isinstance(x, torch.Tensor):
            return Features((1,), is_classifier=is_classifier, inputs="compound")
        vocabulary = 0 if x.is_floating_point() else 2**24
        shape = tuple(x.shape[1:]) or (1,)
        return Features(shape, is_classifier=is_classifier, vocabulary=vocabulary, inputs="tensor")

    def sample_digest(self) -> str:
        """Of a few examples. Every stored run has this one, and may lack `content_digest`."""
        digest = hashlib.sha256()
        for index in self._spread(_SAMPLED_EXAMPLES):
            each_tensor(self.fetch(index[None]), lambda tensor: digest.update(raw_bytes(tensor)))
        return f"{self.count} examples, a sample's SHA-256 {digest.hexdigest()[:24]}"

    def content_digest(self) -> str:
        """A digest of every example where that is cheap. Sizes decide, not the clock, so that peers agree."""
        if held := _held_tensors(self._dataset):
            checked, pieces = self.count, _gathered(*held)
        else:
            each_bytes = sum(map(len, _pieces(self.fetch(np.arange(1)))))
            affordable = min(_MOST_CHECKED_EXAMPLES, _MOST_CHECKED_BYTES // max(each_bytes, 1))
            indices = self._spread(max(affordable, _SAMPLED_EXAMPLES))
            checked = len(indices)
            pieces = (piece for index in indices for piece in _pieces(self.fetch(index[None])))
        if checked < self.count:
            _log.warning(
                "only %d of the %d examples of %s are checked: an edit to the others goes unnoticed, "
                "between peers and on resuming",
                *(checked, self.count, self._key),
            )
        digest = hashlib.sha256()
        for piece in pieces:
            digest.update(piece)
        return f"{checked} of {self.count} examples with SHA-256 {digest.hexdigest()[:24]}"

    def _spread(self, most: int) -> Array:
        return np.unique(np.arange(most) * (self.count - 1) // (most - 1))


def _held_tensors(dataset: Any) -> tuple[Sequence[torch.Tensor], Array] | None:
    """The tensors of a data set that is no more than rows of them, and those rows. A subclass may be more."""
    if type(dataset) is TensorDataset and all(t.layout == torch.strided for t in dataset.tensors):
        return dataset.tensors, np.arange(len(dataset))
    if type(dataset) is Subset and (held := _held_tensors(dataset.dataset)):
        return held[0], held[1][[int(dataset.indices[place]) for place in range(len(dataset))]]
    return None


def _gathered(tensors: Sequence[torch.Tensor], rows: Array) -> Iterator[bytes | memoryview]:
    for tensor in tensors:
        yield f"{tensor.dtype} {tuple(tensor.shape[1:])}".encode()
        at_once = max(_GATHERED_BYTES // max(tensor[0].nbytes, 1), 1)
        for start in range(0, len(rows), at_once):
            yield raw_bytes(tensor.detach()[torch.from_numpy(rows[start : start + at_once])])


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    """All that a model can see of a batch, in which numbers have become tensors and text has not."""
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype} {tuple(value.shape)}".encode()
        yield raw_bytes(value)
    elif isinstance(value, str | bytes):
        yield (value.encode(errors="replace") if isinstance(value, str) else value) + b"\0"
    elif isinstance(value, Mapping | Sequence):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _pieces(item)


def as_inputs(rows: Array, features: Features) -> torch.Tensor:
    """Flat raw rows, as the module takes them. PyTorch allocates the result, so its alignment is fixed."""
    x = torch.tensor(rows.astype(np.int64) if features.vocabulary else rows).view(len(rows), *features.shape)
    if features.vocabulary:
        return x
    x = x.float().sub_(torch.tensor(features.shift)).mul_(torch.tensor(features.scale))
    return x.permute(0, 3, 1, 2).contiguous() if features.inputs == "file" and x.dim() == 4 else x


def each_tensor(value: Any, change: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: each_tensor(item, change) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [each_tensor(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return memoryview(flat.view(torch.uint8).numpy())
