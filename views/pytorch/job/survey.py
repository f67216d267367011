"""Look through a job's data before training: what its targets mean, and which examples would fail later."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array
from mesh.views.data.classes import class_weights
from mesh.views.pytorch.datasets import DataSet
from mesh.views.pytorch.job.examples import FromFiles, TorchData, inputs_and_targets, without_labels
from mesh.views.pytorch.job.module import UserModule
from mesh.views.pytorch.job.objective import Objective, main_output
from mesh.views.pytorch.losses import IGNORED_LABEL
from mesh.views.pytorch.nested import named_tensors, to_device


def survey(objective: Objective, user: UserModule, data: TorchData, rows: int, shards: int) -> None:
    """Set the objective's fields, and add to the module's corrections. A shard has `rows` examples."""
    train, is_built_in = data.train, not (user.own_loss or objective.model_loss)
    objective.is_collated = isinstance(train, DataSet) and train.collate is not None
    first = train.fetch(np.arange(min(train.count, rows)))
    y, outputs, classes = inputs_and_targets(first)[1], None, 0
    if not isinstance(y, torch.Tensor):
        y = None
    elif is_built_in or (objective.model_loss and not y.is_floating_point()):
        outputs, is_from_linear = _first_outputs(objective, user, first)
        if objective.model_loss:
            classes = 0 if outputs is None else outputs.shape[-1]
        elif outputs is not None and objective.name != "cross_entropy":
            objective.unit = max(y[0].numel(), 1)
            _read_image_targets(objective, user, train, outputs)
        elif outputs is not None and not (y.is_floating_point() and y.shape == outputs.shape):
            is_stream = isinstance(train, FromFiles) and train.is_stream
            objective.has_classes_first = not is_stream and _has_classes_first(outputs, y, is_from_linear)
            classes = outputs.shape[1 if objective.has_classes_first else -1]
            if isinstance(train, DataSet) and y.dim() == outputs.dim() and y.shape[-1] > 1:
                objective.is_one_hot = all(_is_one_hot(labels) for _, labels in _targets(train, rows))
                user.corrections += ["one-hot targets were read as their last column"] * objective.is_one_hot
            objective.unit = max(int((objective.labels(y[:1], outputs.dim()) != IGNORED_LABEL).sum()), 1)
    for source, name in (
        (train, "data.train"),
        (data.validation, "data.validation"),
        (data.test, "data.test"),
    ):
        if isinstance(source, FromFiles) and classes:
            _require_known(torch.tensor([int(source.targets.max())]), classes, name)
        elif isinstance(source, DataSet):
            counts = set()
            for indices, targets in _targets(source, rows):
                if classes and outputs is not None:
                    labels = objective.labels(targets, outputs.dim()) if is_built_in else targets
                    _require_known(labels, classes, name, indices, allows_negative=not is_built_in)
                    counts.update((labels != IGNORED_LABEL).reshape(len(labels), -1).sum(1).unique().tolist())
            if source is train and is_built_in and len(counts) > 1 and shards > 1:
                user.corrections.append("shards were weighted by their examples, and not by their labels")
    if given := objective.spec.class_weights:
        if not classes or outputs is None:
            raise BadValue("model.class_weights needs targets that are class indices, and not probabilities")
        labels = _all_labels(objective, train, outputs.dim(), rows) if given == "balanced" else np.zeros(0)
        weights = class_weights(given, labels, data.features.classes, classes)
        objective.class_weights = torch.tensor(weights, device=user.runtime.device)


def _all_labels(objective: Objective, train: FromFiles | DataSet, output_axes: int, rows: int) -> Array:
    if isinstance(train, FromFiles):
        return train.targets
    batches = (train.fetch(np.arange(at, min(at + rows, train.count))) for at in range(0, train.count, rows))
    parts = [objective.labels(inputs_and_targets(batch)[1], output_axes).flatten() for batch in batches]
    labels: Array = torch.cat(parts).cpu().numpy()
    return np.extract(labels >= 0, labels)


def _first_outputs(objective: Objective, user: UserModule, batch: Any) -> tuple[torch.Tensor | None, bool]:
    """The logits or the predictions, and whether a Linear layer made them."""
    linear: deque[object] = deque([None], maxlen=1)

    def run(batch: Any) -> torch.Tensor | None:
        x, y = inputs_and_targets(batch := to_device(batch, user.runtime.device))
        if objective.model_loss:
            return objective.model_loss.guesses(objective.model_loss.with_outputs(batch)[1], y)[0]
        return main_output(user.forward(without_labels(x) if x is batch else x))

    with ExitStack() as stack:
        for module in user.modules.values():
            if isinstance(module, nn.Linear):
                stack.enter_context(module.register_forward_hook(lambda _m, _x, out: linear.append(out)))
        (outputs,) = user.infer("a trial step", run, [batch])
    return outputs, outputs is not None and linear[0] is outputs


def _has_classes_first(outputs: torch.Tensor, y: torch.Tensor, is_from_linear: bool) -> bool:
    if outputs.dim() < 3 or y.shape != outputs.shape[:1] + outputs.shape[2:]:
        return False
    if y.shape != outputs.shape[:-1]:
        return True
    if not is_from_linear:
        raise BadValue(
            f"the model gives shape {tuple(outputs.shape)}, so the classes could be along axis 1 or "
            "along the last axis. Name a loss of your own, which says which"
        )
    return False


def _read_image_targets(
    objective: Objective, user: UserModule, train: FromFiles | DataSet, outputs: torch.Tensor
) -> None:
    if isinstance(train, FromFiles) and (shape := train.image_targets):
        height, width, channels = shape
        if channels > 1 and outputs.shape[1:] == (channels, height, width):
            objective.image_targets = shape
            user.corrections.append("images as targets were not laid out as the inputs were")
        elif outputs.dim() == 4 and channels > 1 and outputs.shape[1:] != shape:
            raise BadValue(f"the model gives shape {tuple(outputs.shape)}, but each target has {shape}")


def _targets(dataset: DataSet, rows: int) -> Iterator[tuple[Array, Any]]:
    """Those of the examples that are cheap to look at. Raises BadValue if they cannot be stacked."""
    stretches, shapes = dataset.stretches(), None
    if dataset.collate:
        indices = np.concatenate(list(stretches))
        stretches = iter(np.array_split(indices, -(-len(indices) // rows)))
    for indices in stretches:
        batch = dataset.fetch(indices)
        own = [tuple(tensor.shape[1:]) for _, tensor in named_tensors(batch)]
        if own != (shapes := shapes or own) and rows > 1 and not dataset.collate:
            raise BadValue(
                f"example {indices[0]} of {dataset.name} has shapes {own}, and the first has {shapes}. "
                "If that is meant, name a function that pads them in data.collate"
            )
        yield indices, inputs_and_targets(batch)[1]


def _is_one_hot(y: torch.Tensor) -> bool:
    return bool(((y == 0) | (y == 1)).all() and (y.sum(-1) == 1).all())


def _require_known(
    labels: torch.Tensor, classes: int, name: str, indices: Array | None = None, allows_negative: bool = False
) -> None:
    strays = (labels >= classes) | ((labels < 0) & (labels != IGNORED_LABEL) & (not allows_negative))
    if strays.any():
        place = tuple(strays.nonzero()[0].tolist())
        where = (
            name
            if indices is None or len(labels) != len(indices)
            else f"example {indices[place[0]]} of {name}"
        )
        raise BadValue(
            f"{where} has the label {int(labels[place])}, but the model has only {classes} classes, from 0"
        )
