"""Layers that change an image's size and have no weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.linalg.resampling import Taps, lanczos_taps, mean_taps, resample
from mesh.kernels.nn.pooling import pool, unpool
from mesh.schema import Range
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Layer, Site
from mesh.views.spec.features import Size


@dataclass(frozen=True, kw_only=True)
class _Pool(Layer):
    is_transparent = True
    kernel: Size = 2
    #: None for the kernel's size.
    stride: Size | None = None

    def fit(self, site: Site) -> Shape:
        if min(site.require_axes("height", "width", "channels")[:2]) < self.kernel:
            raise BadValue(f"its window {(self.kernel, self.kernel)} does not fit into {site.shape}")
        return self._output(site.shape)

    def _output(self, shape: Shape) -> Shape:
        return (*((side - self.kernel) // (self.stride or self.kernel) + 1 for side in shape[:2]), shape[2])


@dataclass(frozen=True, kw_only=True)
class MaxPool(_Pool):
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


@dataclass(frozen=True, kw_only=True)
class AvgPool(_Pool):
    def forward(self, tape: Tape, x: Value) -> Value:
        sides = zip(x.data.shape[1:3], self._output(x.data.shape[1:]), strict=False)
        windows = [(*lengths, self.kernel, self.stride or self.kernel) for lengths in sides]
        return _resampled(tape, x, mean_taps, windows)


@dataclass(frozen=True, kw_only=True)
class GlobalAvgPool(Layer):
    is_transparent = True

    def fit(self, site: Site) -> Shape:
        return site.require_axes("height", "width", "channels")[2:]

    def forward(self, tape: Tape, x: Value) -> Value:
        windows = [(side, 1, side, 1) for side in x.data.shape[1:3]]
        return _resampled(tape, x, mean_taps, windows, (tape.examples, x.data.shape[3]))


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
        lengths = [(side, int(side * self.scale), self.a) for side in x.data.shape[1:3]]
        return _resampled(tape, x, lanczos_taps, lengths)


def _resampled(
    tape: Tape, x: Value, taps_of: Callable[..., Taps], settings: Sequence[Shape], shape: Shape = ()
) -> Value:
    """Along the width, then the height. Each has the arguments of `taps_of`, its two lengths first."""

    def along(images: Tensor, axis: int, backward: bool) -> Tensor:
        key = *settings[axis - 1], backward
        taps = tape.plan.arena.constant(
            (taps_of, key), lambda backend: list(map(backend.upload, taps_of(*key)))
        )
        outer, inner, length = images.shape[:axis], images.shape[axis + 1 :], key[not backward]
        out = tape.plan.buffer(*outer, length, *inner)
        sizes = math.prod(outer), images.shape[axis], length, math.prod(inner), taps[1].size
        tape.plan.add(resample(images, *taps, out, *sizes))
        return out

    whole = tape.examples, settings[0][1], settings[1][1], x.data.shape[3]

    def resize(images: Tensor) -> Tensor:
        return along(along(images, 2, False), 1, False).reshape(*(shape or whole))

    edge = Edge(x, resize, lambda g: along(along(g.reshape(*whole), 1, True), 2, True))
    return tape.result(resize(x.data), edge)
