"""The dense layer, over the last axis."""

import math
from dataclasses import dataclass

from mesh.errors import BadValue
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Site, shift_edge
from mesh.views.layers.weighted import Weighted
from mesh.views.spec.features import Size


@dataclass(frozen=True, kw_only=True)
class Dense(Weighted):
    decodes = True
    units: Size

    def fit(self, site: Site) -> Shape:
        *outer, inputs = site.shape
        if len(outer) > 1:
            flat = (math.prod(site.shape),)
            raise BadValue(f"it takes a vector such as {flat} or a sequence, not {site.shape}; add a flatten")
        self.declare(site, (inputs, self.units), inputs, self.units, self.units)
        return (*outer, self.units)

    def forward(self, tape: Tape, x: Value) -> Value:
        return project(tape, x, *self.weight_and_bias(tape))


def project(tape: Tape, x: Value, weight: Value, bias: Value | None) -> Value:
    """The weight is kept as inputs x units, so that two of the three products read it along its rows."""
    shards, (inputs, units) = tape.batch.shards, weight.data.shape

    def times(rows: Tensor, matrix: Tensor, shift: Tensor | None = None) -> Tensor:
        out = tape.plan.buffer(*rows.shape[:-1], matrix.shape[1])
        tape.products.by(matrix)(rows.reshape(-1, matrix.shape[0]), out.reshape(-1, matrix.shape[1]), shift)
        return out

    def vjp_weight(g: Tensor) -> Tensor:
        return tape.products.in_pieces(
            x.data.reshape(shards, -1, inputs).transpose(), g.reshape(shards, -1, units)
        )

    y = times(x.data, weight.data, bias.data if bias else None)
    return tape.result(
        y,
        Edge(x, lambda tangent: times(tangent, weight.data), lambda g: times(g, weight.data.transpose())),
        shift_edge(tape, bias, y),
        Edge(weight, lambda tangent: times(x.data, tangent), vjp_weight),
    )
