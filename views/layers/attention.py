"""Causal multi-head self-attention, with the parameters of PyTorch's MultiheadAttention."""

from dataclasses import dataclass

from mesh.errors import BadValue
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.views.engine.attention import attention_for
from mesh.views.engine.parameters import Parameter
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Layer, Site
from mesh.views.layers.dense import project
from mesh.views.layers.weighted import xavier_bound
from mesh.views.spec.features import Size


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    decodes = True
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
        plan, (examples, positions, triple), decoding = tape.plan, projected.data.shape, tape.decoding
        width, depth = triple // 3, triple // 3 // self.heads

        def by_head(tensor: Tensor) -> list[Tensor]:
            """The parts along the last axis, each as (examples, heads, positions, depth)."""
            parts = tensor.reshape(examples, tensor.shape[-2], -1, self.heads, depth).permute(2, 0, 3, 1, 4)
            return [parts[i] for i in range(parts.shape[0])]

        def jvp(tangent: Tensor) -> Tensor:
            attention.tangent(by_head(tangent), *by_head(out := plan.buffer(*y.shape)))
            return out

        def vjp(g: Tensor) -> Tensor:
            attention.backward(*by_head(g), *by_head(out := plan.buffer(*projected.data.shape)))
            return out

        q, k, v = by_head(projected.data)
        if decoding:
            met = decoding.remember(plan, self.name, projected.data[0].narrow(1, width, 2 * width))
            k, v = by_head(met) if decoding.place else (k, v)
        attention = attention_for(tape.precision, depth)(plan, q, k, v, decoding.place if decoding else None)
        attention.forward(*by_head(y := plan.buffer(examples, positions, width)))
        return tape.result(y, Edge(projected, jvp, vjp))
