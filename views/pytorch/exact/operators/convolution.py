"""Convolutions. Square ones run on the kernels of a job's layers, and the others as products of windows."""

import itertools
import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mesh.kernels.core.tensor import Shape
from mesh.kernels.linalg.convolution import Window, convolve, convolve_transposed, weight_gradient
from mesh.kernels.linalg.matmul import pieces_for
from mesh.views.pytorch.exact.fixed16 import plan_correlation, plan_slide
from mesh.views.pytorch.exact.launch import launch
from mesh.views.pytorch.exact.layouts import channels_last, dense, laid_out, layout_of
from mesh.views.pytorch.exact.operators.products import product
from mesh.views.pytorch.exact.operators.reductions import sums
from mesh.views.pytorch.exact.precision import is_fixed16
from mesh.views.pytorch.exact.table import Way, covers, require

#: A weight's gradient is cut into more pieces than a layer's, which has its shards to fill a GPU too.
_ENOUGH_RESULTS = 1 << 22


class _Geometry(NamedTuple):
    """Windows slide over the large tensor, and the small one has a place for each. Shapes are spatial.

    A weight is (small channels, large channels of a group, *size), for a transposed convolution too.
    """

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    large: Shape
    small: Shape

    @property
    def window(self) -> Window | None:
        """If the layers' kernels can do it."""
        is_square = len(self.size) == 2 and all(len(set(each)) == 1 for each in self[:3])
        is_plain = (
            is_square and self.groups == 1 and self.dilation == (1, 1) and self.padding[0] < self.size[0]
        )
        return Window(self.size[0], self.stride[0], self.padding[0]) if is_plain else None

    def framed(self, large: Tensor) -> Tensor:
        return functional.pad(large, [width for width in reversed(self.padding) for _ in range(2)])

    def windows(self, framed: Tensor) -> Tensor:
        """A view as (examples, groups, *size, channels of a group, *small)."""
        (examples, channels), (example, channel, *steps) = framed.shape[:2], framed.stride()
        taps, places = (
            [a * b for a, b in zip(steps, each, strict=True)] for each in (self.dilation, self.stride)
        )
        shape = examples, self.groups, *self.size, channels // self.groups, *self.small
        return framed.as_strided(shape, (example, channel * channels // self.groups, *taps, channel, *places))

    def matrices(self, weight: Tensor) -> Tensor:
        """(groups, small channels of a group, terms). The terms go by tap, and within it by channel."""
        return weight.movedim(1, -1).reshape(self.groups, len(weight) // self.groups, -1)


def _filters_last(weight: Tensor) -> Tensor:
    """From contiguous weights, two copies that each move runs are quicker than one that moves floats."""
    by_channel = dense(weight.permute(1, 2, 3, 0)).permute(3, 0, 1, 2) if weight.is_contiguous() else weight
    return dense(by_channel.permute(2, 3, 1, 0))


def _gather(geometry: _Geometry, large: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    examples, filters = len(large), len(weight)
    if window := geometry.window:
        out = large.new_empty(examples, *geometry.small, filters)
        if is_fixed16() and out.numel():
            launch(plan_slide, window, channels_last(large), False, channels_last(weight), out, bias)
        else:
            launch(convolve, window, channels_last(large), _filters_last(weight), out, bias)
        return out.permute(0, 3, 1, 2)
    columns = geometry.windows(geometry.framed(large)).reshape(
        examples, geometry.groups, -1, math.prod(geometry.small)
    )
    out = product(geometry.matrices(weight).expand(examples, -1, -1, -1), columns)
    return _with_bias(out.view(examples, filters, *geometry.small), bias)


def _spread(geometry: _Geometry, small: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    examples, channels = len(small), weight.shape[1] * geometry.groups
    if window := geometry.window:
        out = small.new_empty(examples, *geometry.large, channels)
        if is_fixed16() and out.numel():
            rows = channels_last(weight.transpose(0, 1))
            launch(plan_slide, window, channels_last(small), True, rows, out, bias)
        else:
            launch(convolve_transposed, window, channels_last(small), _filters_last(weight), out, bias)
        return out.permute(0, 3, 1, 2)
    rows = small.reshape(examples, geometry.groups, -1, math.prod(geometry.small))
    columns = product(geometry.matrices(weight).mT.expand(examples, -1, -1, -1), rows)
    return _with_bias(_overlay(geometry, columns, channels), bias)


def _overlay(geometry: _Geometry, columns: Tensor, channels: int) -> Tensor:
    """Add up what the windows hold for each place of the large tensor, tap by tap."""
    pairs = list(zip(geometry.large, geometry.padding, strict=True))
    framed = columns.new_zeros(len(columns), channels, *(length + 2 * width for length, width in pairs))
    windows = geometry.windows(framed)
    columns = columns.reshape(windows.shape)
    for tap in itertools.product(*map(range, geometry.size)):
        windows[:, :, *tap].add_(columns[:, :, *tap])
    return framed[:, :, *(slice(width, width + length) for length, width in pairs)]


def _correlate(geometry: _Geometry, large: Tensor, small: Tensor) -> Tensor:
    """The weight's gradient."""
    filters, channels, groups = small.shape[1], large.shape[1] // geometry.groups, geometry.groups
    terms, places = math.prod(geometry.size) * channels, small.numel() // filters
    if window := geometry.window:
        large, small = channels_last(large), channels_last(small)
        if is_fixed16() and places:
            launch(plan_correlation, window, large, small, total := large.new_empty(terms, filters))
        else:
            parts = large.new_empty(1, pieces_for(places, terms * filters, _ENOUGH_RESULTS), terms, filters)
            launch(weight_gradient, window, large, small, parts)
            total = sums(parts, (1,)) if parts.shape[1] > 1 else parts
        return total.view(*geometry.size, channels, filters).permute(3, 2, 0, 1)
    columns = (
        geometry.windows(geometry.framed(large)).movedim(0, len(geometry.size) + 2).reshape(groups, terms, -1)
    )
    total = product(small.transpose(0, 1).reshape(groups, -1, places), columns.mT)
    return total.view(filters, *geometry.size, channels).movedim(-1, 1)


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x.add_(bias.view(-1, *[1] * (x.dim() - 2)))


def _geometry(x: Tensor, weight: Tensor, *settings: Any) -> _Geometry:
    if x.dtype != weight.dtype:
        raise RuntimeError(f"a weight of {weight.dtype} does not fit an input of {x.dtype}")
    return _geometry_of(x.shape, weight.shape, *[tuple(s) if isinstance(s, list) else s for s in settings])


@lru_cache(maxsize=1 << 12)
def _geometry_of(
    x: Shape, weight: Shape, stride: Shape, padding: Shape, dilation: Shape,
    is_transposed: bool, extra: Shape, groups: int,
) -> _Geometry:  # fmt: skip
    rank, size, given = len(weight) - 2, tuple(weight[2:]), tuple(x[2:])
    cause = f"a weight of shape {list(weight)} in {groups} groups does not fit an input of {list(x)}"
    require(rank > 0 and len(x) == len(weight) and groups > 0 and weight[0] % groups == 0, cause)
    require(x[1] == (weight[0] if is_transposed else weight[1] * groups) and all(weight), cause)
    lists = [tuple(each) * (rank if len(each) == 1 else 1) for each in (stride, padding, dilation, extra)]
    require(
        all(len(each) == rank for each in lists), f"stride, padding and dilation need {rank} numbers each"
    )
    steps, widths, gaps, extras = lists
    require(
        min(steps + gaps) > 0 <= min(widths + extras),
        "stride and dilation must be positive, and padding not negative",
    )
    other = []
    for length, taps, step, width, gap, more in zip(given, size, *lists, strict=True):
        reach = (taps - 1) * gap + 1 - 2 * width
        require(more < max(step, gap), "output_padding must be smaller than the stride or the dilation")
        other.append((length - 1) * step + reach + more if is_transposed else (length - reach) // step + 1)
    require(min(other) > 0, f"an input of {list(given)} is too small for a kernel of {list(size)}")
    return _Geometry(
        size,
        steps,
        widths,
        gaps,
        groups,
        *((tuple(other), given) if is_transposed else (given, tuple(other))),
    )


@covers("convolution", Way.KERNEL)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    geometry, is_transposed = _geometry(x, weight, *settings), settings[3]
    filters = weight.shape[1] * geometry.groups if is_transposed else len(weight)
    require(bias is None or bias.shape == (filters,), f"the bias must have {filters} elements")
    out = (_spread if is_transposed else _gather)(
        geometry, x, weight, None if bias is None else bias.contiguous()
    )
    return laid_out(out, layout_of(x, weight))


@covers("convolution_backward", Way.KERNEL)
def _convolution_backward(
    g: Tensor, x: Tensor, weight: Tensor, _bias: Any, *settings: Any
) -> tuple[Tensor | None, ...]:
    geometry, is_transposed, wanted = _geometry(x, weight, *settings[:-1]), settings[3], settings[-1]
    layout, dx, dweight = layout_of(x, weight), None, None
    dbias = sums(sums(g, tuple(range(2, g.dim()))), (0,)).flatten() if wanted[2] else None
    if geometry.window:
        g = laid_out(g, torch.channels_last)
    if wanted[0]:
        dx = laid_out((_gather if is_transposed else _spread)(geometry, g, weight, None), layout)
    if wanted[1]:
        dweight = _correlate(geometry, *((g, x) if is_transposed else (x, g)))
        if geometry.window and weight.is_contiguous():
            dweight = dweight.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2)
        dweight = laid_out(dweight, layout_of(weight))
    return dx, dweight, dbias


@covers("col2im", Way.KERNEL)
def _fold(x: Tensor, large: Shape, size: Shape, dilation: Shape, padding: Shape, stride: Shape) -> Tensor:
    columns, taps = x if x.dim() == 3 else x[None], math.prod(size)
    require(
        columns.dim() == 3 and columns.shape[1] % taps == 0,
        "fold needs channels x taps along its second axis",
    )
    image = x.new_empty(1, 1, 1, 1).expand(1, 1, *large)
    geometry = _geometry(image, image.new_empty(1, 1, *size), stride, padding, dilation, False, [0], 1)
    require(
        columns.shape[2] == math.prod(geometry.small), f"fold expected {math.prod(geometry.small)} blocks"
    )
    by_tap = columns.unflatten(1, (-1, taps)).transpose(1, 2)
    out = _overlay(geometry, by_tap, by_tap.shape[2]).contiguous()
    return out if x.dim() == 3 else out[0]
