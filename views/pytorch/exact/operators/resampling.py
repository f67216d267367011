"""Pooling, interpolation, and the derivative of padding. All but max pooling go axis by axis."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mesh.kernels.axes.windows import largest, to_winners
from mesh.kernels.linalg.resampling import resample
from mesh.kernels.pointwise import functions
from mesh.views.pytorch.exact.formulas import apply
from mesh.views.pytorch.exact.launch import launch
from mesh.views.pytorch.exact.layouts import channels_last, layout_of
from mesh.views.pytorch.exact.operators import taps
from mesh.views.pytorch.exact.operators.reductions import around
from mesh.views.pytorch.exact.table import Way, covers, require


class _Axis(NamedTuple):
    """`rows(length, count, *settings)` gives the taps of `count` outputs."""

    rows: Callable[..., taps.Rows]
    length: int
    outputs: int
    settings: tuple[Any, ...] = ()


class _Table(NamedTuple):
    starts: Tensor
    places: Tensor
    weights: Tensor
    #: The starts and the places as one, for max pooling.
    joined: Tensor


@lru_cache(maxsize=1 << 10)
def _table(axis: _Axis, is_transposed: bool, device: torch.device) -> _Table:
    rows = axis.rows(axis.length, axis.outputs, *axis.settings)
    if is_transposed:
        rows, forward = [[] for _ in range(axis.length)], rows
        for output, row in enumerate(forward):
            for place, weight in row:
                rows[place].append((output, weight))
    starts, flat = [0, *accumulate(map(len, rows))], [tap for row in rows for tap in row]
    places, weights = [place for place, _ in flat], [weight for _, weight in flat]
    joined = [*(start + len(starts) for start in starts), *places]
    whole = partial(torch.tensor, dtype=torch.int32, device=device)
    return _Table(
        whole(starts), whole(places), torch.tensor(weights, dtype=torch.float32, device=device), whole(joined)
    )


def _stored(x: Tensor, layout: torch.memory_format) -> Tensor:
    """Dense, and with its axes in the order of that layout."""
    return channels_last(x) if layout is torch.channels_last else x.contiguous()


def _shown(x: Tensor, layout: torch.memory_format) -> Tensor:
    return x.permute(0, 3, 1, 2) if layout is torch.channels_last else x


def _resample(x: Tensor, axes: Sequence[_Axis], is_transposed: bool = False) -> Tensor:
    """The tensor's last axes, from the first of them on."""
    layout = layout_of(x) if len(axes) == 2 else torch.contiguous_format
    x, first = _stored(x, layout), x.dim() - len(axes) - (layout is torch.channels_last)
    for place, axis in enumerate(axes, first):
        starts, places, weights, _ = _table(axis, is_transposed, x.device)
        (outer, length, inner), count = around(x.shape, place), len(starts) - 1
        require(
            length == (axis.outputs if is_transposed else axis.length), "the gradient has the wrong shape"
        )
        out = x.new_empty(*x.shape[:place], count, *x.shape[place + 1 :])
        launch(resample, x, starts, places, weights, out, outer, length, count, inner, len(places))
        x = out
    return _shown(x, layout)


def _spatial(shape: Sequence[int], rank: int) -> Sequence[int]:
    require(len(shape) - rank in (1, 2), f"expected {rank + 1} or {rank + 2} dimensions, not {len(shape)}")
    return shape[-rank:]


def _each(rank: int, *settings: Any) -> list[tuple[Any, ...]]:
    """The settings of each axis. One number stands for all."""
    lists = [[each] if isinstance(each, int) else list(each) for each in settings]
    require(all(len(each) in (1, rank) for each in lists), f"each size must be one number or {rank}")
    return list(zip(*(each * rank if len(each) == 1 else each for each in lists), strict=True))


def _average(
    rank: int, x: Tensor, shape: Sequence[int], is_backward: bool, size: Any, stride: Any = (),
    padding: Any = 0, rounds_up: bool = False, counts_padding: bool = True, divisor: int | None = None,
) -> Tensor:  # fmt: skip
    require(divisor != 0, "the divisor must not be zero")
    rows, last = (taps.sliding, 1) if divisor else (taps.averaging, counts_padding)
    axes = [
        _Axis(rows, length, taps.pooled_length(rounds_up, length, *window), (*window, last))
        for length, window in zip(
            _spatial(shape, rank), _each(rank, size, stride or size, padding), strict=True
        )
    ]
    out = _resample(x, axes, is_backward)
    return apply(functions.divide, out, divisor) if divisor else out


def _adaptive(x: Tensor, counts: Sequence[int], rank: int) -> list[_Axis]:
    require(len(counts) == rank and min(counts) > 0, f"the output size must be {rank} positive numbers")
    return [_Axis(taps.adaptive, *pair) for pair in zip(_spatial(x.shape, rank), counts, strict=True)]


