"""Causal multi-head self-attention, with the parameters of PyTorch's MultiheadAttention."""

import math
from dataclasses import dataclass

from mesh.errors import BadValue
from mesh.kernels.basic.elementwise import add
from mesh.kernels.common.tilings import group_for_row
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.linalg.matmul import matmul
from mesh.kernels.nn import softmax
from mesh.views.engine.parameters import Parameter
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Layer, Site
from mesh.views.layers.dense import project
from mesh.views.layers.weighted import xavier_bound
from mesh.views.spec.features import Size


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    heads: Size

    def fit(self, site: Site) -> Shape:
        _, width = site.require_axes("positions", "features")
        if width % self.heads:
            raise BadValue(f"the features of {site.shape} do not divide among {self.heads} heads")
        for prefix, units in (("in_proj_", 3 * width), ("out_proj.", width)):
            site.declare(
                Parameter(f"{prefix}weight", (width, units), xavier_bound(width, units), torch_axes=(1, 0))
            )
            site.declare(Parameter(f"{prefix}bias", (units,)))
        return site.shape

    def forward(self, tape: Tape, x: Value) -> Value:
        projected = project(tape, x, self.own(tape, "in_proj_weight"), self.own(tape, "in_proj_bias"))
        mixed = self._attend(tape, projected)
        return project(tape, mixed, self.own(tape, "out_proj.weight"), self.own(tape, "out_proj.bias"))

    def _attend(self, tape: Tape, projected: Value) -> Value:
        plan, (examples, positions, triple) = tape.plan, projected.data.shape
        depth, group = triple // 3 // self.heads, group_for_row(positions)
        sizes = examples * self.heads * positions, positions, 1 / math.sqrt(depth)

        def by_head(tensor: Tensor) -> list[Tensor]:
            """The one or three parts along the last axis, each as (examples, heads, positions, depth)."""
            parts = tensor.reshape(examples, positions, -1, self.heads, depth).permute(2, 0, 3, 1, 4)
            return [parts[i] for i in range(parts.shape[0])]

        def scores(a: Tensor, b: Tensor) -> Tensor:
            out = plan.buffer(examples, self.heads, positions, positions)
            plan.add(matmul(a, b.transpose(), out))
            return out

        def mix(shares: Tensor, values: Tensor) -> Tensor:
            out = plan.buffer(examples, positions, triple // 3)
            plan.add(matmul(shares, values, *by_head(out)))
            return out

        def through_softmax(g: Tensor) -> Tensor:
            return plan.make(g, lambda out: softmax.derivative(g, p, out, *sizes, tuning=group))

        def total(a: Tensor, b: Tensor) -> Tensor:
            return plan.make(a, lambda out: add(a, b, out))

        def jvp(tangent: Tensor) -> Tensor:
            tq, tk, tv = by_head(tangent)
            return total(mix(through_softmax(total(scores(tq, k), scores(q, tk))), v), mix(p, tv))

        def vjp(g: Tensor) -> Tensor:
            out, (heads,) = plan.buffer(*projected.data.shape), by_head(g)
            dq, dk, dv = by_head(out)
            plan.add(matmul(p.transpose(), heads, dv))
            ds = through_softmax(scores(heads, v))
            plan.add(matmul(ds, k, dq), matmul(ds.transpose(), q, dk))
            return out

        q, k, v = by_head(projected.data)
        raw = scores(q, k)
        p = plan.make(raw, lambda out: softmax.causal(raw, out, *sizes, tuning=group))
        return tape.result(mix(p, v), Edge(projected, jvp, vjp))
