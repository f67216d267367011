"""Checkpoint files: their format, their names, and which are kept. docs/formats.md has the layout."""

import hashlib
import re
import struct
from pathlib import Path

from mesh.errors import StorageError
from mesh.peers.files import write_atomically
from mesh.replica import Snapshot

CHECKPOINT_VERSION = 1
KEPT_OF_THIS_RUN = 3
KEPT_EARLIER_RUNS = 16

_MAGIC = b"LMESHCKP"
_HEAD = struct.Struct("<8sI?3xQQQ32s")
_HEAD_BYTES = _HEAD.size + 32
_NAME = re.compile(r"run(\d+)-step(\d+)\.ckpt", re.ASCII)


class Damaged(StorageError):
    """A checkpoint's bytes are wrong. One that cannot be read, or is of a later format, may be whole."""


def encode_head(snapshot: Snapshot) -> bytes:
    """The bytes that come before the snapshot's data."""
    fields = snapshot.agreed, snapshot.step, snapshot.tag, len(snapshot.data), snapshot.digest
    head = _HEAD.pack(_MAGIC, CHECKPOINT_VERSION, *fields)
    return head + hashlib.sha256(head).digest()


def decode(raw: bytes) -> Snapshot:
    """Raises StorageError, with the fault as the end of a sentence about the file."""
    if len(raw) < _HEAD_BYTES or not raw.startswith(_MAGIC):
        raise Damaged("does not start as a checkpoint")
    if hashlib.sha256(raw[: _HEAD.size]).digest() != raw[_HEAD.size : _HEAD_BYTES]:
        raise Damaged("has a header that fails its checksum")
    _, version, agreed, step, tag, size, digest = _HEAD.unpack_from(raw)
    if version != CHECKPOINT_VERSION:
        raise StorageError(f"has format {version}, from a newer lockstep-mesh; upgrade")
    if len(raw) - _HEAD_BYTES != size:
        raise Damaged(f"holds {len(raw) - _HEAD_BYTES} bytes of state, not {size}")
    snapshot = Snapshot(step, tag, raw[_HEAD_BYTES:], digest, agreed)
    if not snapshot.intact:
        raise Damaged("fails its digest")
    return snapshot


def read(path: Path) -> Snapshot:
    try:
        return decode(path.read_bytes())
    except FileNotFoundError as error:
        raise Damaged(f"the checkpoint {path} is gone") from error
    except OSError as error:
        raise StorageError(
            f"the checkpoint {path} cannot be read ({error.strerror}); move it away to use an earlier one"
        ) from error
    except StorageError as error:
        raise type(error)(f"the checkpoint {path} {error}") from error


def write(folder: Path, run: int, snapshot: Snapshot) -> None:
    write_atomically(folder / f"run{run}-step{snapshot.step}.ckpt", encode_head(snapshot), snapshot.data)


def listing(folder: Path) -> list[tuple[int, int, Path]]:
    """Each checkpoint's run, step and path, newest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted(((int(match[1]), int(match[2]), path) for match, path in matches if match), reverse=True)


def prune(folder: Path) -> None:
    """Keep the newest few of the latest run, and the last one of each recent run before it."""
    runs: dict[int, list[Path]] = {}
    for run, _, path in listing(folder):
        runs.setdefault(run, []).append(path)
    for age, paths in enumerate(runs.values()):
        for path in paths[KEPT_OF_THIS_RUN if age == 0 else int(age <= KEPT_EARLIER_RUNS) :]:
            path.unlink(missing_ok=True)
