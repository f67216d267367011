"""A tiny program and an in-memory store, for driving the real state machine without kernels or disks."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from greenlet import getcurrent

from mesh.core import HardState
from mesh.errors import StorageError
from mesh.page import LOSS_RING, ViewPage
from mesh.snapshot import InHand, digest_of
from mesh.tree import additions
from mesh.views.caller import CallerProgram
from mesh.views.spec.job import ValidationSpec
from mesh.views.training.validation import Validator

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
    length = None
    whole_step = staticmethod(whole_step)

    def __init__(self, width=1):
        self.page, self.width = ViewPage(), width
        self.state = self.shards = 0
        self.corrupt_next_gradients = False
        self.computed = []
        #: Shards, since the simulator last took their time.
        self.worked = 0

    def reset(self, shards, first_step):
        self.state, self.shards = 0, shards

    def compute(self, step, node, out, ready=None):
        self.computed.append((step, node))
        self.worked += node[1] - node[0]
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
        self.worked += count * self.shards
        for t in range(step, step + count):
            self._take(t, whole_step(self.state, t, self.shards, self.page.lr))
        return count

    def _take(self, step, state):
        self.state = state
        self.page.losses[step % LOSS_RING] = state % 1000

    def save(self):
        return [self.state.to_bytes(8, "little")]

    def load(self, state):
        self.state = int.from_bytes(state, "little")


class ValidatedToy(Toy):
    """Its validation loss is a hash of the state, so it stops early after a few dozen steps."""

    def __init__(self, width=1):
        super().__init__(width)
        job = SimpleNamespace(model=SimpleNamespace(loss="mse"), validation=ValidationSpec(4, "loss", 5))
        serving = SimpleNamespace(
            card=SimpleNamespace(features=None), weights=lambda: {"w": np.array([self.state])}
        )
        self.validator = Validator(job, 1, "", serving, lambda _: {"test_loss": hash((self.state, 7)) % 1000})

    def _take(self, step, state):
        assert step < self.validator.end, "a step after the early stop"
        super()._take(step, state)


class ToyRound:
    def __init__(self, state, step, shards, width):
        self.state, self.step, self.shards, self.width = state, step, shards, width

    def compute(self, node, out):
        out[:] = sum(shard_sum(self.state, self.step, shard) % 1000 for shard in range(*node))

    def finish(self, total):
        out = np.empty(self.width, np.float32)
        total(out) if total else self.compute((0, self.shards), out)
        self.total = int(out.sum(dtype=np.int64))
        return True


class LoopToy(CallerProgram):
    """A caller's loop. A step has up to three rounds of unlike widths, and changes the state before each."""

    def __init__(self, width=1):
        super().__init__(width, Toy.initial_rate, None)
        self.widths, self.state, self.worked = (1, width, width, 3), 0, 0
        self.hand_to(self._loop)
        self.is_regular = False

    def compute(self, step, node, out, ready=None):
        self.worked += node[1] - node[0]
        super().compute(step, node, out, ready)

    def run_alone(self, step, count):
        self.worked += self.shards
        return super().run_alone(step, count)

    def _reset_state(self, shards, first_step):
        self.state, self.shards = 0, shards

    def _save_state(self):
        return [bytes(self.state % 300), self.state.to_bytes(8, "little")]

    def _load_state(self, state):
        self.state = int.from_bytes(state[-8:], "little")

    def _resume(self, order, is_alone):
        self._caller.parent = getcurrent()
        super()._resume(order, is_alone)

    def _loop(self):
        while True:
            self._body(self, self.step, self.shards, self.page.lr, self.all_reduce)
            self.loss = self.state % 1000
            self.has_ended = self.shards % 3 == 0 and self.step % 64 == 40
            self.next_step()

    def _body(self, holder, step, shards, rate, all_reduce):
        holder.state = next_state(holder.state, 0, rate)
        for index in range(hash((step, 1)) % 4):
            all_reduce(round_ := ToyRound(holder.state, step, shards, self.widths[hash((step, index)) % 4]))
            holder.state = next_state(holder.state, round_.total, rate)

    def whole_step(self, state, step, shards, rate):
        self._body(holder := SimpleNamespace(state=state), step, shards, rate, lambda r: r.finish(None))
        return holder.state


class Unready:
    """A large state's content, which is ready once somebody has waited for its digest, or looked often."""

    has_failed = False

    def __init__(self, data):
        self.data, self.size, self._looks, self._digest = data, len(data), 6, digest_of(data)

    @property
    def is_ready(self):
        self._looks -= 1
        return self._looks < 0

    @property
    def digest(self):
        self._looks = 0
        return self._digest


class MemoryStore:
    def __init__(self, identity, is_spare=False):
        self.hard_state = HardState(identity, is_spare=is_spare)
        self.entries, self.saved, self.full = [], {}, False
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
            content = InHand(bytes(snapshot.data), snapshot.digest)
            self.saved[run, snapshot.step] = replace(snapshot, content=content, checksum=b"")

    def hold(self, size, pieces, may_wait):
        return Unready(bytearray(b"".join(pieces)))

    def discard_after(self, run, step):
        self.saved = {key: value for key, value in self.saved.items() if key[0] != run or key[1] <= step}
