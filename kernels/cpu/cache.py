"""Numba's cache of compiled code, with checksums. A cache that is damaged or unwritable only costs time."""

import fcntl
import hashlib
import io
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.runtime import rtsys

_DIGEST_BYTES = 32
# A process that is stopped while it compiles holds the others up for this long.
_PATIENCE_S, _POLL_S = 20.0, 0.02


@contextmanager
def open_cache(function: Callable[..., Any]) -> Iterator[Any]:
    """For one compilation. Processes that miss the same function meanwhile wait for its result."""
    with ExitStack() as locks:
        try:
            opened = _Cache(function, locks)
        except RuntimeError:
            _warn_once("no folder for them can be written")
            opened = NullCache()
        yield opened


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], locks: ExitStack) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)
        self._locks = locks

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own would first import all that it can compile, which is a quarter of a daemon's start.
        # Machine code needs only the runtime's symbols.
        rtsys.initialize(context)
        if (compiled := self._load_overload(signature, context)) is not None:
            return compiled
        # Without the lock, work is only done twice.
        with suppress(OSError):
            self._locks.enter_context(_lock(Path(self.cache_path, f"{self._impl.filename_base}.lock")))
        if (compiled := self._load_overload(signature, context)) is None:
            context.refresh()
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_once(f"cannot write to {self.cache_path}: {error.strerror}")


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Each file ends with its SHA-256, which Numba's reader ignores. One that fails it counts as missing."""

    def save(self, key: Any, data: Any) -> None:
        # Numba numbers the data files, so an index that was begun anew may name one made for another CPU.
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        its_key, data = super().load(key) or (None, None)
        return data if its_key == key else None

    def _load_index(self) -> Any:
        return super()._load_index() if _is_whole(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_whole(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        yield (body := io.BytesIO())
        with super()._open_for_write(path) as file:
            file.write(body.getvalue() + hashlib.sha256(body.getvalue()).digest())


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    deadline_s = time.monotonic() + _PATIENCE_S
    with path.open("ab") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline_s:
                    raise
                time.sleep(_POLL_S)
        yield


def _is_whole(path: str) -> bool:
    try:
        stored = Path(path).read_bytes()
    except OSError:
        return False
    return hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]


@cache
def _warn_once(cause: str) -> None:
    logging.getLogger("mesh").warning(
        "compiled kernels are not kept, so every start is slow (%s); set NUMBA_CACHE_DIR", cause
    )
