"""Layers that treat each element alone. Their derivative is the same launch in both directions."""

import zlib
from dataclasses import dataclass
from typing import Annotated, ClassVar

from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.activations import Curve, activate, derivative
from mesh.kernels.nn.dropout import CHANCES, drop
from mesh.schema import Range
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Layer

Slope = Annotated[float, Range(-1e6, 1e6)]


class Identity(Layer):
    is_transparent = decodes = True

    def forward(self, tape: Tape, x: Value) -> Value:
        return x


class Activation(Layer):
    curve: ClassVar[Curve]
    slope, decodes = 0.0, True

    def forward(self, tape: Tape, x: Value) -> Value:
        y = tape.plan.make(x.data, lambda out: activate(self.curve, x.data, out, out.size, self.slope))
        at = y if self.curve.slope_is_of_output else x.data

        def through(g: Tensor) -> Tensor:
            return tape.plan.make(g, lambda out: derivative(self.curve, at, g, out, out.size, self.slope))

        return tape.result(y, Edge(x, through, through))


class Logistic(Activation):
    curve = Curve.LOGISTIC


class Tanh(Activation):
    curve = Curve.TANH


class Sink(Activation):
    curve = Curve.SINK


class Relu(Activation):
    curve, is_rectifier = Curve.RELU, True


class Gelu(Activation):
    curve, is_rectifier = Curve.GELU, True


@dataclass(frozen=True, kw_only=True)
class Prelu(Activation):
    curve, is_rectifier = Curve.LEAKY, True
    slope: Slope = 0.01


@dataclass(frozen=True, kw_only=True)
class LeakyRelu(Prelu):
    slope: Slope = 0.2


@dataclass(frozen=True, kw_only=True)
class Dropout(Layer):
    is_transparent = decodes = True
    p: Annotated[float, Range(0, 1)] = 0.5

    def forward(self, tape: Tape, x: Value) -> Value:
        if not tape.training or not self.p:
            return x
        sizes = tape.examples, x.data.size // tape.examples
        chance = zlib.crc32(self.name.encode()), round(self.p * CHANCES), 1 / (1 - self.p or 1)

        def through(g: Tensor) -> Tensor:
            return tape.plan.make(g, lambda out: drop(g, tape.batch.cursor, out, *sizes, *chance))

        return tape.result(through(x.data), Edge(x, through, through))
