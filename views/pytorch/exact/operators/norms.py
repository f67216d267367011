"""Norms. As in a job's layers, a mean is a sum times 1 / count, and the variance takes a second pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from mesh.kernels.core.tensor import Shape
from mesh.kernels.pointwise import functions, layers
from mesh.views.pytorch.exact.formulas import apply
from mesh.views.pytorch.exact.launch import launch
from mesh.views.pytorch.exact.layouts import laid_out, layout_of
from mesh.views.pytorch.exact.operators.reductions import Terms, sums
from mesh.views.pytorch.exact.plans import plan_batch_norm, plan_batch_norm_backward
from mesh.views.pytorch.exact.table import Way, covers, require

#: PyTorch gives None for a gain, a bias or a statistic that a norm does not have.
Optional: TypeAlias = Tensor | None
Gradients: TypeAlias = tuple[Optional, Optional, Optional]


class _Over(NamedTuple):
    """The axes of a sum, and then any one of a second sum. Neither so needs a copy in either layout."""

    first: Shape
    second: Shape = ()

    def sums(
        self, x: Tensor, terms: Terms = Terms.PLAIN, other: Optional = None, centre: Optional = None
    ) -> Tensor:
        return sums(x, self.first, terms, other, centre, *self.second)

    def size(self, x: Tensor) -> int:
        return math.prod(x.shape[axis] for axis in self.first + self.second)

    def part(self, x: Tensor) -> float:
        return float(np.float32(1) / np.float32(self.size(x)))

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the sum of the squared distances from it."""
        mean = self.sums(x).mul_(self.part(x))
        return mean, self.sums(x, Terms.SQUARES, centre=mean)


def _inverse(variance: Tensor, eps: float) -> Tensor:
    return apply(functions.rsqrt, variance + eps)


def _normalize(
    x: Tensor, mean: Tensor, inverse: Tensor, gain: Optional = None, bias: Optional = None
) -> Tensor:
    return apply(
        layers.normalize, x, mean, inverse, 1 if gain is None else gain, -0.0 if bias is None else bias
    )


def _shaped(shape: Sequence[int], *tensors: Optional) -> list[Any]:
    for each in tensors:
        require(
            each is None or each.numel() == math.prod(shape),
            f"a norm's tensors need {math.prod(shape)} elements",
        )
    return [
        each if each is None else each.view(shape) if each.is_contiguous() else each.reshape(shape)
        for each in tensors
    ]


def _backward(
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse: Tensor,
    gain: Optional,
    within: _Over,
    across: _Over,
    wanted: Sequence[bool],
) -> list[Any]:
    """The statistics were taken `within` some axes, and gain and bias are the same `across` some."""
    gradients: list[Optional] = [None, None, across.sums(g) if wanted[2] else None]
    if wanted[1]:
        gradients[1] = across.sums(_normalize(x, mean, inverse), Terms.PRODUCTS, g)
    if wanted[0]:
        h, part = g if gain is None else g * gain, within.part(x)
        stretch = within.sums(x, Terms.PRODUCTS, h, mean).mul_(part).mul_(inverse).mul_(inverse)
        gradients[0] = apply(
            layers.normalize_backward, h, x, mean, within.sums(h).mul_(part), stretch, inverse
        )
    return gradients


def _last_axes(x: Tensor, shape: Sequence[int], *tensors: Optional) -> Shape:
    fits = shape and list(x.shape[-len(shape) :]) == list(shape)
    require(fits, f"an input of shape {list(x.shape)} does not end in normalized_shape {list(shape)}")
    require(
        all(t is None or list(t.shape) == list(shape) for t in tensors),
        f"weight and bias must have shape {shape}",
    )
    return tuple(range(x.dim() - len(shape), x.dim()))


@covers("native_layer_norm", Way.KERNEL)
def _layer_norm(
    x: Tensor, shape: Sequence[int], gain: Optional, bias: Optional, eps: float
) -> tuple[Tensor, ...]:
    over, x = _Over(_last_axes(x, shape, gain, bias)), x.contiguous()
    mean, spread = over.moments(x)
    inverse = _inverse(spread.mul_(over.part(x)), eps)
    return _normalize(x, mean, inverse, gain, bias), mean, inverse


@covers("native_layer_norm_backward", Way.KERNEL)
def _layer_norm_backward(
    g: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    inverse: Tensor,
    gain: Optional,
    _bias: Optional,
    wanted: Sequence[bool],
) -> Gradients:
    axes = _last_axes(x, shape)
    across = _Over(tuple(range(axes[0])))
    dx, *others = _backward(g.contiguous(), x.contiguous(), mean, inverse, gain, _Over(axes), across, wanted)
    dgain, dbias = _shaped(shape, *others)
    return dx, dgain, dbias


