"""A job's loss on a batch: a built-in one, the model's own, or a function's."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from mesh.errors import BadValue
from mesh.views.inference.metrics import Pairs
from mesh.views.pytorch.datasets import Source
from mesh.views.pytorch.job.examples import inputs_and_targets, without_labels
from mesh.views.pytorch.job.module import UserModule
from mesh.views.pytorch.losses import IGNORED_LABEL, ModelLoss, ShardLoss
from mesh.views.pytorch.nested import named_tensors, to_device
from mesh.views.pytorch.weights import to_array
from mesh.views.spec.job import ModelSpec

_BY_ELEMENT: dict[str, Callable[..., torch.Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "bce": functional.binary_cross_entropy,
    "bce_with_logits": functional.binary_cross_entropy_with_logits,
}


class Objective:
    """A Loss for batches on the device. `survey` sets the fields, from all the data."""

    def __init__(self, spec: ModelSpec, user: UserModule) -> None:
        self.spec, self.name, self._user = spec, spec.loss, user
        self.model_loss = ModelLoss(user.module) if spec.loss == "model" else None
        #: They count in training alone.
        self.class_weights: torch.Tensor | None = None
        #: Terms are counted in units of the first example's. Where all have as many, a shard so weighs
        #: exactly its examples, on which the bits of stored runs depend.
        self.unit = 1
        self.is_collated = self.is_one_hot = self.has_classes_first = False
        #: H, W and C, if the targets are images that must be laid out as the inputs are.
        self.image_targets: tuple[int, ...] = ()

    def __call__(self, batch: Any, is_whole: bool = False) -> Any:
        """A shard that `is_whole` batch needs no weight, and stored runs gave it none."""
        return self._score(batch, is_whole, self.class_weights)[0]

    def evaluate(
        self, test: Source, rows: int, starts: range | None = None, pairs: Pairs | None = None
    ) -> dict[str, float]:
        """With the other arguments given, an Evaluation."""

        def score(indices: Any) -> tuple[float, ...]:
            result, logits, labels = self._score(to_device(test.fetch(indices), self._user.runtime.device))
            loss = ShardLoss.of(result, len(indices))
            if not (count := float(loss.count)):
                return 0, 0, 0, 0
            if pairs is not None and logits is not None:
                self._add_pair(pairs, logits, labels)
            if logits is None or self.name in _BY_ELEMENT:
                return float(loss.total.detach()), count, 0, 0
            return (
                float(loss.total.detach()),
                count,
                int((logits.argmax(-1) == labels).sum()),
                int((labels >= 0).sum()),
            )

        batches = (
            np.arange(start, min(start + rows, test.count)) for start in starts or range(0, test.count, rows)
        )
        total, count, right, guesses = map(
            math.fsum, zip(*self._user.infer("the evaluation", score, batches), strict=True)
        )
        return ({"test_loss": total / count} if count else {}) | (
            {"test_accuracy": right / guesses} if guesses else {}
        )

    def _add_pair(self, pairs: Pairs, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        """Logits for every token or pixel would not fit in memory."""
        if self.name in _BY_ELEMENT:
            shape = (-1, 1) if self.is_collated and outputs.dim() > 2 else (len(outputs), -1)
            pairs.append((to_array(outputs.float()).reshape(shape), to_array(targets.float()).reshape(shape)))
        elif outputs.dim() == 2 and targets.dim() == 1:
            labels = to_array(targets)
            pairs.append((to_array(outputs.float())[labels >= 0], labels[labels >= 0]))

    def _score(
        self, batch: Any, is_whole: bool = False, class_weights: torch.Tensor | None = None
    ) -> tuple[Any, torch.Tensor | None, Any]:
        """What a Loss returns; and if known, the outputs, with any classes last, and their targets."""
        x, y = inputs_and_targets(batch)
        if self.model_loss:
            result, outputs = self.model_loss.with_outputs(batch)
            return result, *self.model_loss.guesses(outputs, y)
        if self._user.own_loss:
            return self._user.own_loss(self._user.forward(x), y), None, None
        outputs = main_output(self._user.forward(without_labels(x) if x is batch else x))
        if not isinstance(y, torch.Tensor):
            raise BadValue(
                f"{self.name} needs a tensor as target, which in a dict is `labels`; or name your own loss"
            )
        if self.name != "cross_entropy":
            mean = _BY_ELEMENT[self.name](outputs, wanted := self._like(outputs, y).to(outputs.dtype))
            count = y.numel() / self.unit if self.is_collated else len(y)
            return (mean * count, count), outputs, wanted
        if y.is_floating_point() and outputs.dim() == 2 and y.shape == outputs.shape:
            return functional.cross_entropy(outputs, y.to(outputs.dtype)), outputs, y.argmax(1)
        logits = outputs.movedim(1, -1) if self.has_classes_first else outputs
        labels = self.labels(y, outputs.dim())
        if logits.shape[:-1] != labels.shape:
            raise _misfit(outputs, y)
        if class_weights is not None:
            rows, wanted = logits.flatten(0, -2), labels.flatten()
            total = functional.cross_entropy(rows, wanted, class_weights.to(rows.dtype), reduction="sum")
            return (total, class_weights[wanted[wanted != IGNORED_LABEL]].sum()), logits, labels
        mean = functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        weight = (labels != IGNORED_LABEL).sum() / self.unit
        weight = (weight > 0) * len(labels) if is_whole else weight
        return (mean * weight, weight), logits, labels

    def labels(self, y: torch.Tensor, output_axes: int) -> torch.Tensor:
        """A model that gives one guess for a row of tokens guesses the last."""
        if self.is_one_hot:
            return y.long().argmax(-1)
        return (y[:, -1] if output_axes == y.dim() == 2 else y).long()

    def _like(self, outputs: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if self.image_targets:
            y = y.view(len(y), *self.image_targets).permute(0, 3, 1, 2)
        given, wanted = ([size for size in tensor.shape[1:] if size != 1] for tensor in (y, outputs))
        if outputs.numel() != y.numel() or (given != wanted and min(len(given), len(wanted)) > 1):
            raise _misfit(outputs, y)
        return y.reshape(outputs.shape)


def main_output(outputs: Any) -> torch.Tensor:
    """Of several, the one that is called logits, or else the first that is not a single number."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        outputs = outputs["logits"]
    found = next((tensor for _, tensor in named_tensors(outputs) if tensor.dim() or tensor is outputs), None)
    if found is None:
        raise BadValue("the model's output holds no tensor; name your own loss")
    return found


def _misfit(outputs: torch.Tensor, y: torch.Tensor) -> BadValue:
    return BadValue(f"the model gives shape {tuple(outputs.shape)}, but the targets have {tuple(y.shape)}")
