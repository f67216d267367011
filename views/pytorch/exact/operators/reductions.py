"""Sums, and what is made of them. Terms come in the order of their indices, whatever the layout."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mesh.kernels.axes.scans import scan
from mesh.kernels.axes.sums import Terms, sum_parts
from mesh.kernels.common.rows import CHUNK
from mesh.kernels.core.jit import blocks
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Shape, dense_strides
from mesh.kernels.core.tensor import Tensor as Ours
from mesh.kernels.pointwise import functions
from mesh.views.pytorch.exact.formulas import apply
from mesh.views.pytorch.exact.launch import launch
from mesh.views.pytorch.exact.layouts import dense
from mesh.views.pytorch.exact.operators.native import truncated
from mesh.views.pytorch.exact.plans import plan_sums
from mesh.views.pytorch.exact.table import Integers, Way, covers, require

__all__ = ["Terms", "around", "axes_of", "lengths", "sums"]

Dims = int | Sequence[int] | None


def axes_of(x: Tensor, dim: Dims) -> Shape:
    """Ascending. None and the empty list stand for all."""
    given, rank = [dim] if isinstance(dim, int) else dim or range(x.dim()), max(x.dim(), 1)
    if not all(-rank <= axis < rank for axis in given):
        raise IndexError(f"dim {dim} is out of range for a tensor of {x.dim()} dimensions")
    axes = sorted({axis % rank for axis in given})
    require(len(axes) == len(given), f"a dimension appears twice in {dim}")
    return tuple(axes) if x.dim() else ()


def around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The shape as (outer, length, inner)."""
    return math.prod(shape[:axis]), math.prod(shape[axis : axis + 1]), math.prod(shape[axis + 1 :])


class _Arrangement(NamedTuple):
    #: Of the axes, as (outer, length, inner).
    order: Shape
    #: Whether the terms already lie so.
    is_ready: bool
    sizes: Shape
    #: Of the result.
    shape: Shape
    strides: Shape


def sums(
    x: Tensor,
    axes: Shape,
    terms: Terms = Terms.PLAIN,
    other: Tensor | None = None,
    centre: Tensor | None = None,
    then: int | None = None,
) -> Tensor:
    """The axes are kept, with length 1. `other` broadcasts to x, and `centre` to the result.

    The results are `then` summed along one more axis.
    """
    layout = x.shape, x.stride()
    stages = [first := _arrangement(*layout, axes)]
    if then is not None:
        stages.append(_arrangement(first.shape, first.strides, (then,)))
    out = x.new_empty_strided(stages[-1].shape, stages[-1].strides)
    if not x.numel():
        return out.zero_()
    if other is not None and not (first.is_ready and (other.shape, other.stride()) == layout):
        other = dense(other.expand(x.shape).permute(first.order))
    if centre is not None:
        centre = centre.expand(first.shape).permute(first.order).contiguous()
    x = x if first.is_ready else dense(x.permute(first.order))
    launch(plan_sums, terms, x, other, centre, out, *[stage.sizes for stage in stages])
    return out


