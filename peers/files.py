"""Write files whole or not at all, and keep a folder to one process."""

import fcntl
import logging
import os
import time
from pathlib import Path
from typing import BinaryIO

from mesh.errors import StorageError
from mesh.snapshot import stretches

_log = logging.getLogger("mesh")
PARTIAL_SUFFIX = ".partial"
_RETRY_S = 0.1


def write_atomically(path: Path, *pieces: bytes | memoryview) -> None:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            for piece in pieces:
                for place, stretch in enumerate(stretches(piece)):
                    # Gigabytes of unsynced data would stall the ledger's next write, and so the heartbeats.
                    if place:
                        os.fsync(file.fileno())
                    file.write(stretch)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def sync_folder(folder: Path) -> None:
    """Make the folder's new names survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock_folder(folder: Path, holder: str, patience_s: float = 0.0) -> BinaryIO:
    """Make the folder if need be, and hold it until the result is closed or the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("ab")
    except OSError as error:
        raise StorageError(f"cannot use the folder {folder}: {error.strerror}") from error
    in_use, deadline_s = f"the folder {folder} is in use by another {holder}", time.monotonic() + patience_s
    try:
        if not _try_lock(lock, folder) and patience_s:
            _log.warning("%s; waiting up to %g s for it", in_use, patience_s)
        while not _try_lock(lock, folder):
            if time.monotonic() >= deadline_s:
                raise StorageError(in_use)
            time.sleep(_RETRY_S)
    except BaseException:
        lock.close()
        raise
    return lock


def _try_lock(lock: BinaryIO, folder: Path) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise StorageError(
            f"cannot lock the folder {folder}: {error.strerror}. Its file system must support flock"
        ) from error
    return True
