"""Layers that only rearrange. An image is kept as H, W, C, and counted in PyTorch's order: C, H, W."""

import math
from dataclasses import dataclass
from typing import Annotated

from mesh.errors import BadValue
from mesh.kernels.basic.elementwise import copy
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.schema import Range
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Layer, Site


class Flatten(Layer):
    is_transparent = True

    def fit(self, site: Site) -> Shape:
        return (math.prod(site.shape),)

    def forward(self, tape: Tape, x: Value) -> Value:
        return _reshaped(tape, x, (x.data.size // tape.examples,))


@dataclass(frozen=True, kw_only=True)
class Reshape(Layer):
    is_transparent = True
    #: One length may be -1, for whatever fits.
    shape: Annotated[tuple[Annotated[int, Range(-1, 2**31 - 1)], ...], Range(1, 3)]

    def fit(self, site: Site) -> Shape:
        size = math.prod(site.shape)
        if 0 in self.shape or self.shape.count(-1) > 1 or math.prod(self._output(size)) != size:
            raise BadValue(f"it cannot turn {site.shape} into {self.shape}")
        return self._output(size)

    def forward(self, tape: Tape, x: Value) -> Value:
        return _reshaped(tape, x, self._output(x.data.size // tape.examples))

    def _output(self, size: int) -> Shape:
        return tuple(size // -math.prod(self.shape) if n == -1 else n for n in self.shape)


def _reshaped(tape: Tape, x: Value, shape: Shape) -> Value:
    def swapped(tensor: Tensor, rows: int) -> Tensor:
        turned = tensor.reshape(tape.examples, rows, -1).transpose()
        return tensor if 1 in turned.shape[1:] else tape.plan.make(turned, lambda out: copy(turned, out))

    def convert(tensor: Tensor, to: Shape) -> Tensor:
        if len(tensor.shape) == 4:
            tensor = swapped(tensor, tensor.shape[1] * tensor.shape[2])
        return (swapped(tensor, to[2]) if len(to) == 3 else tensor).reshape(tape.examples, *to)

    edge = Edge(x, lambda tangent: convert(tangent, shape), lambda g: convert(g, x.data.shape[1:]))
    return tape.result(convert(x.data, shape), edge)
