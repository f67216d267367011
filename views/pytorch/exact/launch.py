"""Run our kernels in the memory of PyTorch's tensors, and on its stream or its number of threads."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from mesh.kernels import DeviceError
from mesh.kernels.core.backend import Relaunch
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Memory, Shape, Tensor
from mesh.kernels.cpu import eager
from mesh.views.pytorch.exact.errors import not_covered
from mesh.views.pytorch.exact.table import require

# Some kernels are chosen by whether their tensors are aligned to this many bytes.
_ALIGNMENT = 16
# It finds whichever OpenMP library PyTorch was linked to.
_OPENMP = ctypes.CDLL(torch._C.__file__)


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


def materialized(x: torch.Tensor) -> torch.Tensor:
    """Autograd may give a Function zeros that have no memory."""
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device) if x._is_zerotensor() else x


def unchecked() -> Any:
    """A context in which operators skip the mode: for NATIVE ones, and for figures that decide no bits."""
    return torch._C._DisableTorchDispatch()
