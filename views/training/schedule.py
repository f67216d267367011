"""Which examples each step and each shard takes."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mesh.kernels.common.counter import derive_key, draw_once, shuffled_range
from mesh.kernels.core.backend import Array
from mesh.tree import share
from mesh.views.engine.parameters import NOISE_STREAM, SHUFFLE_STREAM
from mesh.views.spec.job import epoch_steps

_SHUFFLED_AT_ONCE = 1 << 14
_key, _shuffled_range = lru_cache(maxsize=4)(derive_key), lru_cache(maxsize=4)(shuffled_range)


class Cursor(NamedTuple):
    """A stretch of an epoch's shuffled order, in the words that kernels read."""

    shuffle_key: int
    start: int
    examples: int
    noise_key: int


def shuffled_indices(cursor: Cursor, count: int) -> Array:
    """The cursor's examples, out of so many."""
    key, first, end, size = (
        cursor.shuffle_key,
        cursor.start,
        cursor.start + cursor.examples,
        _SHUFFLED_AT_ONCE,
    )
    return np.concatenate(
        [
            _shuffled_range(key, at, min(at + size, count), count)[max(first - at, 0) : end - at]
            for at in range(first - first % size, end, size)
        ]
    )


class BatchSchedule(NamedTuple):
    """A step's batch is the next stretch of the epoch's shuffled order.

    Layers and PyTorch cut it into shards by different rules, and stored runs' bits depend on both.
    """

    seed: int
    batch: int
    epoch_examples: int
    shards: int
    first_step: int
    drops_last: bool = False

    @property
    def epoch_steps(self) -> int:
        return epoch_steps(self.epoch_examples, self.batch, self.drops_last)

    @property
    def rows(self) -> int:
        """The most examples in a shard."""
        return -(-self.batch // self.shards)

    def epoch(self, step: int) -> int:
        return (step - self.first_step) // self.epoch_steps

    def shuffle_key(self, epoch: int) -> int:
        return _key(self.seed, SHUFFLE_STREAM, epoch)

    def at(self, step: int) -> Cursor:
        seed, batch, examples, _, first_step, _ = self
        epoch, index = divmod(step - first_step, self.epoch_steps)
        start, noise = index * batch, draw_once(_key(seed, NOISE_STREAM), step - first_step)
        return Cursor(self.shuffle_key(epoch), start, min(batch, examples - start), noise >> 1)

    def filled_in_order(self, step: int, first_shard: int) -> Cursor:
        """For layers: what is left for the shards from one on, which take `rows` each. It may be below 0."""
        (key, start, examples, noise), skipped = self.at(step), first_shard * self.rows
        return Cursor(key, start + skipped, examples - skipped, noise)

    def divided_evenly(self, step: int, shard: int) -> Cursor:
        """For PyTorch: an even part for each of as few shards as hold the batch, with its own noise."""
        key, start, examples, noise = self.at(step)
        filled = -(-examples // self.rows)
        first, end = share(examples, filled, shard) if shard < filled else (0, 0)
        return Cursor(key, start + first, end - first, draw_once(noise, shard))

    def without_data(self, step: int, shard: int) -> Cursor:
        """For a loss that draws its own examples: every shard counts as one."""
        key, _, _, noise = self.at(step)
        return Cursor(key, shard, 1, draw_once(noise, shard))
