"""Give each shard its batch and its random numbers, from the seed, the step and the shard alone."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array
from mesh.views.pytorch.datasets import Source, digest_of
from mesh.views.pytorch.runtime import (
    Runtime,
    seed_host,
    set_host_generators,
    threads_set_to,
)
from mesh.views.pytorch.workers import Fetched, Workers
from mesh.views.training.schedule import BatchSchedule, Cursor, shuffled_indices

#: Takes the epoch and a seeded generator, and returns that epoch's indices.
Sampler = Callable[[int, torch.Generator], Iterable[int]]

_STEPS_AHEAD = 2


class Feed:
    """Without a source, a shard's batch is its number."""

    def __init__(
        self,
        source: Source | None,
        schedule: BatchSchedule,
        runtime: Runtime,
        workers: Workers | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        """With a sampler, the schedule's `epoch_examples` becomes the length of its first epoch."""
        self.source, self.schedule, self._runtime, self._sampler = source, schedule, runtime, sampler
        self._workers, self._compared_epoch = workers, -1
        self._ahead: dict[tuple[int, int], tuple[Array, Future[Fetched]]] = {}
        #: The present epoch's indices, if a sampler gave them. They are part of the state, which it may read.
        self.order: Array | None = None
        if sampler:
            self.order = self._sample(0)
            self.schedule = schedule._replace(epoch_examples=len(self.order))
            if not np.array_equal(self.order, self._sample(0)):
                raise BadValue(
                    "the sampler gives other indices the second time; draw from the generator that it gets"
                )
            self._require_length(self._sample(1), 1)

    def reset(self, shards: int, first_step: int) -> None:
        self.schedule = self.schedule._replace(shards=shards, first_step=first_step)
        self._ahead.clear()

    def begin(self, step: int) -> None:
        """Call before each step."""
        epoch, place = divmod(step - self.schedule.first_step, self.schedule.epoch_steps)
        if self._sampler and not place:
            self.order = self._require_length(self._sample(epoch), epoch)

    def take(self, step: int, shard: int) -> tuple[Any, int]:
        """The batch and its examples, if it has any. The generators go on from where fetching left them."""
        cursor = self.cursor(step, shard)
        if self.source is None or not cursor.examples:
            self._runtime.seed(cursor.noise_key)
            return shard, cursor.examples
        indices, ready = self.indices(cursor), self._ahead.pop((step, shard), None)
        if self._workers:
            self._load_ahead(self._workers, step, shard)
        if ready is None or not np.array_equal(ready[0], indices):
            return self.fetch(indices, cursor.noise_key), cursor.examples
        batch, generators = ready[1].result()
        if (epoch := self.schedule.epoch(step)) != self._compared_epoch:
            self._compared_epoch = epoch
            if digest_of(batch) != digest_of(self.fetch(indices, cursor.noise_key)):
                raise BadValue(
                    "a worker's batch differs from the one made here. Workers keep the data set and the "
                    "collate function as they were at the start, so do without them if the loop changes those"
                )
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

    def indices(self, cursor: Cursor) -> Array:
        if self.order is not None:
            return self.order[cursor.start : cursor.start + cursor.examples]
        return shuffled_indices(cursor, self.schedule.epoch_examples)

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

    def _require_length(self, order: Array, epoch: int) -> Array:
        if len(order) != (count := self.schedule.epoch_examples):
            raise BadValue(
                f"the sampler gives {count} indices for epoch 0, and {len(order)} for epoch {epoch}"
            )
        return order

    def _load_ahead(self, workers: Workers, step: int, shard: int) -> None:
        """A peer's shards seldom change from one step to the next."""
        for key in [key for key in self._ahead if not 0 <= key[0] - step <= _STEPS_AHEAD]:
            self._ahead.pop(key)[1].cancel()
        for later in range(step + 1, step + 1 + _STEPS_AHEAD):
            is_known = not self._sampler or self.schedule.epoch(later) == self.schedule.epoch(step)
            if (
                is_known
                and (later, shard) not in self._ahead
                and (cursor := self.cursor(later, shard)).examples
            ):
                indices = self.indices(cursor)
                self._ahead[later, shard] = indices, workers.fetch(indices, cursor.noise_key)
