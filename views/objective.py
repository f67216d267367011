"""A job's loss: whether the model fits the targets, and the launches that compare them."""

from mesh.errors import BadValue
from mesh.kernels.batches import gather_targets
from mesh.kernels.losses import cross_entropy, squared_error
from mesh.kernels.tensor import Tensor
from mesh.views.data import Data
from mesh.views.model import Model
from mesh.views.plan import Plan

_KERNELS = {"cross_entropy": cross_entropy, "mse": squared_error}


class Objective:
    def __init__(self, loss: str, model: Model, data: Data) -> None:
        self._kernel = _KERNELS[loss]
        #: How many terms one example adds to the mean.
        self.terms = 1 if data.features.is_classifier else model.outputs
        gives = f"the last layer gives shape {model.output_shape}"
        if not data.features.is_classifier:
            if model.outputs != data.train.y.shape[1]:
                raise BadValue(f"{gives}, but the targets have shape {data.train.y.shape[1:]}")
        elif data.features.classes:
            if model.output_shape != (len(data.features.classes),):
                shown = ", ".join(map(repr, data.features.classes[:12]))
                raise BadValue(f"{gives}, but the data has {len(data.features.classes)} classes: {shown}")
        else:
            top = max(int(examples.y.max()) for examples in (data.train, data.test) if examples)
            if len(model.output_shape) != 1 or top >= model.outputs:
                raise BadValue(f"{gives}, but labels go from 0 to {top}, which needs shape {(top + 1,)}")

    def plan(self, plan: Plan, outputs: Tensor, targets: Tensor, cursor: Tensor) -> tuple[Tensor, Tensor]:
        """Return each example's loss, and the gradient of their sum with respect to `outputs`."""
        wanted = plan.buffer(plan.examples, targets.shape[1], dtype=targets.dtype)
        losses, gradient = plan.buffer(plan.examples), plan.buffer(*outputs.shape)
        plan.add(gather_targets(targets, cursor, wanted))
        plan.add(self._kernel(outputs.reshape(plan.examples, -1), wanted, cursor, losses, gradient))
        return losses, gradient
