"""Processes that fetch batches ahead."""

import ctypes
import multiprocessing
import signal
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch

from mesh.kernels.core.backend import Array
from mesh.views.pytorch.datasets import Source
from mesh.views.pytorch.runtime import host_generators, seed_host

#: A batch, and the host's generators as fetching it left them.
Fetched = tuple[Any, tuple[Any, ...]]

_PR_SET_PDEATHSIG = 1
_source: Source


class Workers:
    def __init__(self, source: Source, count: int) -> None:
        """Make them before the source is read: they would share any file that it opens at its first use."""
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (source,))
        self._pool.submit(int).result()

    def fetch(self, indices: Array, key: int) -> Future[Fetched]:
        return self._pool.submit(_fetch, indices, key)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _begin(source: Source) -> None:
    global _source
    _source = source
    # A worker that outlived a killed peer would hold on to its port and its folder.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)


def _fetch(indices: Array, key: int) -> Fetched:
    seed_host(key)
    return _source.fetch(indices), host_generators()
