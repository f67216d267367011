"""Give each shard its batch and its random numbers, from the seed, the step and the shard alone."""

import ctypes
import multiprocessing
import signal
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from mesh.errors import BadValue
from mesh.kernels.common.counter import shuffled_range
from mesh.kernels.core.backend import Array
from mesh.views.pytorch.datasets import Source
from mesh.views.pytorch.runtime import (
    Runtime,
    host_generators,
    seed_host,
    set_host_generators,
    threads_set_to,
)
from mesh.views.training.schedule import BatchSchedule, Cursor

#: Takes the epoch and a seeded generator, and returns that epoch's indices.
Sampler = Callable[[int, torch.Generator], Iterable[int]]

_SHUFFLED_AT_ONCE = 1 << 14
_STEPS_AHEAD = 2
_PR_SET_PDEATHSIG = 1
_shuffled_range = lru_cache(maxsize=4)(shuffled_range)
_workers_source: Source


class Feed:
    """Without a source, a shard's batch is its number."""

    def __init__(
        self,
        source: Source | None,
        schedule: BatchSchedule,
        runtime: Runtime,
        workers: int = 0,
        sampler: Sampler | None = None,
    ) -> None:
        """With a sampler, the schedule's `epoch_examples` becomes the length of its first epoch."""
        self.source, self.schedule, self._runtime, self._sampler = source, schedule, runtime, sampler
        self.order = lru_cache(maxsize=2)(self._sample)
        if sampler:
            self.schedule = schedule._replace(epoch_examples=len(self.order(0)))
            if not np.array_equal(self.order(0), self._sample(0)):
                raise BadValue(
                    "the sampler gives other indices the second time; draw from the generator that it gets"
                )
            self.indices(self.schedule.at(self.schedule.epoch_steps), 1)
        self._ahead: dict[tuple[int, int], Future[tuple[Any, tuple[Any, ...]]]] = {}
        self._pool = None
        if workers and source:
            self._pool = ProcessPoolExecutor(
                workers, multiprocessing.get_context("fork"), _begin_work, (source,)
            )
            self._pool.submit(int).result()

    def reset(self, shards: int, first_step: int) -> None:
        self.schedule = self.schedule._replace(shards=shards, first_step=first_step)
        self._ahead.clear()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def take(self, step: int, shard: int) -> tuple[Any, int]:
        """The batch and its examples, if it has any. The generators go on from where fetching left them."""
        cursor = self.cursor(step, shard)
        if self.source is None or not cursor.examples:
            self._runtime.seed(cursor.noise_key)
            return shard, cursor.examples
        ready = self._ahead.pop((step, shard), None)
        if self._pool:
            self._load_ahead(self._pool, step, shard)
        if ready is None:
            return self.fetch(
                self.indices(cursor, self.schedule.epoch(step)), cursor.noise_key
            ), cursor.examples
        batch, generators = ready.result()
        set_host_generators(generators)
        self._runtime.seed_device(cursor.noise_key)
        return batch, cursor.examples

    def cursor(self, step: int, shard: int) -> Cursor:
        return (
            self.schedule.divided_evenly(step, shard)
            if self.source
            else self.schedule.without_data(step, shard)
        )

    def fetch(self, indices: Array, key: int, source: Source | None = None) -> Any:
        source = source or self.source
        assert source
        self._runtime.seed(key)
        # As in a worker, since a sum's bits may depend on the threads.
        with threads_set_to(1):
            return source.fetch(indices)

    def indices(self, cursor: Cursor, epoch: int) -> Array:
        key, first, end = cursor.shuffle_key, cursor.start, cursor.start + cursor.examples
        size, count = _SHUFFLED_AT_ONCE, self.schedule.epoch_examples
        if self._sampler:
            if len(order := self.order(epoch)) != count:
                raise BadValue(
                    f"the sampler gives {count} indices for epoch 0, and {len(order)} for epoch {epoch}"
                )
            return order[first:end]
        return np.concatenate(
            [
                _shuffled_range(key, at, min(at + size, count), count)[max(first - at, 0) : end - at]
                for at in range(first - first % size, end, size)
            ]
        )

    def _sample(self, epoch: int) -> Array:
        assert self._sampler and self.source
        seed_host(key := self.schedule.shuffle_key(epoch))
        given = self._sampler(epoch, torch.Generator().manual_seed(key))
        order = np.asarray(given.cpu() if isinstance(given, torch.Tensor) else list(given))
        if not (order.ndim == 1 and order.dtype.kind in "iu" and len(order)):
            raise BadValue("the sampler must return one flat list of the examples' indices")
        if order.min() < 0 or order.max() >= self.source.count:
            raise BadValue(f"the sampler gives an index outside the data set's {self.source.count} examples")
        return order.astype(np.int64)

    def _load_ahead(self, pool: ProcessPoolExecutor, step: int, shard: int) -> None:
        """A peer's shards seldom change from one step to the next."""
        for key in [key for key in self._ahead if not 0 <= key[0] - step <= _STEPS_AHEAD]:
            self._ahead.pop(key).cancel()
        for later in range(step + 1, step + 1 + _STEPS_AHEAD):
            if (later, shard) not in self._ahead and (cursor := self.cursor(later, shard)).examples:
                indices = self.indices(cursor, self.schedule.epoch(later))
                self._ahead[later, shard] = pool.submit(_work, indices, cursor.noise_key)


def _begin_work(source: Source) -> None:
    global _workers_source
    _workers_source = source
    # A worker that outlived a killed peer would hold on to its port and its folder.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)


def _work(indices: Array, key: int) -> tuple[Any, tuple[Any, ...]]:
    seed_host(key)
    return _workers_source.fetch(indices), host_generators()
