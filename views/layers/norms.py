"""Batch and layer normalisation, each with a weight and a bias for the last axis."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal

from mesh.kernels.common.tilings import group_for_row
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.nn import batch_norm, layer_norm
from mesh.kernels.nn.columns import Term, affine
from mesh.schema import Range
from mesh.views.engine.parameters import Parameter
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Layer, Site, shift_edge


@dataclass(frozen=True, kw_only=True)
class _Norm(Layer):
    is_transparent = True
    eps: Annotated[float, Range(1e-30, 1)] = 1e-5

    def fit(self, site: Site) -> Shape:
        site.declare(Parameter("weight", site.shape[-1:], fill=1.0))
        site.declare(Parameter("bias", site.shape[-1:]))
        return site.shape


def _scaled(tape: Tape, x: Tensor, scale: Tensor) -> Tensor:
    return tape.plan.make(x, lambda out: affine(x, scale, None, out))


class LayerNorm(_Norm):
    decodes = True

    def forward(self, tape: Tape, x: Value) -> Value:
        plan, width = tape.plan, x.data.shape[-1]
        scale, shift = self.own(tape, "weight"), self.own(tape, "bias")
        rows, group = x.data.size // width, group_for_row(width)
        standard, inverse, y = plan.buffer(*x.data.shape), plan.buffer(rows), plan.buffer(*x.data.shape)
        tensors = x.data, scale.data, shift.data, standard, inverse, y
        plan.add(layer_norm.normalize(*tensors, rows, width, self.eps, tuning=group))

        def through(g: Tensor, gain: Tensor | None) -> Tensor:
            return plan.make(
                g,
                lambda out: layer_norm.derivative(g, gain, standard, inverse, out, rows, width, tuning=group),
            )

        return tape.result(
            y,
            Edge(x, lambda t: _scaled(tape, through(t, None), scale.data), lambda g: through(g, scale.data)),
            Edge(
                scale,
                lambda t: _scaled(tape, standard, t),
                lambda g: tape.column_sums(g, width, Term.PRODUCT, standard),
            ),
            shift_edge(tape, shift, y),
        )


@dataclass(frozen=True, kw_only=True)
class BatchNorm(_Norm):
    mode: Literal["train", "compute", "inference"] = "train"
    momentum: Annotated[float, Range(0, 1)] = 0.1

    def fit(self, site: Site) -> Shape:
        shape, changes = super().fit(site), self.mode == "train"
        site.declare(Parameter("running_mean", shape[-1:], is_statistic=True, changes=changes))
        site.declare(Parameter("running_var", shape[-1:], fill=1.0, is_statistic=True, changes=changes))
        return shape

    def forward(self, tape: Tape, x: Value) -> Value:
        plan, width = tape.plan, x.data.shape[-1]
        scale, shift = self.own(tape, "weight"), self.own(tape, "bias")
        cursor, shards, examples = tape.batch
        sizes = shards, examples, x.data.size // tape.examples // width, width
        is_measured = self.mode == "compute" or (self.mode == "train" and tape.training)
        mean, inverse = self._moments(tape, x.data, sizes, is_measured)
        standard, y = plan.buffer(*x.data.shape), plan.buffer(*x.data.shape)
        plan.add(
            batch_norm.normalize(x.data, mean, inverse, scale.data, shift.data, cursor, standard, y, *sizes)
        )
        # The input's gradient needs the same two sums that are the parameters' gradients.
        sums = cache(lambda g: tape.column_sums(g, width))
        dots = cache(lambda g: tape.column_sums(g, width, Term.PRODUCT, standard))

        def through(g: Tensor) -> Tensor:
            totals = (tape.by_shard(sums(g)), tape.by_shard(dots(g))) if is_measured else (None, None)
            return plan.make(
                g,
                lambda out: batch_norm.derivative(
                    g, standard, *totals, inverse, scale.data, cursor, out, *sizes
                ),
            )

        shifting = shift_edge(tape, shift, y)
        return tape.result(
            y,
            Edge(x, through, through),
            Edge(scale, lambda t: _scaled(tape, standard, t), dots),
            shifting and shifting._replace(vjp=sums),
        )

    def _moments(self, tape: Tape, x: Tensor, sizes: Shape, is_measured: bool) -> tuple[Tensor, Tensor]:
        plan, shards, width, names = tape.plan, sizes[0], sizes[3], ("running_mean", "running_var")
        sums = tape.by_shard(tape.column_sums(x, width)) if is_measured else None
        spreads = tape.by_shard(tape.column_sums(x, width, Term.SPREAD, sums)) if is_measured else None
        is_tracked = any(tape.tracks(f"{self.name}.{name}") for name in names)
        old = [self.own(tape, name).data for name in names]
        new = [plan.buffer(shards, width) if is_tracked else None for _ in names]
        mean, inverse = plan.buffer(shards, width), plan.buffer(shards, width)
        tensors = sums, spreads, *old, tape.batch.cursor, mean, inverse, *new
        plan.add(batch_norm.moments(*tensors, *sizes, self.eps, self.momentum))
        for name, proposal in zip(names, new, strict=True):
            if proposal:
                tape.propose(f"{self.name}.{name}", proposal)
        return mean, inverse
