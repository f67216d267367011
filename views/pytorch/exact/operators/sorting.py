"""Extremes and sorting. Of equal values the first comes first, zeros are equal, and NaN is the largest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mesh.views.pytorch.exact.table import IEEE, Integers, Way, covers, require


def _extreme(of_all: Callable[..., Tensor], place_of: Callable[..., Tensor]) -> Callable[..., Any]:
    def extreme(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return of_all(x) + 0.0
        places = place_of(x, dim, True)
        both = x.gather(dim, places), places
        return both if keepdim else tuple(each.squeeze(dim) for each in both)

    return extreme


# Devices differ in which of two zeros they return, and adding +0 makes either +0.
covers("amax", Way.KERNEL, Integers.NATIVE, IEEE)(lambda *args: torch.amax(*args) + 0.0)
covers("amin", Way.KERNEL, Integers.NATIVE, IEEE)(lambda *args: torch.amin(*args) + 0.0)
covers("max", Way.KERNEL, Integers.NATIVE, IEEE)(_extreme(torch.amax, torch.argmax))
covers("min", Way.KERNEL, Integers.NATIVE, IEEE)(_extreme(torch.amin, torch.argmin))


@covers("aminmax", Way.KERNEL, Integers.NATIVE, IEEE)
def _aminmax(x: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return tuple(each + 0.0 for each in torch.aminmax(x, **options))


def _keys(x: Tensor) -> Tensor:
    """Integers that compare as the values are to."""
    if not x.is_floating_point():
        return x
    bits = x.view(whole := torch.int32 if x.dtype is torch.float32 else torch.int64)
    size = bits & torch.iinfo(whole).max
    return torch.where(x.isnan(), torch.iinfo(whole).max, torch.where(bits < 0, -size, size))


def _ranked(
    x: Tensor, dim: int, descending: bool, first: int = 0, count: int | None = None
) -> tuple[Tensor, Tensor]:
    """The values and the places of a stretch of the stable sort."""
    places = _keys(x).sort(dim=dim, descending=descending, stable=True).indices
    if count is not None:
        require(0 <= first <= first + count <= (x.shape[dim] if x.dim() else 1), "k is out of range")
        places = places.narrow(dim, first, count).contiguous() if x.dim() else places
    return x.gather(dim, places), places


@covers("sort", Way.KERNEL, Integers.OURS, IEEE)
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Tensor, Tensor]:
    return _ranked(x, dim, descending)


@covers("topk", Way.KERNEL, Integers.OURS, IEEE)
def _topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True
) -> tuple[Tensor, Tensor]:
    return _ranked(x, dim, largest, 0, k)


@covers("kthvalue", Way.KERNEL, Integers.OURS, IEEE)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return tuple(each if keepdim else each.squeeze(dim) for each in _ranked(x, dim, False, k - 1, 1))


@covers("median", Way.KERNEL, Integers.OURS, IEEE)
def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle values, or the first NaN."""
    if dim is None:
        return _median(x.flatten(), 0)[0]
    _, places = _kthvalue(x, ((x.shape[dim] if x.dim() else 1) + 1) // 2, dim, True)
    has_nan, first_nan = x.isnan().any(dim, True), x.isnan().byte().argmax(dim, True)
    places = torch.where(has_nan, first_nan, places)
    return tuple(each if keepdim else each.squeeze(dim) for each in (x.gather(dim, places), places))
