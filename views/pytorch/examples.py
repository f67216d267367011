"""Fetch batches for a PyTorch model, from a job's files or from a user's map-style data set."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import default_collate

from mesh.errors import BadValue
from mesh.kernels.tier import Array
from mesh.views.data import Examples
from mesh.views.features import Features
from mesh.views.text import Stream

_SAMPLED_EXAMPLES = 64


class Batch(NamedTuple):
    #: Each is a tensor, or a list or dict of them.
    x: Any
    y: Any


class Source(Protocol):
    count: int

    def fetch(self, indices: Array) -> Batch: ...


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

    def fingerprint(self) -> str:
        """Of evenly spread examples, since to load them all may take as long as an epoch."""
        digest = hashlib.sha256()
        for index in np.unique(np.arange(_SAMPLED_EXAMPLES) * (self.count - 1) // (_SAMPLED_EXAMPLES - 1)):
            each_tensor(self.fetch(index[None]), lambda tensor: digest.update(raw_bytes(tensor)))
        return f"{self.count} examples, a sample's SHA-256 {digest.hexdigest()[:24]}"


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
