"""Take a state's checksum on its device, and let another thread copy the state out."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from mesh.kernels import DeviceError
from mesh.kernels.basic.checksum import ROW, multipliers, row_sums, sums_on_host
from mesh.kernels.core.backend import Array, Backend, download
from mesh.kernels.core.jit import blocks
from mesh.kernels.core.tensor import Tensor
from mesh.snapshot import STRETCH_BYTES


class Freezer:
    _sums: Array

    def __init__(self, backend: Backend) -> None:
        self._backend, self._bound = backend, cache(self._bind)

    def checksum(self, state: Tensor) -> bytes:
        run, sums = self._bound(state)
        run()
        self._sums = download(self._backend, sums)
        return hashlib.sha256(self._sums.data).digest()

    def freeze(self, state: Tensor) -> Iterator[memoryview] | None:
        """An audit confirms only the checksum, so the copy is compared with that."""
        parts = self._backend.freeze(state, STRETCH_BYTES // 4)
        return None if parts is None else _compared(parts, self._sums)

    def _bind(self, state: Tensor) -> tuple[Callable[[], None], Tensor]:
        backend, sums = self._backend, self._backend.zeros((blocks(state.size, ROW),), np.int64)
        return backend.bind([row_sums(state, backend.upload(multipliers()), sums, state.size)]), sums


def _compared(parts: Iterator[Array], sums: Array) -> Iterator[memoryview]:
    for part in parts:
        expected, sums = np.split(sums, [blocks(part.size, ROW)])
        if not np.array_equal(sums_on_host(part), expected):
            raise DeviceError("its copy from the GPU fails the checksum")
        yield part.data