def lengths(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each one's 2-norm. The sums of their chunks are rows of one matrix, whose zeros change no bits."""
    chunks = tensors[0].new_zeros(len(tensors), max(blocks(x.numel(), CHUNK) for x in tensors))
    for x, row in zip(tensors, chunks.unbind(), strict=True):
        launch(_plan_squares, dense(x), row)
    return list(apply(functions.sqrt, sums(chunks, (1,))).view(-1).unbind())


def _plan_squares(x: Ours, out: Ours) -> Launch:
    return sum_parts(Terms.SQUARES, x, None, None, out, 1, x.size, 1)


@lru_cache(maxsize=1 << 12)
def _arrangement(shape: Shape, strides: Shape, axes: Shape) -> _Arrangement:
    """The one that most likely needs no copy."""
    step = min((strides[axis] for axis in axes if shape[axis] > 1), default=0)
    kept = sorted(set(range(len(shape))) - set(axes), key=lambda axis: (-strides[axis], axis))
    outer, inner = (
        [axis for axis in kept if strides[axis] >= step],
        [axis for axis in kept if strides[axis] < step],
    )

    def packed(order: Sequence[int]) -> dict[int, int]:
        return dict(zip(order, dense_strides(tuple(shape[axis] for axis in order)), strict=True))

    order, steps = (*outer, *axes, *inner), packed(kept)
    return _Arrangement(
        order,
        all(strides[axis] == stride or shape[axis] == 1 for axis, stride in packed(order).items()),
        tuple(math.prod(shape[axis] for axis in part) for part in (outer, axes, inner)),
        tuple(1 if axis in axes else length for axis, length in enumerate(shape)),
        tuple(steps.get(axis, 1) for axis in range(len(shape))),
    )


def _finished(total: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    return (total if keepdim else total.squeeze(axes)).contiguous()


def _with_type(name: str, run: Callable[..., Tensor]) -> None:
    """Cover a reduction whose `dtype` converts the terms first. If that gives integers, it is PyTorch's."""

    @covers(name, Way.KERNEL, Integers.NATIVE)
    def reduce(x: Tensor, *rest: Any, dtype: torch.dtype | None = None) -> Tensor:
        if dtype and not dtype.is_floating_point:
            return getattr(torch.ops.aten, name)(
                x != 0 if dtype is torch.bool else truncated(x), *rest, dtype=dtype
            )
        return run(x.float(), *rest)


def _sum(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _finished(sums(x, axes := axes_of(x, dim)), axes, keepdim)


@covers("mean", Way.KERNEL)
def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    require(dtype is None or dtype.is_floating_point, f"a mean cannot be {dtype}")
    total = _sum(x.float(), dim, keepdim)
    return apply(functions.divide, total, x.numel() // total.numel(), out=total)


@covers("var_mean", Way.KERNEL)
def _var_mean(
    x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes, mean = axes_of(x, dim), _mean(x, dim, True)
    freedom = max(x.numel() // mean.numel() - (1 if correction is None else correction), 0)
    variance = apply(functions.divide, sums(x, axes, Terms.SQUARES, centre=mean), freedom)
    return _finished(variance, axes, keepdim), _finished(mean, axes, keepdim)


@covers("std_mean", Way.KERNEL)
def _std_mean(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*args, **options)
    return apply(functions.sqrt, variance), mean


covers("var", Way.KERNEL)(lambda *args, **options: _var_mean(*args, **options)[0])
covers("std", Way.KERNEL)(lambda *args, **options: _std_mean(*args, **options)[0])


@covers("linalg_vector_norm norm", Way.COMPOSED)
def _norm(x: Tensor, order: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    axes = axes_of(x, dim)
    if order in (2, None):
        return _finished(sums(x, axes, Terms.SQUARES), axes, keepdim).sqrt()
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), axes, keepdim)
    return (
        (x.abs() ** order).sum(axes, keepdim) ** (1 / order) if order else (x != 0).sum(axes, keepdim).float()
    )


@covers("logsumexp", Way.COMPOSED, Integers.OURS)
def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    axes, x = axes_of(x, dim), x.float()
    top = x.amax(axes, True)
    top = torch.where(top.isinf(), 0.0, top)
    return _finished((x - top).exp().sum(axes, True).log() + top, axes, keepdim)


@covers("nansum", Way.COMPOSED, Integers.NATIVE)
def _nansum(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return torch.where(x.isnan(), 0, x).sum(dim, keepdim, dtype=dtype)


covers("trace", Way.COMPOSED, Integers.NATIVE)(
    lambda x: x.diagonal().sum() if x.dim() == 2 else NotImplemented
)
covers("dist", Way.COMPOSED)(lambda a, b, order=2: _norm(a - b, order))


@covers("histc", Way.COMPOSED, Integers.OURS)
def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    low, high = (low, high) if low != high else (x.min().item(), x.max().item())
    low, high = (low, high) if low != high else (low - 1, high + 1)
    require(bins > 0 and low < high and math.isfinite(high - low), "histc needs bins, and a finite range")
    values = x.flatten().double()
    places = ((values - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return (
        places.new_zeros(bins).index_add_(0, places, ((values >= low) & (values <= high)).long()).to(x.dtype)
    )


def _scan(multiplies: bool, x: Tensor, dim: int) -> Tensor:
    x = x.contiguous()
    launch(scan, x, out := torch.empty_like(x), *around(x.shape, sum(axes_of(x, dim))), multiplies)
    return out


def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None or not x.dim():
        x, dim, keepdim = x.flatten(), dim or 0, False
    return _finished(_scan(True, x, dim).narrow(dim, -1, 1).clone(), axes_of(x, dim), keepdim)


_with_type("sum", _sum)
_with_type("prod", _prod)
_with_type("cumsum", partial(_scan, False))
_with_type("cumprod", partial(_scan, True))
