"""Tensors inside the containers that batches and outputs are made of."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Dicts, lists and tuples keep their types, and other mappings become dicts."""
    if isinstance(value, Mapping):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make") and not hasattr(value, "to"):
        return value._make(map_leaves(item, change) for item in value)
    return change(value)


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each with its keys and places, joined by dots."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(item, f"{name}.{key}" if name else str(key))


def to_device(value: Any, device: torch.device) -> Any:
    """Whatever has a `to` of its own, as a tokenizer's result does, keeps its type."""
    if device.type == "cpu":
        return value
    if isinstance(value, torch.Tensor):
        # From pinned memory, the copy waits for nothing that is queued on the device.
        is_plain = value.is_cpu and value.layout == torch.strided
        return (value.contiguous().pin_memory() if is_plain else value).to(device, non_blocking=True)
    if hasattr(value, "to"):
        return value.to(device)
    return map_leaves(value, lambda leaf: to_device(leaf, device) if hasattr(leaf, "to") else leaf)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The values in row-major order, on their device. It may share their memory."""
    flat = tensor.detach().to_dense().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """As `as_bytes`, on the host."""
    return memoryview(as_bytes(tensor).cpu().numpy())


def have_equal_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(torch.equal(as_bytes(one), as_bytes(other)))


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A quick one, which stays on the device. It shows a change that nobody tried to hide."""
    data = as_bytes(tensor)
    is_whole = not (len(data) % 8 or data.storage_offset() % 8)
    return (data.view(torch.int64) if is_whole else data).sum()
