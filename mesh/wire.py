"""Translate between messages and frames. docs/formats.md has the layout."""

import struct
from typing import Any, TypeVar

import msgpack

from mesh.errors import BadMessage, BadValue, WrongVersion
from mesh.limits import MAX_PEERS
from mesh.messages import (
    Chunk,
    Gradients,
    Heartbeat,
    Hello,
    Message,
    Rejection,
    Reply,
    Request,
    Total,
    WantGradients,
    WantState,
)
from mesh.schema import parse, plain

T = TypeVar("T")
Frame = bytes | memoryview

PROTOCOL_VERSION = 3
GRADIENTS_HEADER_BYTES = 64

_MAGIC = b"LM"
_KINDS: dict[int, type[Message]] = {
    1: Heartbeat,
    2: WantGradients,
    3: WantState,
    4: Chunk,
    5: Hello,
    6: Rejection,
    7: Request,
    8: Reply,
}
# A frame has the version in which its kind last changed, so that an older client can read what it is sent.
_VERSIONS: dict[type[Message], int] = {Chunk: 2, Heartbeat: 3, WantGradients: 3, WantState: 3, Hello: 3}
_PREFIXES = {kind: _MAGIC + bytes([_VERSIONS.get(kind, 1), code]) for code, kind in _KINDS.items()}
_GRADIENTS_PREFIX, _LAID_OUT_PREFIX, _TOTAL_PREFIX = (_MAGIC + bytes(end) for end in ((1, 0), (3, 0), (3, 9)))
_GRADIENTS, _LAYOUT = struct.Struct("<4sIQQHHHH32s"), struct.Struct("<Q")
_TOTAL = struct.Struct("<4sIQQQQ24x")
_MAX_ITEMS = 1 << 16


def encode(message: Message) -> Frame:
    if type(message) is Gradients:
        return gradients_header(message) + message.payload
    if type(message) is Total:
        return total_header(message) + message.payload
    # A reply may hold a model's weights, so the packer's buffer is copied only once.
    packer = msgpack.Packer(autoreset=False)
    packer.pack(plain(message))
    return b"".join((_PREFIXES[type(message)], packer.getbuffer()))


def gradients_header(gradients: Gradients) -> bytes:
    """A large payload follows this as a frame of its own, so that it need not be copied."""
    flags = (
        gradients.audit_next
        | bool(gradients.digest) << 1
        | gradients.is_shared << 2
        | gradients.is_marked << 3
        | gradients.is_connected << 4
    )
    piece = 0 if gradients.piece is None else gradients.piece + 1
    header = _GRADIENTS.pack(
        _LAID_OUT_PREFIX if gradients.layout else _GRADIENTS_PREFIX,
        gradients.epoch,
        gradients.step,
        gradients.tag,
        *gradients.span,
        flags,
        piece,
        gradients.digest,
    )
    return header + _LAYOUT.pack(gradients.layout) if gradients.layout else header


def total_header(total: Total) -> bytes:
    mask = sum(1 << rank for rank in total.sources)
    return _TOTAL.pack(_TOTAL_PREFIX, total.epoch, total.serial, total.tag, total.step, mask)


def decode(frame: Frame, payload: Frame = b"") -> Message:
    """Read a frame, or raise BadMessage. The payload of gradients stays in its frame's memory."""
    if len(frame) >= GRADIENTS_HEADER_BYTES:
        prefix, epoch, step, tag, first, end, flags, piece, digest = _GRADIENTS.unpack_from(frame)
        start, layout = GRADIENTS_HEADER_BYTES, 0
        if prefix == _LAID_OUT_PREFIX and len(frame) >= start + _LAYOUT.size:
            start, (layout,) = start + _LAYOUT.size, _LAYOUT.unpack_from(frame, start)
        if prefix == _GRADIENTS_PREFIX or layout:
            return Gradients(
                *(step, tag, epoch, (first, end), flags & 1 > 0, digest if flags & 2 else b""),
                *(payload or frame[start:], piece - 1 if piece else None, flags & 4 > 0),
                *(flags & 8 > 0, flags & 16 > 0, layout),
            )
        if prefix == _TOTAL_PREFIX:
            _, epoch, serial, tag, step, mask = _TOTAL.unpack_from(frame)
            sources = frozenset(rank for rank in range(MAX_PEERS) if mask >> rank & 1)
            return Total(serial, step, tag, epoch, sources, payload or frame[start:])
    if len(frame) < 4 or frame[:2] != _MAGIC:
        raise BadMessage("malformed message: it does not start as a lockstep-mesh frame")
    if not 1 <= frame[2] <= PROTOCOL_VERSION:
        raise WrongVersion(f"protocol version differs: got {frame[2]}, expected {PROTOCOL_VERSION}")
    if frame[3] not in _KINDS:
        raise BadMessage(f"malformed message: kind {frame[3]} is unknown or cut short")
    try:
        kind = _KINDS[frame[3]]
        if kind is Heartbeat and frame[2] == 1:
            return parse(Heartbeat, _nest_progress(unpack(dict[str, Any], frame[4:])))
        return unpack(kind, frame[4:])
    except BadValue as error:
        raise BadMessage(f"malformed message: {error}") from error


def _nest_progress(fields: dict[str, Any]) -> dict[str, Any]:
    """In version 1, a heartbeat has these among its own fields."""
    moved = "phase", "step", "frontier", "digest", "alarm", "finding"
    progress = {name: fields.pop(name) for name in moved if name in fields}
    fields.pop("base_agreed", None)
    return fields | {"progress": progress}


def pack(record: object) -> bytes:
    """A dataclass as a msgpack map."""
    packed: bytes = msgpack.packb(plain(record))
    return packed


def unpack(kind: type[T], packed: Frame) -> T:
    """The inverse of `pack`, for untrusted bytes. Raises BadValue."""
    try:
        # Skipping builds nothing, and proves that every length is backed by bytes before one is allocated.
        probe = msgpack.Unpacker(max_buffer_size=max(1, len(packed)))
        probe.feed(packed)
        probe.skip()
        return parse(kind, msgpack.unpackb(packed, max_array_len=_MAX_ITEMS, max_map_len=_MAX_ITEMS))
    except (ValueError, OverflowError, RecursionError, msgpack.UnpackException) as error:
        raise BadValue(
            f"not valid msgpack for a {kind.__name__} ({error or type(error).__name__})"
        ) from error
