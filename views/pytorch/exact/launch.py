"""Run our kernels in the memory of PyTorch's tensors, and on its stream or its number of threads."""

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from mesh.kernels import DeviceError
from mesh.kernels.core.backend import Relaunch
from mesh.kernels.core.jit import blocks
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Memory, Shape, Tensor
from mesh.kernels.cpu import eager
from mesh.views.pytorch.exact.errors import not_covered
from mesh.views.pytorch.exact.table import require

Plan = Callable[..., Launch | Iterable[Launch]]

# Some kernels are chosen by whether their tensors are aligned to 16 bytes. Scratch starts at a cache line.
_ALIGNMENT, _LINE = 16, 128
# It finds whichever OpenMP library PyTorch was linked to.
_OPENMP = ctypes.CDLL(torch._C.__file__)


class _Layout(tuple[Shape, Shape, torch.dtype, torch.device, int]):
    """A tensor's shape, strides, type and device, and its bytes past an aligned address."""


class _Call(NamedTuple):
    relaunch: Relaunch
    values: list[int | float]
    #: For each tensor that the kernel takes: its place in `values`, which given one holds it, and where.
    tensors: list[tuple[int, int, int]]
    places: dict[str, int]


class _Prepared(NamedTuple):
    calls: list[_Call]
    device: torch.device
    scratch_bytes: int


def launch(plan: Plan, *arguments: Any, **fresh: int | float) -> None:
    """Run `plan(*arguments)`, which sees each tensor as one of ours. With an empty one, nothing runs.

    Launches are made and checked once for each layout. `fresh` overrides those of the kernels' arguments
    that change from call to call, and on which their manifests do not depend.
    """
    signature, addresses = list(arguments), []
    for place, each in enumerate(arguments):
        if isinstance(each, torch.Tensor):
            addresses.append(address := each.data_ptr())
            signature[place] = _Layout(
                (each.shape, each.stride(), each.dtype, each.device, address % _ALIGNMENT)
            )
    if (prepared := _prepare(plan, *signature)) is None:
        return
    if not all(addresses):
        raise not_covered("a tensor that has no memory")
    calls, device, scratch_bytes = prepared
    if scratch_bytes:
        addresses.append((_held := torch.empty(scratch_bytes, dtype=torch.uint8, device=device)).data_ptr())
    index = device.index
    where = torch.get_num_threads() if index is None else torch._C._cuda_getCurrentRawStream(index)
    for relaunch, values, tensors, places in calls:
        values = values.copy()
        for place, source, offset in tensors:
            values[place] = addresses[source] + offset
        for name, value in fresh.items():
            values[places[name]] = value
        relaunch(values, where)


def scratch(like: Tensor, size: int, dtype: DTypeLike = np.float32) -> Tensor:
    """For a plan: a vector on the same device, which lasts for one run of its launches."""
    return Memory(like.memory.device, 0, size * np.dtype(dtype).itemsize).tensor((size,), dtype)


def as_stored(x: Tensor) -> Tensor:
    """For a plan: the elements of a tensor that fills its memory, in that memory's order."""
    return replace(x, shape=(x.size,), strides=(1,))


@lru_cache(maxsize=1 << 14)
def _prepare(plan: Plan, *signature: Any) -> _Prepared | None:
    layouts = {place: each for place, each in enumerate(signature) if isinstance(each, _Layout)}
    device, *others = dict.fromkeys(layout[3] for layout in layouts.values())
    require(not others, f"expected all tensors to be on {device}, but one is on {others and others[0]}")
    if any(0 in layout[0] for layout in layouts.values()):
        return None
    ours = {place: _tensor(layout) for place, layout in layouts.items()}
    made = plan(*(ours.get(place, each) for place, each in enumerate(signature)))
    homes = {tensor.memory: (source, -tensor.address) for source, tensor in enumerate(ours.values())}
    calls, scratch_bytes = [], 0
    for each in [made] if isinstance(made, Launch) else made:
        tensors = []
        for place, argument in enumerate(each.arguments.values()):
            if isinstance(argument, Tensor):
                if argument.memory not in homes:
                    homes[argument.memory] = len(ours), scratch_bytes
                    scratch_bytes += blocks(argument.memory.size, _LINE) * _LINE
                source, start = homes[argument.memory]
                tensors.append((place, source, start + argument.address))
        places = {name: place for place, name in enumerate(each.arguments)}
        calls.append(_Call(_relaunch(each, device), list(each.values().values()), tensors, places))
    return _Prepared(calls, device, scratch_bytes)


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
