"""A tiny program and an in-memory store, for driving the real state machine without kernels or disks."""

from dataclasses import replace

import numpy as np

from mesh.core import HardState
from mesh.errors import StorageError
from mesh.page import LOSS_RING, ViewPage
from mesh.tree import additions

MODULUS = 1 << 23


def shard_sum(state, step, shard):
    return hash((state, step, shard)) % MODULUS


def combine(left, right):
    """Neither commutative nor associative, so any other tree gives another result."""
    return hash((left, right)) % MODULUS


def reduce_by_levels(values):
    """The fixed tree as the design words it, independently of mesh.tree."""
    while len(values) > 1:
        values = [
            combine(*values[i : i + 2]) if i + 1 < len(values) else values[i]
            for i in range(0, len(values), 2)
        ]
    return values[0]


def next_state(state, total, rate):
    return hash((state, total, rate)) % (1 << 60)


def whole_step(state, step, shards, rate):
    return next_state(state, reduce_by_levels([shard_sum(state, step, k) for k in range(shards)]), rate)


class Toy:
    initial_rate = 0.5
    burst = 3

    def __init__(self, width=1):
        self.page, self.width = ViewPage(), width
        self.state = self.shards = 0
        self.corrupt_next_gradients = False
        self.computed = []

    def reset(self, shards, first_step):
        self.state, self.shards = 0, shards

    def compute(self, step, node, out, ready=None):
        self.computed.append((step, node))
        total = (
            reduce_by_levels([shard_sum(self.state, step, k) for k in range(*node)])
            ^ self.corrupt_next_gradients
        )
        self.corrupt_next_gradients = False
        out[:] = -1
        for start in (self.width // 2, 0):
            out[start:] = total
            if ready and start:
                ready(start)

    def reduce(self, nodes, parts, out):
        values = [int(part[0]) if part.tobytes() == part[:1].tobytes() * len(part) else -1 for part in parts]
        for i, j in additions(nodes):
            values[i] = combine(values[i], values[j])
        out[:] = values[0]

    def apply(self, step, nodes, parts):
        self.reduce(nodes, parts, total := np.zeros(1))
        self._take(step, next_state(self.state, int(total[0]), self.page.lr))
        return True

    def run_alone(self, step, count):
        for t in range(step, step + count):
            self._take(t, whole_step(self.state, t, self.shards, self.page.lr))
        return count

    def _take(self, step, state):
        self.state = state
        self.page.losses[step % LOSS_RING] = state % 1000

    def save(self):
        return self.state.to_bytes(8, "little")

    def load(self, state):
        self.state = int.from_bytes(state, "little")


class MemoryStore:
    def __init__(self, identity):
        self.hard_state, self.entries, self.saved, self.full = HardState(identity), [], {}, False
        #: The fates of the next writes: "ok", "lost", or "ghost", which is stored and yet reported as failed.
        self.fates = []

    def read(self):
        return self.hard_state, list(self.entries)

    def write(self, hard_state, kept, entries):
        fate = "lost" if self.full else self.fates.pop(0) if self.fates else "ok"
        if fate != "lost":
            self.hard_state, self.entries = hard_state, self.entries[:kept] + list(entries)
        if fate != "ok":
            raise StorageError("the disk is full")

    def checkpoints(self, run):
        return (self.saved[key] for key in sorted(self.saved, reverse=True) if key[0] == run)

    def checkpoint(self, run, snapshot):
        if not self.full:
            self.saved[run, snapshot.step] = replace(snapshot, data=bytes(snapshot.data))

    def discard_after(self, run, step):
        self.saved = {key: value for key, value in self.saved.items() if key[0] != run or key[1] <= step}
