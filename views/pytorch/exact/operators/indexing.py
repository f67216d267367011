"""Writing through an index. Terms for one place are added in their order, or else the last one stays."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mesh.kernels.axes.scatter import add_rows
from mesh.kernels.pointwise import functions
from mesh.views.pytorch.exact.errors import not_covered
from mesh.views.pytorch.exact.formulas import apply
from mesh.views.pytorch.exact.launch import launch
from mesh.views.pytorch.exact.operators.reductions import around, axes_of
from mesh.views.pytorch.exact.table import Integers, Way, covers, require


def _checked(index: Tensor, length: int, device: torch.device, wraps: bool = False) -> Tensor:
    """As int64. PyTorch's own look-up refuses what is out of range, without waiting for a GPU."""
    require(index.dtype in (torch.int64, torch.int32), f"an index cannot be {index.dtype}")
    places = torch.arange(length, device=device)
    return places[index] if wraps else places.index_select(0, index.flatten()).view(index.shape)


def _write(out: Tensor, layout: tuple[int, int, int], rows: Tensor, x: Tensor, adds: bool) -> Tensor:
    """`out` is seen as (outer, length, inner), and x has an (outer, inner) for each of `rows`."""
    require(x.dtype == out.dtype, f"cannot write {x.dtype} into {out.dtype}")
    is_expanded = any(n > 1 and not step for n, step in zip(out.shape, out.stride(), strict=True))
    require(not is_expanded, "cannot write to a tensor whose elements share their memory")
    (outer, length, inner), dense, rows = layout, out.contiguous(), rows.flatten()
    x = x.to(out.device).reshape(outer, len(rows), inner).clone(memory_format=torch.contiguous_format)
    targets, order = rows.sort(stable=True)
    if not adds:
        last = order[torch.searchsorted(targets, rows, right=True) - 1]
        dense.view(layout).index_copy_(1, rows, x.index_select(1, last))
    elif out.dtype is torch.float32:
        launch(add_rows, x, targets, order, dense, outer, len(rows), length, inner)
    elif out.is_floating_point() or out.is_complex():
        raise not_covered(f"adding through an index for {out.dtype}", "Use float32")
    else:
        dense.view(layout).index_add_(1, rows, x)
    return out if dense is out else out.copy_(dense)


def _write_slices(out: Tensor, dim: int, index: Tensor, x: Tensor, adds: bool) -> Tensor:
    axis = sum(axes_of(out, dim))
    shape, given = [*out.shape[:axis], index.numel(), *out.shape[axis + 1 :]], list(x.shape or [1])
    require(index.dim() <= 1 and given == shape, f"the source has shape {given}, and must have {shape}")
    layout = around(out.shape, axis)
    return _write(out, layout, _checked(index, layout[1], out.device), x, adds)


@covers("index_add_", Way.KERNEL, Integers.NATIVE)
def _index_add(out: Tensor, dim: int, index: Tensor, x: Tensor, alpha: Any = 1) -> Tensor:
    return _write_slices(out, dim, index, x if alpha == 1 else x * alpha, True)


@covers("index_copy_", Way.KERNEL, Integers.OURS, None)
def _index_copy(out: Tensor, dim: int, index: Tensor, x: Tensor) -> Tensor:
    return _write_slices(out, dim, index, x, False)


@covers("index_put_ _index_put_impl_", Way.KERNEL, Integers.OURS, None)
def _index_put(
    out: Tensor, indices: Sequence[Tensor | None], x: Tensor, adds: bool = False, _unsafe: bool = False
) -> Any:
    given = [index for index in indices if index is not None]
    is_mask = [index.dtype in (torch.bool, torch.uint8) for index in given]
    if not out.numel() or (not adds and (x.numel() == 1 or is_mask == [True])):
        return NotImplemented
    by_axis: dict[int, Tensor] = {}
    axis = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            if index.shape != out.shape[axis : axis + index.dim()]:
                raise IndexError(f"a mask of shape {list(index.shape)} does not fit {list(out.shape)}")
            by_axis |= dict(enumerate(index.nonzero().unbind(1), axis))
            axis += index.dim()
        else:
            by_axis |= {} if index is None else {axis: index}
            axis += 1
    if axis > out.dim() or not by_axis:
        raise IndexError(f"{axis} indices do not fit a tensor of {out.dim()} dimensions")
    # Indexed axes that are not neighbours come first, as they do in NumPy.
    first = min(by_axis) if max(by_axis) - min(by_axis) < len(by_axis) else 0
    view, end = out.movedim(list(by_axis), list(range(first, first + len(by_axis)))), first + len(by_axis)
    rows: Any = 0
    for axis, index in by_axis.items():
        rows = rows * out.shape[axis] + _checked(index, out.shape[axis], out.device, wraps=True)
    parts = view.shape[:first], view.shape[first:end], view.shape[end:]
    outer, length, inner = map(math.prod, parts)
    _write(view, (outer, length, inner), rows, x.expand(*parts[0], *rows.shape, *parts[2]), adds)
    return out