@covers("native_group_norm", Way.KERNEL)
def _group_norm(
    x: Tensor,
    gain: Optional,
    bias: Optional,
    examples: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    grouped, over = x.contiguous().view(examples, groups, -1, area), _Over((2, 3))
    mean, spread = over.moments(grouped)
    inverse = _inverse(spread.mul_(over.part(grouped)), eps)
    out = _normalize(grouped, mean, inverse, *_shaped((groups, channels // groups, 1), gain, bias))
    return out.view(x.shape), *_shaped((examples, groups), mean, inverse)


@covers("native_group_norm_backward", Way.KERNEL)
def _group_norm_backward(
    g: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, gain: Optional,
    examples: int, channels: int, area: int, groups: int, wanted: Sequence[bool],
) -> Gradients:  # fmt: skip
    grouped = [each.contiguous().view(examples, groups, -1, area) for each in (g, x)]
    mean, inverse = _shaped((examples, groups, 1, 1), mean, inverse)
    (gain,) = _shaped((groups, channels // groups, 1), gain)
    dx, *others = _backward(
        grouped[0], grouped[1], mean, inverse, gain, _Over((2, 3)), _Over((3,), (0,)), wanted
    )
    dgain, dbias = _shaped((channels,), *others)
    return None if dx is None else dx.view(x.shape), dgain, dbias


def _by_channel(x: Tensor) -> Shape:
    require(x.dim() >= 2, "batch norm needs at least 2 dimensions")
    return 1, x.shape[1], *[1] * (x.dim() - 2)


@covers("native_batch_norm", Way.KERNEL)
def _batch_norm(
    x: Tensor, gain: Optional, bias: Optional, running_mean: Optional, running_var: Optional,
    trains: bool, momentum: float, eps: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    shape, x = _by_channel(x), laid_out(x, layout_of(x))
    if not trains:
        gain, bias, mean, variance = _shaped(shape, gain, bias, running_mean, running_var)
        require(
            mean is not None and variance is not None, "outside training, batch norm needs running statistics"
        )
        return _normalize(x, mean, _inverse(variance, eps), gain, bias), x.new_empty(0), x.new_empty(0)
    gain, bias, *_ = _vectors(x, gain, bias, running_mean, running_var)
    y, (mean, spread, inverse) = torch.empty_like(x), (x.new_empty(x.shape[1]) for _ in range(3))
    launch(plan_batch_norm, x, gain, bias, eps, y, mean, spread, inverse)
    for old, total, count in ((running_mean, mean, 1), (running_var, spread, x.numel() // shape[1] - 1)):
        if old is not None:
            shaped = total if old.dim() == 1 else total.view(old.shape)
            apply(layers.running_mean, old, 1 - momentum, shaped, count, momentum, out=old)
    return y, mean, inverse


@covers("native_batch_norm_backward", Way.KERNEL)
def _batch_norm_backward(
    g: Tensor, x: Tensor, gain: Optional, running_mean: Optional, running_var: Optional,
    saved_mean: Optional, saved_inverse: Optional, trains: bool, eps: float, wanted: Sequence[bool],
) -> Gradients:  # fmt: skip
    shape, layout = _by_channel(x), layout_of(x)
    require(g.shape == x.shape, "a gradient must have the shape of its value")
    statistics = (saved_mean, saved_inverse) if trains else (running_mean, running_var)
    g, x, (gain, mean, inverse) = laid_out(g, layout), laid_out(x, layout), _vectors(x, gain, *statistics)
    inverse = inverse if trains else _inverse(inverse, eps)
    dx = torch.empty_like(x) if wanted[0] and trains else None
    dgain, dbias = x.new_empty(shape[1]), x.new_empty(shape[1])
    launch(plan_batch_norm_backward, g, x, gain, mean, inverse, dx, dgain, dbias)
    if wanted[0] and not trains:
        dx = g * (inverse if gain is None else inverse * gain).view(shape)
    return dx, dgain if wanted[1] else None, dbias if wanted[2] else None


def _vectors(x: Tensor, *tensors: Optional) -> list[Any]:
    """With an element for each channel."""
    shape = x.shape[1:2]
    fits = (each is None or (each.shape == shape and each.is_contiguous()) for each in tensors)
    given = tensors if all(fits) else _shaped(shape, *tensors)
    return [each if each is None else each.contiguous().float() for each in given]


@covers("rms_norm", Way.COMPOSITE)
def _rms_norm(x: Tensor, shape: Sequence[int], gain: Optional = None, eps: float | None = None) -> Tensor:
    squares = x.pow(2).mean(_last_axes(x, shape, gain), keepdim=True)
    out = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return out if gain is None else out * gain


@covers("_weight_norm", Way.COMPOSITE)
def _weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> Tensor:
    return direction * (size / torch.norm_except_dim(direction, 2, dim))
