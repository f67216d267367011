"""Copy tensors between the layouts that PyTorch has and those that our kernels need."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

import torch

from mesh.kernels.axes.transposition import transpose
from mesh.kernels.core.tensor import Shape, dense_strides
from mesh.kernels.pointwise.pointwise import merged_axes
from mesh.views.pytorch.exact.launch import launch


def dense(x: torch.Tensor) -> torch.Tensor:
    """`x.contiguous()`, but quicker for a stack of transposed matrices, as between NCHW and NHWC."""
    if x.is_contiguous() or x.dtype is not torch.float32 or not (sizes := _transposed(x.shape, x.stride())):
        return x.contiguous()
    launch(transpose, x.as_strided((x.numel(),), (1,)), out := x.new_empty(x.shape), *sizes)
    return out


@lru_cache(maxsize=1 << 12)
def _transposed(shape: Shape, strides: Shape) -> tuple[int, int, int] | None:
    """The stack's sizes as it is stored, if it is such a stack."""
    match merged_axes(shape, [dense_strides(shape), strides]):
        case [*lead, (columns, _, 1), (rows, _, step)] if step == columns and len(lead) < 2:
            outer, _, gap = lead[0] if lead else (1, 0, rows * columns)
            return (outer, rows, columns) if gap == rows * columns else None
    return None


def are_apart(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether each fills a stretch of memory of its own, so that a GPU may take them all at once."""
    stretches = []
    for x in tensors:
        is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
        if not (is_dense and (start := x.data_ptr())) or x.is_neg():
            return False
        stretches.append((start, start + x.nbytes))
    return all(end <= start for (_, end), (start, _) in pairwise(sorted(stretches)))


def layout_of(*tensors: torch.Tensor) -> torch.memory_format:
    """Results are channels-last if an argument is, so that the user's `view` works as it does in PyTorch."""
    for x in tensors:
        if (
            x.dim() == 4
            and not x.is_contiguous()
            and x.stride(1) == 1 < x.stride(3) <= x.stride(2) <= x.stride(0)
        ):
            return torch.channels_last
    return torch.contiguous_format


def laid_out(x: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
    if x.is_contiguous(memory_format=layout):
        return x
    return channels_last(x).permute(0, 3, 1, 2) if layout is torch.channels_last else dense(x)


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return dense(x.permute(0, 2, 3, 1))
