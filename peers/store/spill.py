"""Hold a large state in a file without a name, and take its digest while training goes on."""

import logging
import mmap
import os
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO

from mesh.errors import StorageError
from mesh.snapshot import InHand, digest_of, stretches


class _Mapping(mmap.mmap):
    def let_go(self) -> None:
        """The pages stay in the system's cache, for as long as it has room for them."""
        self.madvise(mmap.MADV_DONTNEED)


def mapped(file: IO[bytes]) -> memoryview:
    """For `stretches`. It outlasts the file's name and descriptor."""
    return memoryview(_Mapping(file.fileno(), 0, prot=mmap.PROT_READ))


class Spilled:
    """A Content. On a full disk it lies in memory after all."""

    def __init__(self, folder: Path, size: int, pieces: Iterable[bytes | memoryview], may_wait: bool) -> None:
        self.size, self._result = size, Future[InHand]()
        data = None if may_wait else _store(folder, size, pieces)

        def finish() -> None:
            try:
                stored = _store(folder, size, pieces) if data is None else data
                self._result.set_result(InHand(stored, digest_of(stored)))
            except Exception as error:
                logging.getLogger("mesh").warning(
                    "a state could not be kept, so no checkpoint has it: %s", error
                )
                self._result.set_exception(StorageError(f"a state could not be kept: {error}"))

        threading.Thread(target=finish, name="digest", daemon=True).start()

    @property
    def is_ready(self) -> bool:
        return self._result.done() and not self._result.exception()

    @property
    def has_failed(self) -> bool:
        return self._result.done() and bool(self._result.exception())

    @property
    def data(self) -> bytes | memoryview:
        return self._result.result().data

    @property
    def digest(self) -> bytes:
        return self._result.result().digest


def _store(folder: Path, size: int, pieces: Iterable[bytes | memoryview]) -> memoryview:
    try:
        with _room(folder, size) as file:
            for piece in pieces:
                file.writelines(stretches(piece))
            file.flush()
            assert file.tell() == size
            return mapped(file)
    except OSError as error:
        raise StorageError(f"cannot keep a state in {folder}: {error.strerror}") from error


def _room(folder: Path, size: int) -> IO[bytes]:
    """It leaves as much again for a checkpoint."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, 2 * size)
        file.truncate(size)
        return open(os.dup(file.fileno()), "w+b")
    return open(os.memfd_create("state"), "w+b")
