"""The state from which a script's runs start. Its file is named by its digest."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from mesh.errors import StorageError
from mesh.peers.files import write_atomically
from mesh.program import Piece

_PREFIX, _SUFFIX = "initial-", ".state"


def digest_of(pieces: Iterable[Piece]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:24]


def find(folders: Iterable[Path]) -> Path | None:
    return next((path for folder in folders for path in folder.glob(f"{_PREFIX}*{_SUFFIX}")), None)


def digest_in(path: Path) -> str:
    return path.name.removeprefix(_PREFIX).removesuffix(_SUFFIX)


def write(folder: Path, pieces: Sequence[Piece]) -> Path:
    write_atomically(path := folder / f"{_PREFIX}{digest_of(pieces)}{_SUFFIX}", *pieces)
    return path


def read(path: Path) -> bytes:
    if digest_of([data := path.read_bytes()]) != digest_in(path):
        raise StorageError(f"{path} fails its digest; remove it, and this peer copies another's")
    return data
