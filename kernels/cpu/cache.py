"""Numba's cache of compiled code, with checksums. A cache that is damaged or unwritable only costs time."""

import hashlib
import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache

_DIGEST_BYTES = 32


def open_cache(function: Callable[..., Any]) -> Any:
    try:
        return _Cache(function)
    except RuntimeError:
        _warn_once("no folder for them can be written")
        return NullCache()


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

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
