"""What dense and convolutional layers share: initial weights, a bias, and spectral normalisation."""

import math
from dataclasses import dataclass
from typing import Literal

from mesh.kernels.basic.elementwise import Elementwise, copy, elementwise
from mesh.kernels.basic.reductions import Reduce, reduce
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.linalg.matmul import matmul
from mesh.kernels.linalg.spectral import rescale, to_unit
from mesh.views.engine.parameters import Parameter
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Layer, Site

_BSSN_GAIN = 1.2


def xavier_bound(fan_in: float, fan_out: float) -> float:
    return math.sqrt(6 / (fan_in + fan_out))


@dataclass(frozen=True, kw_only=True)
class Weighted(Layer):
    """The weight is kept as taps x rows x columns, and PyTorch keeps it as columns x rows x taps."""

    bias: bool = True
    init: Literal["auto", "xavier", "he"] = "auto"
    norm: Literal["none", "sn", "bssn"] = "none"

    def declare(self, site: Site, shape: Shape, fan_in: float, fan_out: float, outputs: int) -> None:
        is_he = site.before_rectifier if self.init == "auto" else self.init == "he"
        *taps, rows, columns = range(len(shape))
        bound = xavier_bound(fan_in, 0 if is_he else fan_out)
        site.declare(Parameter("weight", shape, bound, torch_axes=(columns, rows, *taps)))
        if self.bias:
            site.declare(Parameter("bias", (outputs,)))
        if self.norm != "none":
            site.declare(Parameter("weight_u", (shape[columns],), 1.0, is_statistic=True))
        if self.norm == "bssn":
            site.declare(Parameter("weight_u2", (shape[rows],), 1.0, is_statistic=True))

    def weight_and_bias(self, tape: Tape) -> tuple[Value, Value | None]:
        weight = self.own(tape, "weight")
        bias = self.own(tape, "bias") if self.bias else None
        return weight if self.norm == "none" else self._normalized(tape, weight), bias

    def _normalized(self, tape: Tape, weight: Value) -> Value:
        """The vectors of the power iteration count as constants, so sigma's gradient is `direction`."""
        plan, w = tape.plan, weight.data
        stack, gain = w.reshape(-1, *w.shape[-2:]), _BSSN_GAIN if self.norm == "bssn" else 1.0
        sigma, direction = self._iterate(tape, "weight_u", stack)
        if self.norm == "bssn":
            turned = plan.make(stack.transpose(), lambda out: copy(stack.transpose(), out))
            first, second = (sigma, direction), self._iterate(tape, "weight_u2", turned)
            sigma = plan.make(sigma, lambda out: elementwise(Elementwise.MIX, out, first[0], second[0], 0.5))
            direction = plan.make(
                stack, lambda out: elementwise(Elementwise.MIX, out, first[1], second[1].transpose(), 0.5)
            )

        def derivative(x: Tensor, dot_with: Tensor, along: Tensor) -> Tensor:
            dots = plan.buffer(x.size // w.size)
            plan.add(reduce(Reduce.DOT, x, w.size, dots, dot_with))
            return plan.make(x, lambda out: rescale(x, sigma, dots, along, out, dots.size, w.size, gain))

        def vjp(g: Tensor) -> Tensor:
            return derivative(tape.by_shard(g), w, direction).reshape(tape.batch.shards, 1, -1)

        scaled = plan.make(w, lambda out: rescale(w, sigma, None, None, out, 1, w.size, gain))
        return tape.result(scaled, Edge(weight, lambda tangent: derivative(tangent, direction, w), vjp))

    def _iterate(self, tape: Tape, name: str, stack: Tensor) -> tuple[Tensor, Tensor]:
        """One power iteration from the stored u: v = unit(W u), u = unit(v W). Returns |v W| and v u."""
        plan, matrix = tape.plan, stack.reshape(-1, stack.shape[2])

        def unit_product(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
            raw, unit, norm = plan.buffer(1, b.shape[1]), plan.buffer(1, b.shape[1]), plan.buffer(1)
            plan.add(matmul(a, b, raw), to_unit(raw, unit, norm, raw.size))
            return unit, norm

        v, _ = unit_product(self.own(tape, name).data.reshape(1, -1), matrix.transpose())
        u, sigma = unit_product(v, matrix)
        tape.propose(f"{self.name}.{name}", u[0].broadcast(tape.batch.shards))
        return sigma, plan.make(stack, lambda out: matmul(v.transpose(), u, out.reshape(*matrix.shape)))
