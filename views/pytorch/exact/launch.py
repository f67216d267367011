"""Run our kernels in the memory of PyTorch's tensors, and on its stream or its number of threads."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from mesh.kernels import DeviceError
from mesh.kernels.axes.transposition import transpose
from mesh.kernels.core.backend import Relaunch
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Memory, Shape, Tensor, dense_strides
from mesh.kernels.cpu import eager
from mesh.kernels.pointwise.pointwise import AXES, merged_axes, pointwise
from mesh.views.pytorch.exact.errors import not_covered
from mesh.views.pytorch.exact.table import require

# Some kernels are chosen by whether their tensors are aligned to this many bytes.
_ALIGNMENT = 16
# It finds whichever OpenMP library PyTorch was linked to.
_OPENMP = ctypes.CDLL(torch._C.__file__)
_VALUES = [f"{operand}_value" for operand in "abcdef"]


class _Layout(tuple[Shape, Shape, torch.dtype, torch.device, int]):
    """A tensor's shape, strides, type and device, and its bytes past an aligned address."""


class _Prepared(NamedTuple):
    relaunch: Relaunch
    device: torch.device
    values: list[int | float]
    #: For each tensor that the kernel takes: its place in `values`, the argument that holds it, and where.
    tensors: list[tuple[int, int, int]]
    places: dict[str, int]


def launch(plan: Callable[..., Launch], *arguments: Any, **fresh: int | float) -> None:
    """Run `plan(*arguments)`, which sees each tensor as one of ours. With an empty one, nothing runs.

    The launch is made and checked once for each layout. `fresh` overrides those of the kernel's arguments
    that change from call to call, and on which its manifest does not depend.
    """
    signature = [
        _Layout((each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % _ALIGNMENT))
        if isinstance(each, torch.Tensor)
        else each
        for each in arguments
    ]
    if (prepared := _prepare(plan, *signature)) is None:
        return
    values, device = prepared.values.copy(), prepared.device
    for place, argument, offset in prepared.tensors:
        if not (address := arguments[argument].data_ptr()):
            raise not_covered("a tensor that has no memory")
        values[place] = address + offset
    for name, value in fresh.items():
        values[prepared.places[name]] = value
    is_cpu = device.index is None
    prepared.relaunch(
        values, torch.get_num_threads() if is_cpu else torch._C._cuda_getCurrentRawStream(device.index)
    )


@lru_cache(maxsize=1 << 14)
def _prepare(plan: Callable[..., Launch], *signature: Any) -> _Prepared | None:
    layouts = {place: each for place, each in enumerate(signature) if isinstance(each, _Layout)}
    device, *others = dict.fromkeys(layout[3] for layout in layouts.values())
    require(not others, f"expected all tensors to be on {device}, but one is on {others and others[0]}")
    if any(0 in layout[0] for layout in layouts.values()):
        return None
    ours = {place: _tensor(layout) for place, layout in layouts.items()}
    made = plan(*(ours.get(place, each) for place, each in enumerate(signature)))
    sources = {tensor.memory: place for place, tensor in ours.items()}
    tensors = [
        (place, sources[each.memory], each.address - ours[sources[each.memory]].address)
        for place, each in enumerate(made.arguments.values())
        if isinstance(each, Tensor)
    ]
    places = {name: place for place, name in enumerate(made.arguments)}
    return _Prepared(_relaunch(made, device), device, list(made.values().values()), tensors, places)


def _tensor(layout: _Layout) -> Tensor:
    shape, strides, kind, device, misalignment = layout
    dtype, memory = np.dtype(str(kind).removeprefix("torch.")), Memory(device.type, 0, 0)
    tensor = Tensor(memory, dtype, tuple(shape), strides, misalignment // dtype.itemsize)
    memory.size = (tensor.offset + tensor.extent) * dtype.itemsize
    return tensor


def _relaunch(made: Launch, device: torch.device) -> Relaunch:
    if device.type == "cpu":
        return eager.prepare(made, _OPENMP)
    if device.type != "cuda":
        raise not_covered(f"the device {device}")
    try:
        from mesh.kernels.cuda.eager import prepare
    except ImportError as error:
        raise DeviceError("on a GPU, exact mode needs the [cuda] extra of lockstep-mesh") from error
    return prepare(made, device.index)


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
    launch(_plan_pointwise, formula, result, *given, **values)
    return result if out is None or out is result else store(out, result)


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


def materialized(x: torch.Tensor) -> torch.Tensor:
    """Autograd may give a Function zeros that have no memory."""
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device) if x._is_zerotensor() else x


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


def _plan_pointwise(formula: Any, out: Tensor, *operands: Tensor | float) -> Launch:
    def expanded(tensor: Tensor) -> Tensor:
        wide = tensor.widen(len(out.shape))
        strides = tuple(stride * (n > 1) for n, stride in zip(wide.shape, wide.strides, strict=True))
        return replace(wide, shape=out.shape, strides=strides)

    return pointwise(
        formula, out, *(expanded(each) if isinstance(each, Tensor) else each for each in operands)
    )


def unchecked() -> Any:
    """A context in which operators skip the mode: for NATIVE ones, and for figures that decide no bits."""
    return torch._C._DisableTorchDispatch()
