"""Read a stream of tokens: the bytes of a UTF-8 file, or the ids in an .npy file, which is memory-mapped."""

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


def holds_ids(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_tokens(path: Path, vocabulary: int) -> Array:
    with reading(path):
        return _ids(path, vocabulary) if holds_ids(path) else _bytes(path)


def _bytes(path: Path) -> Array:
    tokens: Array = np.fromfile(path, np.uint8)
    chunks = (tokens[at : at + _CHECKED_BYTES].tobytes() for at in range(0, tokens.size, _CHECKED_BYTES))
    try:
        for _ in codecs.iterdecode(chunks, "utf-8"):
            pass
    except UnicodeDecodeError as error:
        raise BadValue(f"{path} is not text in UTF-8 ({error.reason}); save it in that encoding") from error
    if not tokens.size:
        raise BadValue(f"{path} is empty")
    return tokens[3:] if tokens[:3].tobytes() == codecs.BOM_UTF8 else tokens


def _ids(path: Path, vocabulary: int) -> Array:
    tokens = np.load(path, mmap_mode="r", allow_pickle=False)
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
