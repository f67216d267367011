"""A job's layers, checked against the data's shape and planned forward and backward."""

import math
from typing import Any

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.batches import gather_inputs
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Tier
from mesh.schema import choose, parse
from mesh.views.features import Features
from mesh.views.job import ModelSpec
from mesh.views.layers import LAYERS, Layer
from mesh.views.layout import Layout, Parameter
from mesh.views.plan import Plan


class Model:
    def __init__(self, spec: ModelSpec, features: Features, tier: Tier) -> None:
        self.features = features
        self.layers = [_layer(index, table) for index, table in enumerate(spec.layers)]
        parameters: list[Parameter] = []
        self._first_trained = len(self.layers)
        shape = features.shape
        for index, layer in enumerate(self.layers):
            where = f"model.layers[{index}] ({spec.layers[index]['type']})"
            if any(earlier.name == layer.name for earlier in self.layers[:index]):
                raise BadValue(f"{where}: the name {layer.name!r} is taken")
            try:
                output = layer.output_shape(shape)
            except BadValue as error:
                raise BadValue(f"{where}: {error}") from error
            parameters += layer.parameters(
                shape, any(n.is_rectifier for n in self.layers[index + 1 : index + 2])
            )
            self._first_trained = min(self._first_trained, index) if parameters else self._first_trained
            shape = output
        if not parameters:
            raise BadValue("model.layers has nothing to train; add a dense layer")
        self.output_shape, self.outputs = shape, math.prod(shape)
        self.layout = Layout(parameters)
        self._shift, self._scale = (
            tier.upload(np.broadcast_to(np.array(values, np.float32), features.shape).flatten())
            for values in (features.shift, features.scale)
        )

    def forward(self, plan: Plan, data: Tensor, cursor: Tensor) -> list[Tensor]:
        """Plan the pass over the rows of `data` that `cursor` names. Return the input, then each output."""
        values = [plan.buffer(plan.examples, *self.features.shape)]
        plan.add(gather_inputs(data, self._shift, self._scale, cursor, values[0]))
        for layer in self.layers:
            values.append(layer.forward(plan, values[-1]))
        return values

    def backward(self, plan: Plan, values: list[Tensor], gradient: Tensor) -> None:
        for index in reversed(range(self._first_trained, len(self.layers))):
            layer, x, y = self.layers[index], values[index], values[index + 1]
            layer.weight_gradients(plan, x, gradient)
            if index > self._first_trained:
                gradient = layer.input_gradient(plan, x, y, gradient)


def _layer(index: int, table: dict[str, Any]) -> Layer:
    where, keys = f"model.layers[{index}]", {"name": str(index), **table}
    kind = keys.pop("type", None)
    if kind is None:
        raise BadValue(f"{where}.type is missing")
    return parse(LAYERS[choose(kind, LAYERS, f"{where}.type")], keys, where)
