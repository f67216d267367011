"""A user's map-style data set: its batches, and a digest of its examples."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array
from mesh.views.pytorch.nested import raw_bytes

_log = logging.getLogger("mesh")
Collate = Callable[[list[Any]], Any]

# Stored runs hold digests that depend on these three, which so must stay as they are.
SAMPLED_EXAMPLES = 64
_MOST_CHECKED_EXAMPLES, _MOST_CHECKED_BYTES = 1 << 14, 1 << 27
_GATHERED_BYTES = 1 << 24


class Source(Protocol):
    count: int

    def fetch(self, indices: Array) -> Any:
        """The batch of those examples, on the host."""


class DataSet:
    def __init__(self, dataset: Any, collate: Collate | None, name: str) -> None:
        if isinstance(dataset, DataLoader):
            raise BadValue(
                f"{name} is a DataLoader; give its data set, and its collate function as `collate`"
            )
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        ):
            raise BadValue(
                f"{name} must be a map-style data set, with __len__ and __getitem__, and not a stream: "
                "after a crash, any peer must be able to fetch any step's examples again"
            )
        if not len(dataset):
            raise BadValue(f"{name} has no examples")
        self._dataset, self.collate, self.name, self.count = dataset, collate, name, len(dataset)
        self._held = _held_tensors(dataset)

    def examples(self, indices: Array) -> list[Any]:
        many, wanted = getattr(self._dataset, "__getitems__", None), indices.tolist()
        return list(many(wanted)) if many else [self._dataset[index] for index in wanted]

    def fetch(self, indices: Array) -> Any:
        if self._held and not self.collate:
            rows = torch.from_numpy(self._held[1][indices])
            return [tensor.index_select(0, rows.to(tensor.device)).contiguous() for tensor in self._held[0]]
        return (self.collate or default_collate)(self.examples(indices))

    def part(self, indices: Array, name: str) -> "DataSet":
        return DataSet(Subset(self._dataset, indices.tolist()), self.collate, name)

    def spread(self, most: int) -> Array:
        return np.unique(np.arange(most) * (self.count - 1) // (most - 1))

    def content_digest(self, example: Callable[[Array], Any] | None = None) -> str:
        """Of every example where that is cheap. `example` gives what to hash for one index."""
        example = example or self.examples
        if self._held:
            checked, pieces = self.count, _gathered(*self._held)
        else:
            checked = len(indices := self._affordable(example))
            pieces = (piece for index in indices for piece in _pieces(example(index[None])))
        if checked < self.count:
            _log.warning(
                "only %d of the %d examples of %s are checked: an edit to the others goes unnoticed, "
                "between peers and on resuming",
                *(checked, self.count, self.name),
            )
        digest = hashlib.sha256()
        for piece in pieces:
            digest.update(piece)
        return f"{checked} of {self.count} examples with SHA-256 {digest.hexdigest()[:24]}"

    def stretches(self) -> Iterator[Array]:
        """The examples that are cheap to look at, in groups that are known to have one shape."""
        if self._held:
            at_once = max(_GATHERED_BYTES // max(sum(t[0].nbytes for t in self._held[0]), 1), 1)
            return iter(np.split(np.arange(self.count), range(at_once, self.count, at_once)))
        return (index[None] for index in self._affordable(self.examples))

    def _affordable(self, example: Callable[[Array], Any]) -> Array:
        """Sizes decide, and not the clock, so that peers agree."""
        each_bytes = sum(map(len, _pieces(example(np.arange(1)))))
        affordable = min(_MOST_CHECKED_EXAMPLES, _MOST_CHECKED_BYTES // max(each_bytes, 1))
        return self.spread(max(affordable, SAMPLED_EXAMPLES))


def digest_of(batch: Any) -> bytes:
    return hashlib.sha256(b"".join(_pieces(batch))).digest()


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


def _pieces(value: Any, depth: int = 0) -> Iterator[bytes | memoryview]:
    """All that a model can see of an example or a batch."""
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype} {tuple(value.shape)}".encode()
        yield raw_bytes(value)
    elif isinstance(value, str | bytes):
        yield (value.encode(errors="replace") if isinstance(value, str) else value) + b"\0"
    elif isinstance(value, int | float) or (
        isinstance(value, list) and {*map(type, value)} in ({int}, {float})
    ):
        yield f"{value!r}\0".encode()
    elif isinstance(value, Mapping | Sequence):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _pieces(item, depth)
    elif hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
        yield f"{array.dtype} {array.shape}".encode() + array.tobytes()
    elif hasattr(value, "__dict__") and depth < 2:
        yield from _pieces(vars(value), depth + 1)