@covers("put_", Way.KERNEL, Integers.OURS, None)
def _put(out: Tensor, index: Tensor, x: Tensor, adds: bool = False) -> Tensor:
    return _write(out, (1, out.numel(), 1), _checked(index, out.numel(), out.device, wraps=True), x, adds)


def _scatter(out: Tensor, dim: int, index: Tensor, x: Tensor, adds: bool) -> Tensor:
    if not index.numel():
        return out
    axis, (wide, index, x) = sum(axes_of(out, dim)), torch.atleast_1d(out, index, x)
    require(wide.dim() == index.dim() == x.dim(), "the index must have as many dimensions as self and src")
    places: Any = 0
    for other, (length, count) in enumerate(zip(wide.shape, index.shape, strict=True)):
        require(count <= x.shape[other] and (count <= length or other == axis), "the index is too large")
        steps = torch.arange(count, device=out.device).view(-1, *[1] * (index.dim() - 1 - other))
        places = places * length + (_checked(index, length, out.device) if other == axis else steps)
    return _write(out, (1, out.numel(), 1), places, x[tuple(map(slice, index.shape))], adds)


covers("scatter_add_", Way.KERNEL, Integers.NATIVE)(partial(_scatter, adds=True))


@covers("scatter_", Way.KERNEL, Integers.OURS, None)
def _scatter_or_reduce(out: Tensor, dim: int, index: Tensor, x: Any, reduce: str | None = None) -> Any:
    if reduce not in (None, "add"):
        raise not_covered(f"scatter with reduce={reduce!r}")
    if not isinstance(x, Tensor):
        return _scatter(out, dim, index, out.new_full(index.shape, x), True) if reduce else NotImplemented
    return _scatter(out, dim, index, x, bool(reduce))


@covers("scatter_reduce_", Way.KERNEL, Integers.NATIVE)
def _scatter_reduce(
    out: Tensor, dim: int, index: Tensor, x: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if reduce in ("amax", "amin"):
        return out.scatter_reduce_(dim, index, x, reduce, include_self=include_self).add_(0.0)
    if reduce not in ("sum", "mean"):
        raise not_covered(f"scatter_reduce with reduce={reduce!r}")
    _scatter(out if include_self else out.scatter_(dim, index, 0), dim, index, x, True)
    if reduce == "sum":
        return out
    counts = torch.full_like(out, include_self, dtype=torch.int64).scatter_add_(
        dim, index, torch.ones_like(index).long()
    )
    return apply(functions.divide, out, counts.clamp(min=1), out=out)


@covers("embedding_dense_backward", Way.KERNEL)
def _embedding_backward(g: Tensor, ids: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    ids, width = ids.flatten().long(), g.shape[-1]
    if by_frequency:
        frequencies = ids.new_zeros(count).index_add_(0, ids, torch.ones_like(ids))
        g = apply(functions.divide, g.reshape(-1, width), frequencies[ids, None])
    targets, order = ids.masked_fill(ids == padding, -1).sort(stable=True)
    launch(
        add_rows, g.contiguous(), targets, order, out := g.new_zeros(count, width), 1, len(ids), count, width
    )
    return out


@covers("embedding_bag", Way.COMPOSITE)
def _embedding_bag(
    weight: Tensor, ids: Tensor, offsets: Tensor, by_frequency: bool = False, mode: int = 0,
    sparse: bool = False, factors: Tensor | None = None, has_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`mode` is 0 for the sum, and 1 for the mean."""
    if mode > 1 or sparse or by_frequency:
        raise not_covered("embedding_bag with mode='max', sparse or scale_grad_by_freq")
    count, padding = len(offsets) - has_last_offset, -1 if padding is None else padding % len(weight)
    bags = torch.bucketize(torch.arange(len(ids), device=ids.device), offsets.long(), right=True) - 1
    # What is left out goes to one more bag.
    bags, rows = bags.masked_fill(ids == padding, count), torch.embedding(weight, ids, padding)
    rows = rows if factors is None else rows * factors[:, None]
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))[:count]
    totals = weight.new_zeros(count + 1, weight.shape[1]).index_add(0, bags, rows)[:count]
    return totals / sizes.clamp(min=1)[:, None] if mode else totals, bags, sizes, sizes


@covers("unfold_backward", Way.KERNEL)
def _unfold_backward(g: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    out = g.new_zeros(shape)
    for target, term in zip(out.unfold(dim, size, step).unbind(-1), g.unbind(-1), strict=True):
        target.add_(term)
    return out
