"""Sums and batch norm, each as one plan of several launches. A call of Python costs more than a launch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mesh.kernels.axes.sums import GROUP, Terms, sum_parts
from mesh.kernels.common.rows import CHUNK, SLOTS
from mesh.kernels.core.jit import blocks
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.pointwise import functions, layers
from mesh.views.pytorch.exact.formulas import plan_formula
from mesh.views.pytorch.exact.launch import as_stored, scratch


def plan_sums(
    terms: Terms, x: Tensor, other: Tensor | None, centre: Tensor | None, out: Tensor, *stages: Shape
) -> Iterator[Launch]:
    """Each stage takes what the one before left as (outer, length, inner), and sums along the length."""
    passes = []
    for outer, length, inner in stages:
        while length:
            chunks, groups = blocks(length, CHUNK), blocks(min(length, SLOTS), GROUP) if inner > 1 else 1
            passes.append((outer * chunks * groups * inner, outer, length, inner))
            passes += [(outer * chunks * inner, outer * chunks, groups, inner)] * (groups > 1)
            length = chunks * (chunks > 1)
    operands = terms, as_stored(x), other and as_stored(other), centre
    for number, (size, *sizes) in enumerate(passes, 1):
        target = as_stored(out) if number == len(passes) else scratch(out, size)
        yield sum_parts(*operands, target, *sizes)
        operands = Terms.PLAIN, target, None, None


def _times(out: Tensor, a: Tensor, b: Tensor | float, c: float = 1.0) -> Launch:
    """(c a) b"""
    return plan_formula(functions.add_product, out, -0.0, a, b, c)


class _Channels(NamedTuple):
    """A batch that is contiguous or channels-last. Sums run over each example, and then over those."""

    examples: int
    channels: int
    area: int
    is_last: bool

    @classmethod
    def of(cls, x: Tensor) -> "_Channels":
        return cls(x.shape[0], x.shape[1], math.prod(x.shape[2:]), not x.is_dense)

    @property
    def part(self) -> float:
        return float(np.float32(1) / np.float32(self.examples * self.area))

    def sums(
        self, out: Tensor, terms: Terms, x: Tensor, other: Tensor | None = None, mean: Tensor | None = None
    ) -> Iterator[Launch]:
        (examples, channels, area, is_last), centre = self, mean
        stages: list[Shape] = [(1, examples, channels)]
        if len(x.shape) > 2:
            stages.insert(0, (examples, area, channels) if is_last else (examples * channels, area, 1))
            if mean:
                yield _times(centre := scratch(x, examples * channels).reshape(examples, -1), mean, 1.0)
        yield from plan_sums(terms, x, other, centre, out, *stages)

    def apply(self, formula: object, out: Tensor, *operands: Tensor | float) -> Launch:
        """Vectors have an element for each channel, and other tensors lie as the batch does."""

        def shaped(x: Tensor) -> Tensor:
            if len(x.shape) == 1:
                return x if self.is_last else x.reshape(-1, 1)
            return as_stored(x).reshape(-1, self.channels, *[self.area] * (not self.is_last))

        return plan_formula(
            formula, shaped(out), *(shaped(x) if isinstance(x, Tensor) else x for x in operands)
        )


def plan_batch_norm(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float,
    y: Tensor, mean: Tensor, spread: Tensor, inverse: Tensor,
) -> Iterator[Launch]:  # fmt: skip
    """`spread` is the sum of the squared distances from the mean."""
    batch = _Channels.of(x)
    yield from batch.sums(mean, Terms.PLAIN, x)
    yield _times(mean, mean, batch.part)
    yield from batch.sums(spread, Terms.SQUARES, x, mean=mean)
    yield plan_formula(layers.inverse_deviation, inverse, spread, batch.part, eps)
    yield batch.apply(layers.normalize, y, x, mean, inverse, gain or 1.0, bias or -0.0)


def plan_batch_norm_backward(
    g: Tensor, x: Tensor, gain: Tensor | None, mean: Tensor, inverse: Tensor,
    dx: Tensor | None, dgain: Tensor, dbias: Tensor,
) -> Iterator[Launch]:  # fmt: skip
    batch = _Channels.of(x)
    yield from batch.sums(dbias, Terms.PLAIN, g)
    yield from batch.sums(dgain, Terms.PRODUCTS, x, g, mean)
    yield _times(dgain, dgain, inverse)
    if dx:
        drift, stretch, factor = (scratch(x, batch.channels) for _ in range(3))
        yield _times(drift, dbias, batch.part)
        yield _times(stretch, dgain, inverse, batch.part)
        yield _times(factor, inverse, gain or 1.0)
        yield batch.apply(layers.normalize_backward, dx, g, x, mean, drift, stretch, factor)
