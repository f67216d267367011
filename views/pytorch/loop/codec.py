"""Turn `state_dict`s and results into bytes and back, without pickle. docs/formats.md has the layout."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgpack
import numpy as np
import torch
from xxhash import xxh3_64

from mesh.errors import BadValue
from mesh.program import Piece
from mesh.views.pytorch.nested import as_bytes, raw_bytes

_LENGTH_BYTES = 8
_MOST_DEPTH = 64
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


#: Says whether a tensor is to be decoded on the host.
Placement = Callable[[torch.Tensor], bool]


def as_it_is(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cpu)


def on_the_host(_tensor: torch.Tensor) -> bool:
    return True


def on_the_device(_tensor: torch.Tensor) -> bool:
    return False


def encode(value: Any, name: str, placement: Placement = as_it_is) -> list[Piece]:
    """Equal values give equal bytes. The pieces may share the memory of tensors."""
    pieces: list[Piece] = []
    outline = msgpack.packb(_outline(value, (name,), pieces, placement))
    return [len(outline).to_bytes(_LENGTH_BYTES, "little"), outline, *pieces]


def digest_of(pieces: Iterable[Piece]) -> bytes:
    digest = xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def decode(data: Piece, device: torch.device) -> Any:
    """Tensors that were not on the host go to `device`."""
    data = memoryview(data)
    at = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    outline = msgpack.unpackb(data[_LENGTH_BYTES:at])

    def take(size: int) -> "np.typing.NDArray[np.uint8]":
        nonlocal at
        at += size
        return np.frombuffer(data[at - size : at], np.uint8)

    def build(item: Any) -> Any:
        if not isinstance(item, list):
            return item
        kind, *fields = item
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({build(key): build(value) for key, value in fields})
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(build, fields))
        if kind == "tensor":
            dtype, shape, strides, is_on_host = getattr(torch, fields[0]), *fields[1:]
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            as_bytes(tensor).numpy()[:] = take(tensor.nbytes)
            place = "cpu" if is_on_host else device
            return (
                torch.empty_strided(shape, strides, dtype=dtype, device=place).copy_(tensor)
                if strides
                else tensor.to(place)
            )
        if kind == "sparse":
            return torch.sparse_coo_tensor(
                build(fields[0]), build(fields[1]), fields[2], check_invariants=True
            )
        if kind in ("array", "scalar"):
            array = np.empty(fields[1], fields[0])
            array.reshape(-1).view(np.uint8)[:] = take(array.nbytes)
            return array if kind == "array" else array[()]
        if kind == "deque":
            return deque(map(build, fields[1:]), fields[0])
        return int(fields[0], 16) if kind == "int" else getattr(torch, fields[0])

    return build(outline)


def _outline(value: Any, path: tuple[object, ...], pieces: list[Piece], placement: Placement) -> Any:
    """A scalar stands for itself, and anything else is a list that starts with its kind."""

    def inner(item: Any, key: object) -> Any:
        return _outline(item, (*path, key), pieces, placement)

    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            parts = inner(value._indices(), "indices"), inner(value._values(), "values")
            return ["sparse", *parts, list(value.shape)]
        pieces.append(raw_bytes(value))
        strides = None if value.is_contiguous() else torch.empty_like(value, device="meta").stride()
        return ["tensor", _name(value.dtype), list(value.shape), strides, placement(value)]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        pieces.append(value.tobytes())
        return ["array" if isinstance(value, np.ndarray) else "scalar", value.dtype.str, value.shape]
    if value is None or type(value) in (bool, float, str, bytes):
        return value
    if type(value) is int:
        return value if abs(value) < 2**63 else ["int", hex(value)]
    if isinstance(value, torch.dtype):
        return ["dtype", _name(value)]
    where = "".join([str(path[0]), *(f"[{key!r}]" for key in path[1:9])])
    if len(path) > _MOST_DEPTH:
        raise BadValue(f"{where} is nested more than {_MOST_DEPTH} deep, or holds itself")
    kind = type(value).__name__
    if isinstance(value, Mapping):
        pairs = ([inner(key, key), inner(item, key)] for key, item in value.items())
        return [kind if kind in _MAPPINGS else "dict", *pairs]
    if isinstance(value, list | tuple | set | frozenset | deque):
        ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        items = [inner(item, place) for place, item in enumerate(ordered)]
        if isinstance(value, deque):
            return ["deque", value.maxlen, *items]
        return [next(name for name, base in _SEQUENCES.items() if isinstance(value, base)), *items]
    raise BadValue(
        f"{where} is a {kind}, which cannot be stored: use tensors, arrays, numbers, text, lists and dicts"
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
