"""Embeddings of tokens and of their positions. Both start with unit variance, as PyTorch's do."""

import math
from dataclasses import dataclass

from mesh.errors import BadValue
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.linalg.matmul import pieces_for
from mesh.kernels.nn.columns import affine
from mesh.kernels.nn.embedding import collect, look_up
from mesh.views.engine.parameters import Parameter
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Layer, Site, shift_edge
from mesh.views.spec.features import Size

_BOUND = math.sqrt(3)


@dataclass(frozen=True, kw_only=True)
class Embedding(Layer):
    decodes = True
    dim: Size

    def fit(self, site: Site) -> Shape:
        if not site.vocabulary:
            raise BadValue("it takes token ids, so it must be the first layer")
        (positions,) = site.require_axes("positions")
        site.declare(Parameter("weight", (site.vocabulary, self.dim), _BOUND))
        return positions, self.dim

    def forward(self, tape: Tape, x: Value) -> Value:
        plan, shards, ids, table = tape.plan, tape.batch.shards, x.data, self.own(tape, "weight")

        def rows_of(matrix: Tensor) -> Tensor:
            out = plan.buffer(*ids.shape, self.dim)
            plan.add(look_up(ids, matrix, out, ids.size, *matrix.shape))
            return out

        def vjp(g: Tensor) -> Tensor:
            count = ids.size // shards
            out = plan.buffer(shards, pieces_for(count, table.data.size), *table.data.shape)
            plan.add(collect(ids, g, out, shards, count, *out.shape[1:]))
            return out

        return tape.result(rows_of(table.data), Edge(table, rows_of, vjp))


class PositionEmbedding(Layer):
    decodes = True

    def fit(self, site: Site) -> Shape:
        site.declare(Parameter("weight", site.require_axes("positions", "features"), _BOUND))
        return site.shape

    def forward(self, tape: Tape, x: Value) -> Value:
        table = self.own(tape, "weight")
        rows = tape.decoding.rows_of(tape.plan, table.data, x.data.shape[1]) if tape.decoding else table.data
        y = tape.plan.make(x.data, lambda out: affine(x.data, None, rows, out))
        return tape.result(y, Edge(x, lambda t: t, lambda g: g), shift_edge(tape, table, y))
