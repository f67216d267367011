"""Run a formula on PyTorch's tensors, with its broadcasting and its choice of the result's layout."""

import ctypes
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.pointwise.pointwise import AXES, merged_axes, pointwise
from mesh.views.pytorch.exact.launch import launch
from mesh.views.pytorch.exact.table import require

_VALUES = [f"{operand}_value" for operand in "abcdef"]


def apply(formula: Any, *operands: Any, out: torch.Tensor | None = None) -> torch.Tensor:
    """A formula of tensors and numbers, which broadcast and become float32. `out` may be an operand."""
    tensors, given, values = [], [], {}
    for name, each in zip(_VALUES, operands, strict=False):
        if isinstance(each, torch.Tensor):
            tensors.append(each)
            if each.ndim or not each.is_cpu:
                given.append(each if each.dtype is torch.float32 else each.float())
                continue
        given.append(0.0)
        values[name] = ctypes.c_float(float(each)).value
    model = tensors[0]
    shape, device = model.shape, model.device
    if len(tensors) > 1:
        shape = _broadcast(*[each.shape for each in tensors])
        # As in PyTorch, the result is laid out like the first operand that has a layout to give.
        model = next((each for each in tensors if each.shape == shape and 0 not in each.stride()), model)
        device = next((each.device for each in tensors if not each.is_cpu), device)
    if out is not None and _can_write(out, shape, device, tensors):
        result = out
    elif model.shape != shape:
        result = torch.empty(shape, dtype=torch.float32, device=device)
    else:
        result = torch.empty_like(model, dtype=torch.float32, device=device)
    if len(shape) > AXES and _has_too_many_axes(result, given):
        given = [
            each.expand(shape).contiguous() if isinstance(each, torch.Tensor) else each for each in given
        ]
        result = torch.empty(shape, dtype=torch.float32, device=device)
    launch(plan_formula, formula, result, *given, **values)
    return result if out is None or out is result else store(out, result)


def store(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    require(
        out.shape == result.shape, f"a result of shape {list(result.shape)} cannot go into {list(out.shape)}"
    )
    require(torch.can_cast(result.dtype, out.dtype), f"a result of {result.dtype} cannot go into {out.dtype}")
    return out.copy_(result)


@lru_cache(maxsize=1 << 12)
def _broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise RuntimeError(f"the shapes {', '.join(str(list(s)) for s in shapes)} do not broadcast") from None


def _can_write(out: torch.Tensor, shape: Shape, device: torch.device, operands: list[torch.Tensor]) -> bool:
    if out.shape != shape or out.dtype is not torch.float32 or out.device != device or 0 in out.stride():
        return False
    storage = out.untyped_storage().data_ptr()
    return all(each is out or each.untyped_storage().data_ptr() != storage for each in operands)


def _has_too_many_axes(out: torch.Tensor, operands: list[Any]) -> bool:
    tensors = [each.expand(out.shape) for each in (out, *operands) if isinstance(each, torch.Tensor)]
    return len(merged_axes(out.shape, [each.stride() for each in tensors])) > AXES


def plan_formula(formula: Any, out: Tensor, *operands: Tensor | float) -> Launch:
    def expanded(tensor: Tensor) -> Tensor:
        wide = tensor.widen(len(out.shape))
        strides = tuple(stride * (n > 1) for n, stride in zip(wide.shape, wide.strides, strict=True))
        return replace(wide, shape=out.shape, strides=strides)

    return pointwise(
        formula, out, *(expanded(each) if isinstance(each, Tensor) else each for each in operands)
    )
