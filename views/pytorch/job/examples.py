"""A job's batches for a PyTorch model, from its files or from its data sets."""

import hashlib
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from mesh.errors import BadValue
from mesh.kernels.basic.augmentation import augment_on_host
from mesh.kernels.core.backend import Array
from mesh.views.data.datasets import Examples
from mesh.views.data.text import Stream
from mesh.views.pytorch.datasets import SAMPLED_EXAMPLES, DataSet
from mesh.views.pytorch.nested import named_tensors, raw_bytes
from mesh.views.spec.features import Features
from mesh.views.spec.job import Augmentation

_LABEL_KEYS = "labels", "label"


class FromFiles:
    def __init__(
        self,
        examples: Examples | Stream,
        features: Features,
        target_shape: tuple[int, ...],
        each_once: bool,
        augmentations: Sequence[Augmentation] = (),
    ) -> None:
        """With `each_once`, a stream's examples do not overlap."""
        self._augmentations = augmentations
        self._features, self.is_stream, self._target_shape = (
            features,
            isinstance(examples, Stream),
            target_shape,
        )
        #: Every target, in any shape.
        self.targets = examples.tokens if isinstance(examples, Stream) else examples.y
        if isinstance(examples, Stream):
            (context,) = features.shape
            windows = sliding_window_view(examples.tokens, context + 1)[:: context if each_once else 1]
            examples = Examples(windows[:, :-1], windows[:, 1:])
        self._examples, self.count = examples, len(examples.x)

    def fetch(self, indices: Array) -> list[torch.Tensor]:
        x, y = as_inputs(self._examples.x[indices], self._features), self._examples.y[indices]
        if self._augmentations:
            # The feed has just seeded the generators with the shard's key.
            images, key = x.permute(0, 2, 3, 1).numpy(), random.getrandbits(63)
            for stream, step in enumerate(self._augmentations):
                images = augment_on_host(images, key, 0, stream, step.pad)
            x.copy_(torch.from_numpy(images).permute(0, 3, 1, 2))
        if not self._features.is_classifier:
            return [x, torch.tensor(y)]
        return [x, torch.tensor((y if self.is_stream else y[:, 0]).astype(np.int64))]

    @property
    def image_targets(self) -> tuple[int, ...]:
        """H, W and C, if both the inputs and the targets are images."""
        return self._target_shape if len(self._features.shape) == len(self._target_shape) == 3 else ()


class TorchData(NamedTuple):
    features: Features
    train: FromFiles | DataSet
    test: FromFiles | DataSet | None
    digest: str
    validation: FromFiles | DataSet | None = None
    validation_digest: str = ""


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    """A dict's targets are its labels, if it has any, and stay in it. A tuple's are its last item."""
    if isinstance(batch, Mapping):
        return batch, next((batch[key] for key in _LABEL_KEYS if key in batch), None)
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise BadValue("each example must be a pair of an input and a target, or a dict")
    return batch[0] if len(batch) == 2 else list(batch[:-1]), batch[-1]


def without_labels(x: Any) -> Any:
    return {key: value for key, value in x.items() if key not in _LABEL_KEYS} if isinstance(x, Mapping) else x


def features_of(dataset: DataSet, is_classifier: bool) -> Features:
    x, _ = inputs_and_targets(dataset.fetch(np.arange(min(dataset.count, 2 if dataset.collate else 1))))
    if dataset.collate or not isinstance(x, torch.Tensor):
        return Features((1,), is_classifier=is_classifier, inputs="compound")
    vocabulary = 0 if x.is_floating_point() else 2**24
    return Features(
        tuple(x.shape[1:]) or (1,), is_classifier=is_classifier, vocabulary=vocabulary, inputs="tensor"
    )


def sample_digest(dataset: DataSet) -> str:
    """Of a few examples. Every stored run has this one, and may lack that of the content."""
    digest = hashlib.sha256()
    for index in () if dataset.collate else dataset.spread(SAMPLED_EXAMPLES):
        for _, tensor in named_tensors(dataset.fetch(index[None])):
            digest.update(raw_bytes(tensor))
    return f"{dataset.count} examples, a sample's SHA-256 {digest.hexdigest()[:24]}"


def as_inputs(rows: Array, features: Features) -> torch.Tensor:
    """Flat raw rows, as the module takes them. PyTorch allocates the result, so its alignment is fixed."""
    x = torch.tensor(rows.astype(np.int64) if features.vocabulary else rows).view(len(rows), *features.shape)
    if features.vocabulary:
        return x
    x = x.float().sub_(torch.tensor(features.shift)).mul_(torch.tensor(features.scale))
    return x.permute(0, 3, 1, 2).contiguous() if features.inputs == "file" and x.dim() == 4 else x
