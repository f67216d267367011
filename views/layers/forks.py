"""Layers that join the input with an earlier layer's output, whose gradients then add."""

from dataclasses import dataclass
from typing import Annotated

from mesh.errors import BadValue
from mesh.kernels.basic.elementwise import Elementwise, copy, elementwise
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.schema import Range
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Layer, Site


@dataclass(frozen=True, kw_only=True)
class Add(Layer):
    decodes = True
    from_: str
    beta: Annotated[float, Range(-3e38, 3e38)] = 1.0

    def fit(self, site: Site) -> Shape:
        if site.earlier[self.from_] != site.shape:
            raise BadValue(f"it cannot add {site.shape} and the {site.earlier[self.from_]} of {self.from_!r}")
        return site.shape

    def forward(self, tape: Tape, x: Value) -> Value:
        plan, saved = tape.plan, tape.outputs[self.from_]

        def scaled(g: Tensor) -> Tensor:
            if self.beta == 1:
                return g
            return plan.make(g, lambda out: elementwise(Elementwise.SCALE, out, g, s=self.beta))

        y = plan.buffer(*x.data.shape)
        plan.add(elementwise(Elementwise.SCALE_ADD, y, x.data, saved.data, self.beta))
        return tape.result(y, Edge(x, scaled, scaled), Edge(saved, lambda t: t, lambda g: g))


@dataclass(frozen=True, kw_only=True)
class Cat(Layer):
    decodes = True
    from_: str

    def fit(self, site: Site) -> Shape:
        saved = site.earlier[self.from_]
        if saved[:-1] != site.shape[:-1]:
            raise BadValue(
                f"{site.shape} and the {saved} of {self.from_!r} may differ only in their last axis"
            )
        return (*saved[:-1], site.shape[-1] + saved[-1])

    def forward(self, tape: Tape, x: Value) -> Value:
        plan, saved = tape.plan, tape.outputs[self.from_]
        *outer, first = x.data.shape
        y = plan.buffer(*outer, first + saved.data.shape[-1])

        def join(part: Value, start: int) -> Edge:
            def columns(whole: Tensor) -> Tensor:
                return whole.narrow(len(outer), start, part.data.shape[-1])

            def jvp(tangent: Tensor) -> Tensor:
                whole = plan.make(y, lambda out: elementwise(Elementwise.FILL, out))
                plan.add(copy(tangent, columns(whole)))
                return whole

            plan.add(copy(part.data, columns(y)))
            return Edge(part, jvp, lambda g: plan.make(part.data, lambda out: copy(columns(g), out)))

        return tape.result(y, join(x, 0), join(saved, first))
