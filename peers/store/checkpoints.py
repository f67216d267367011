"""Checkpoint files: their format, their names, and which are kept. docs/formats.md has the layout."""

import hashlib
import re
import struct
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mesh.errors import StorageError
from mesh.limits import MAX_PEERS
from mesh.peers.files import write_atomically
from mesh.peers.store.spill import mapped
from mesh.snapshot import LARGE_STATE_BYTES, InHand, Snapshot, StepRange, hull

CHECKPOINT_VERSION = 2
KEPT_OF_THIS_RUN = 3
KEPT_EARLIER_RUNS = 16

_MAGIC = b"LMESHCKP"
_HEAD = struct.Struct("<8sI?3xQQQ32s")
#: From version 2 on, this follows: the sources as a mask, and the unaudited steps.
_TRUST = struct.Struct("<QQQ")
_CHECK_BYTES = 32
_MOST_HEAD_BYTES = _HEAD.size + _TRUST.size + 2 * _CHECK_BYTES
_NAME = re.compile(r"run(\d+)-step(\d+)\.ckpt", re.ASCII)


class Damaged(StorageError):
    """A checkpoint's bytes are wrong. One that cannot be read, or is of a later format, may be whole."""


def encode_head(snapshot: Snapshot) -> bytes:
    """The bytes that come before the snapshot's data."""
    fields = snapshot.is_base, snapshot.step, snapshot.tag, len(snapshot.data), snapshot.digest
    stretch, mask = snapshot.unaudited or StepRange(0, 0), sum(1 << rank for rank in snapshot.sources)
    # The first part is as in version 1, so that every release can tell a later file from a damaged one.
    head = _checked(_HEAD.pack(_MAGIC, CHECKPOINT_VERSION, *fields))
    return _checked(head + _TRUST.pack(mask, stretch.first, stretch.end))


def _checked(head: bytes) -> bytes:
    return head + hashlib.sha256(head).digest()


def _decode_head(raw: bytes) -> tuple[Snapshot, int, int]:
    """A snapshot without its data, and where that starts and how long it is."""

    def check(size: int) -> int:
        if not raw.startswith(_checked(raw[:size])):
            raise Damaged("has a header that fails its checksum")
        return size + _CHECK_BYTES

    if not raw.startswith(_MAGIC):
        raise Damaged("does not start as a checkpoint")
    start = check(_HEAD.size)
    _, version, is_base, step, tag, size, digest = _HEAD.unpack_from(raw)
    if version > CHECKPOINT_VERSION:
        raise StorageError(f"has format {version}, from a newer lockstep-mesh; upgrade")
    if version == 1:
        return Snapshot(step, tag, InHand(b"", digest), is_base), start, size
    end = check(start + _TRUST.size)
    mask, first, last = _TRUST.unpack_from(raw, start)
    sources, unaudited = frozenset(r for r in range(MAX_PEERS) if mask >> r & 1), StepRange(first, last)
    return Snapshot(step, tag, InHand(b"", digest), is_base, hull(unaudited), sources), end, size


def decode(raw: bytes | memoryview) -> Snapshot:
    """Raises StorageError, with the fault as the end of a sentence about the file."""
    head, start, size = _decode_head(bytes(raw[:_MOST_HEAD_BYTES]))
    if len(raw) - start != size:
        raise Damaged(f"holds {len(raw) - start} bytes of state, not {size}")
    snapshot = replace(head, content=InHand(memoryview(raw)[start:], head.digest))
    if not snapshot.intact:
        raise Damaged("fails its digest")
    return snapshot


def read(path: Path) -> Snapshot:
    try:
        with path.open("rb") as file:
            return decode(file.read() if path.stat().st_size < LARGE_STATE_BYTES else mapped(file))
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
    """Keep the newest few of the latest run, and the last one of each recent run before it.

    Later states never push out the newest base, nor the newest one whose whole history is audited.
    """
    runs: dict[int, list[Path]] = {}
    for run, _, path in listing(folder):
        runs.setdefault(run, []).append(path)
    for age, paths in enumerate(runs.values()):
        kept = (
            paths[:KEPT_OF_THIS_RUN] + _last_bases(paths) if age == 0 else paths[: age <= KEPT_EARLIER_RUNS]
        )
        for path in set(paths) - set(kept):
            path.unlink(missing_ok=True)


def _last_bases(paths: list[Path]) -> list[Path]:
    bases: list[tuple[Path, Snapshot]] = []
    for path in paths:
        with suppress(OSError, StorageError), path.open("rb") as file:
            head = _decode_head(file.read(_MOST_HEAD_BYTES))[0]
            bases += [(path, head)] * head.is_base
    return [path for path, _ in bases[:1]] + [path for path, head in bases if not head.unaudited][:1]