def _cover_averages(rank: int) -> None:
    covers(f"avg_pool{rank}d", Way.KERNEL)(lambda x, *rest: _average(rank, x, x.shape, False, *rest))
    covers(f"avg_pool{rank}d_backward", Way.KERNEL)(
        lambda g, x, *rest: _average(rank, g, x.shape, True, *rest)
    )
    covers(f"_adaptive_avg_pool{rank}d", Way.KERNEL)(
        lambda x, counts: _resample(x, _adaptive(x, counts, rank))
    )
    covers(f"_adaptive_avg_pool{rank}d_backward", Way.KERNEL)(
        lambda g, x: _resample(g, _adaptive(x, g.shape[-rank:], rank), True)
    )


_cover_averages(2)
_cover_averages(3)


def _windows(
    x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, rounds_up: bool = False
) -> list[_Axis]:
    return [
        _Axis(taps.sliding, length, taps.pooled_length(rounds_up, length, *window), window)
        for length, window in zip(
            _spatial(x.shape, 2), _each(2, size, stride or size, padding, dilation), strict=True
        )
    ]


def _pool_sizes(x: Tensor, axes: Sequence[_Axis], tables: Sequence[Tensor]) -> tuple[int, ...]:
    inner = x.shape[1] if layout_of(x) is torch.channels_last else 1
    lengths, counts = [axis.length for axis in axes], [axis.outputs for axis in axes]
    return math.prod(x.shape[:-2]) // inner, *lengths, *counts, inner, *map(len, tables)


def _max_pool(x: Tensor, axes: Sequence[_Axis]) -> tuple[Tensor, Tensor]:
    layout, tables = layout_of(x), [_table(axis, False, x.device).joined for axis in axes]
    shape = *x.shape[:-2], *(axis.outputs for axis in axes)
    y, winners = (
        torch.empty(shape, dtype=kind, device=x.device, memory_format=layout)
        for kind in (x.dtype, torch.int64)
    )
    launch(
        largest,
        _stored(x, layout),
        *tables,
        _stored(y, layout),
        _stored(winners, layout),
        *_pool_sizes(x, axes, tables),
    )
    return y, winners


def _max_pool_backward(g: Tensor, x: Tensor, winners: Tensor, axes: Sequence[_Axis]) -> Tensor:
    layout, tables = layout_of(x), [_table(axis, True, x.device).joined for axis in axes]
    out = torch.empty_like(x, memory_format=layout)
    launch(
        to_winners,
        _stored(g, layout),
        *tables,
        _stored(winners, layout),
        _stored(out, layout),
        *_pool_sizes(x, axes, tables),
    )
    return out


covers("max_pool2d_with_indices", Way.KERNEL)(lambda x, *window: _max_pool(x, _windows(x, *window)))
covers("max_pool2d_with_indices_backward", Way.KERNEL)(
    lambda g, x, *rest: _max_pool_backward(g, x, rest[-1], _windows(x, *rest[:-1]))
)
covers("adaptive_max_pool2d", Way.KERNEL)(lambda x, counts: _max_pool(x, _adaptive(x, counts, 2)))
covers("adaptive_max_pool2d_backward", Way.KERNEL)(
    lambda g, x, winners: _max_pool_backward(g, x, winners, _adaptive(x, g.shape[-2:], 2))
)
# Without gradients, a CPU would take a way of its own.
covers("max_pool1d", Way.COMPOSITE)(lambda *args: torch.max_pool1d_with_indices(*args)[0])


def _cover_interpolation(name: str, rows: Callable[..., taps.Rows], offset: float | None = None) -> None:
    """Only the nearest pixel has an `offset`, and only the others have align_corners."""

    def axes(shape: Sequence[int], counts: Sequence[int], *rest: Any) -> list[_Axis]:
        require(len(shape) == len(counts) + 2 and min(counts) > 0, f"cannot resize {list(shape)} to {counts}")
        last, factors = (rest[0], rest[1:]) if offset is None else (offset, rest)
        triples = zip(shape[2:], counts, (*factors, None, None, None), strict=False)
        return [_Axis(rows, length, count, (factor, last)) for length, count, factor in triples]

    covers(name, Way.KERNEL)(lambda x, *rest: _resample(x, axes(x.shape, *rest)))
    covers(f"{name}_backward", Way.KERNEL)(
        lambda g, counts, shape, *rest: _resample(g, axes(shape, counts, *rest), True)
    )


def _unpad(rows: Callable[..., taps.Rows], g: Tensor, x: Tensor, widths: Sequence[int]) -> Tensor:
    befores = list(enumerate(widths[-2::-2], -len(widths) // 2))
    return _resample(
        g, [_Axis(rows, x.shape[axis], g.shape[axis], (before,)) for axis, before in befores], True
    )


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _cover_interpolation(f"upsample_nearest{_rank}d", taps.nearest, 0.0)
    _cover_interpolation(f"_upsample_nearest_exact{_rank}d", taps.nearest, 0.5)
    _cover_interpolation(f"upsample_{_linear}{_rank}d", taps.linear)
    covers(f"reflection_pad{_rank}d_backward", Way.KERNEL)(partial(_unpad, taps.reflecting))
    covers(f"replication_pad{_rank}d_backward", Way.KERNEL)(partial(_unpad, taps.replicating))
_cover_interpolation("upsample_bicubic2d", taps.cubic)
_cover_interpolation("_upsample_bilinear2d_aa", taps.smooth_linear)
_cover_interpolation("_upsample_bicubic2d_aa", taps.smooth_cubic)
