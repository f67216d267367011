"""Layers that change an image's size and have no weights."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.linalg.resampling import lanczos_taps, resample
from mesh.kernels.nn.pooling import pool, unpool
from mesh.schema import Range
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Layer, Site
from mesh.views.spec.features import Size


@dataclass(frozen=True, kw_only=True)
class MaxPool(Layer):
    is_transparent = True
    kernel: Size = 2
    #: None for the kernel's size.
    stride: Size | None = None

    def fit(self, site: Site) -> Shape:
        if min(site.require_axes("height", "width", "channels")[:2]) < self.kernel:
            raise BadValue(f"its window {(self.kernel, self.kernel)} does not fit into {site.shape}")
        return self._output(site.shape)

    def forward(self, tape: Tape, x: Value) -> Value:
        plan, shape = tape.plan, (tape.examples, *self._output(x.data.shape[1:]))
        sizes = *x.data.shape, *shape[1:3], self.kernel, self.stride or self.kernel

        def pick(source: Tensor, winners: Tensor) -> Tensor:
            return plan.make(winners, lambda out: pool(source, x.data, out, winners, *sizes))

        winners = plan.buffer(*shape, dtype=np.int32)
        edge = Edge(
            x,
            lambda tangent: pick(tangent, plan.buffer(*shape, dtype=np.int32)),
            lambda g: plan.make(x.data, lambda out: unpool(g, winners, out, *sizes)),
        )
        return tape.result(pick(x.data, winners), edge)

    def _output(self, shape: Shape) -> Shape:
        return (*((side - self.kernel) // (self.stride or self.kernel) + 1 for side in shape[:2]), shape[2])


@dataclass(frozen=True, kw_only=True)
class Lanczos(Layer):
    scale: Annotated[float, Range(1 / 64, 64)]
    a: Annotated[int, Range(1, 16)] = 3

    def fit(self, site: Site) -> Shape:
        height, width, channels = site.require_axes("height", "width", "channels")
        if math.frexp(self.scale)[0] != 0.5:
            raise BadValue(f"scale must be a power of two, such as 2 or 0.5, not {self.scale:g}")
        if (height * self.scale) % 1 or (width * self.scale) % 1:
            raise BadValue(
                f"it would turn {site.shape} into {(height * self.scale, width * self.scale, channels)}"
            )
        return int(height * self.scale), int(width * self.scale), channels

    def forward(self, tape: Tape, x: Value) -> Value:
        def along(images: Tensor, axis: int, backward: bool) -> Tensor:
            lengths = x.data.shape[axis], int(x.data.shape[axis] * self.scale)
            key = *lengths, self.a, backward
            taps = tape.plan.arena.constant(
                key, lambda backend: list(map(backend.upload, lanczos_taps(*key)))
            )
            outer, inner, length = images.shape[:axis], images.shape[axis + 1 :], lengths[not backward]
            out = tape.plan.buffer(*outer, length, *inner)
            sizes = math.prod(outer), images.shape[axis], length, math.prod(inner), taps[1].size
            tape.plan.add(resample(images, *taps, out, *sizes))
            return out

        def resize(images: Tensor) -> Tensor:
            return along(along(images, 2, False), 1, False)

        return tape.result(resize(x.data), Edge(x, resize, lambda g: along(along(g, 1, True), 2, True)))
