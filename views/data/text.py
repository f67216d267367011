"""Read a stream of tokens: the bytes of a UTF-8 file, or the ids in an .npy or .bin file, which is mapped."""

import codecs
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mesh.errors import BadValue
from mesh.views.data.arrays import Array, reading

BYTE_VOCABULARY = 256
_CHECKED_BYTES = 1 << 22
# Ids are never negative, so each of these has the same bits as a type that kernels read.
_AS_READ = {"int8": "uint8", "int16": "uint16", "uint32": "int32", "uint64": "int64"}


@dataclass(frozen=True)
class Stream:
    """An example starts at every token."""

    tokens: Array


def holds_ids(path: Path, vocabulary: int) -> bool:
    """A .bin file may also be text, if the job names no other vocabulary."""
    if path.suffix.lower() != ".bin":
        return path.suffix.lower() == ".npy"
    with reading(path), path.open("rb") as file:
        return vocabulary not in (0, BYTE_VOCABULARY) or _is_binary(file.read(_CHECKED_BYTES))


def read_tokens(path: Path, vocabulary: int) -> Array:
    with reading(path):
        return _ids(path, vocabulary) if holds_ids(path, vocabulary) else _bytes(path)


def _is_binary(start: bytes) -> bool:
    """Small ids and UTF-16 are valid UTF-8, but with a zero in every other byte."""
    return start.count(0) > len(start) / 64


def _bytes(path: Path) -> Array:
    tokens: Array = np.fromfile(path, np.uint8)
    if _is_binary(tokens[:_CHECKED_BYTES].tobytes()):
        raise BadValue(f"{path} is not text in UTF-8: it is full of zeros. Name a file of token ids .bin")
    chunks = (tokens[at : at + _CHECKED_BYTES].tobytes() for at in range(0, tokens.size, _CHECKED_BYTES))
    try:
        for _ in codecs.iterdecode(chunks, "utf-8"):
            pass
    except UnicodeDecodeError as error:
        raise BadValue(f"{path} is not text in UTF-8 ({error.reason}); save it in that encoding") from error
    if not tokens.size:
        raise BadValue(f"{path} is empty")
    return tokens[3:] if tokens[:3].tobytes() == codecs.BOM_UTF8 else tokens


def _raw_ids(path: Path, vocabulary: int) -> Array:
    """Of 16 bits, or of 32 or 64 if most values fit the vocabulary so. Two narrow ids seldom do as one."""
    if not (size := path.stat().st_size) or size % 2:
        raise BadValue(f"{path} has {size} bytes, which are not token ids of 16, 32 or 64 bits")
    raw = np.memmap(path, np.uint8, "r")
    for width in (8, 4):
        if not size % width and (raw[:_CHECKED_BYTES].view(f"<u{width}") < vocabulary).mean() > 0.9:
            return raw.view(f"<u{width}")
    if vocabulary > 1 << 16:
        raise BadValue(f"a vocabulary of {vocabulary} needs ids of 32 bits, which {path} does not hold")
    return raw.view("<u2")


def _ids(path: Path, vocabulary: int) -> Array:
    is_raw = path.suffix.lower() == ".bin"
    tokens = _raw_ids(path, vocabulary) if is_raw else np.load(path, mmap_mode="r", allow_pickle=False)
    if not isinstance(tokens, np.ndarray):
        tokens.close()
        raise BadValue(f"{path} is an .npz archive; save the token ids with numpy.save")
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not tokens.dtype.isnative or not tokens.size:
        raise BadValue(
            f"{path} must hold one row of little-endian integers, not {tokens.shape} {tokens.dtype}"
        )
    for place in (int(tokens.argmin()), int(tokens.argmax())):
        if not 0 <= int(tokens[place]) < vocabulary:
            raise BadValue(f"{path}: token {place} is {tokens[place]}, but data.vocabulary is {vocabulary}")
    return tokens.view(_AS_READ.get(tokens.dtype.name, tokens.dtype.name))
