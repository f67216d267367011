"""A job's loss: whether the model fits the targets, and the launches that compare them."""

import math

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.basic.batches import gather
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.class_weights import weigh_classes
from mesh.kernels.nn.cross_entropy import cross_entropy
from mesh.kernels.nn.losses import Loss, compare
from mesh.program import Floats
from mesh.views.data.datasets import Data, Examples
from mesh.views.engine.tape import Tape
from mesh.views.model.model import Model

_REARRANGING = ("flatten", "reshape", "linear", "max_pool")


class Objective:
    def __init__(self, loss: str, model: Model, class_weights: Floats | None = None) -> None:
        """`class_weights` count in training alone."""
        self.class_weights = class_weights
        self.model, self._loss = model, Loss.__members__.get(loss.upper())
        self.is_plain_cross_entropy = self._loss is None and class_weights is None
        #: How many terms one example adds to the mean.
        self.terms = math.prod(model.output_shape[:-1]) if self._loss is None else model.outputs
        self.target_type = np.int32 if self._loss is None else np.float32
        last = next((placed for placed in reversed(model.placed) if placed.type not in _REARRANGING), None)
        if self._loss is Loss.BCE and not (last and last.type in ("logistic", "sink")):
            raise BadValue(
                "the loss bce takes probabilities: end with a logistic layer, or use bce_with_logits"
            )

    def check(self, data: Data) -> None:
        shape, features = self.model.output_shape, data.features
        gives = f"the last layer gives shape {shape}"
        labelled = [examples.y for examples in data.sets if isinstance(examples, Examples)]
        if not labelled:
            if shape not in (one := (features.vocabulary,), every := (*features.shape, features.vocabulary)):
                raise BadValue(f"{gives}, but the next token needs {one}, and every position's needs {every}")
        elif self._loss is not None:
            if self.model.outputs != labelled[0].shape[1]:
                raise BadValue(f"{gives}, but the targets have shape {labelled[0].shape[1:]}")
            if self._loss >= Loss.BCE and any(y.min() < 0 or y.max() > 1 for y in labelled):
                raise BadValue("binary cross-entropy needs targets from 0 to 1")
        elif features.classes:
            if shape != (len(features.classes),):
                shown = ", ".join(map(repr, features.classes[:12]))
                raise BadValue(f"{gives}, but the data has {len(features.classes)} classes: {shown}")
        else:
            top = max(int(y.max()) for y in labelled)
            if len(shape) != 1 or top >= shape[0]:
                raise BadValue(f"{gives}, but labels go from 0 to {top}, which needs shape {(top + 1,)}")

    def wanted(self, tape: Tape, targets: Tensor) -> Tensor:
        """The batch's own targets."""
        out = tape.plan.buffer(tape.examples, self.terms, dtype=self.target_type)
        tape.plan.add(gather(targets, tape.batch.cursor, out))
        return out

    def plan(self, tape: Tape, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the losses, with a row for each example, and their sum's gradient for `outputs`."""
        plan, cursor, examples = tape.plan, tape.batch.cursor, tape.examples
        wanted = self.wanted(tape, targets)
        losses = plan.buffer(examples, self.terms if self._loss is None else 1)
        gradient = plan.buffer(*outputs.shape)
        if self._loss is None:
            logits = outputs.reshape(losses.size, -1)
            plan.add(cross_entropy(logits, wanted, losses, gradient, cursor=cursor, each=self.terms))
            if tape.training and (weights := self.class_weights) is not None:
                table = plan.arena.constant("class weights", lambda backend: backend.upload(weights))
                plan.add(weigh_classes(wanted, table, losses, gradient, *logits.shape, table.size))
        else:
            plan.add(compare(self._loss, outputs.reshape(examples, -1), wanted, cursor, losses, gradient))
        return losses, gradient
