"""One copy of the training state, advanced under the control log."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mesh.limits import NEVER
from mesh.log import ControlLog
from mesh.page import LOSS_RING
from mesh.program import Floats, Program
from mesh.tree import Span, tiling

_STEP_BYTES = 8
_HEAD_BYTES = _STEP_BYTES + 4 * LOSS_RING

_tiling = lru_cache(maxsize=256)(tiling)


@dataclass(frozen=True)
class Snapshot:
    step: int
    #: The control log under which the state was reached.
    tag: int
    #: The step, the loss ring and the program's state.
    data: bytes
    digest: bytes
    #: Whether another peer had the same digest.
    agreed: bool = False

    @property
    def intact(self) -> bool:
        step = int.from_bytes(self.data[:_STEP_BYTES], "little")
        return step == self.step and hashlib.sha256(self.data).digest() == self.digest


class Replica:
    def __init__(self, program: Program, log: ControlLog) -> None:
        self.program, self.page, self.log = program, program.page, log
        self.step = 0
        self.shards = 1
        #: The run that the state belongs to, and a log under which it was reached.
        self.run = self.tag = 0
        #: Why the state cannot advance, if so.
        self.fault = ""
        #: The latest snapshot taken, which may be of an earlier step.
        self.latest = Snapshot(0, 0, b"", b"")
        self._latest_is_current = False
        self._rate_until = NEVER

    @property
    def loss(self) -> float | None:
        """The latest step's loss."""
        started = self.run and self.step > self.log.init.step
        return float(self.page.losses[(self.step - 1) % LOSS_RING]) if started else None

    def reset(self) -> None:
        """Take the initial state of the log's latest run."""
        self.run, self.shards = self.log.run, self.log.init.shards
        self.page.clear()
        self.program.reset(self.shards, self.log.init.step)
        self._jump(self.log.init.step)

    def load(self, snapshot: Snapshot) -> None:
        data = memoryview(snapshot.data)
        self.page.losses[:] = np.frombuffer(data[_STEP_BYTES:_HEAD_BYTES], np.float32)
        self.program.load(data[_HEAD_BYTES:])
        self._jump(snapshot.step)
        self.latest, self._latest_is_current = snapshot, True

    def snapshot(self) -> Snapshot:
        if not self._latest_is_current:
            data = (
                self.step.to_bytes(_STEP_BYTES, "little") + self.page.losses.tobytes() + self.program.save()
            )
            self.latest = Snapshot(self.step, self.tag, data, hashlib.sha256(data).digest())
            self._latest_is_current = True
        return self.latest

    def follow_log(self) -> None:
        """Put the rate that the log now gives for the next step into the page."""
        self.tag = self.log.tag
        self.page.lr, self._rate_until = self.log.rate_at(self.step, self.program.initial_rate)

    def compute(self, node: Span) -> Floats:
        sums = np.empty(self.program.width, np.float32)
        self.program.compute(self.step, node, sums)
        return sums

    def apply(self, known: Mapping[Span, Floats]) -> int:
        """Take one step, computing whichever sums are not known. Return the steps done."""
        nodes = _tiling(self.shards, tuple(known))
        parts = [known[node] if node in known else self.compute(node) for node in nodes]
        return self.advance(int(self.program.apply(self.step, nodes, parts)), 1)

    def run_alone(self, limit: int) -> int:
        """Take a burst of steps towards `limit`, computing every shard. Return the steps done."""
        count = self.burst(limit)
        return self.advance(self.program.run_alone(self.step, count), count)

    def burst(self, limit: int) -> int:
        """How many steps the program may take without looking up."""
        return min(limit, self._rate_until, self.step + self.program.burst) - self.step

    def advance(self, done: int, asked: int) -> int:
        """Note the steps that the program took. Fewer than were asked means that training diverged."""
        self.page.step = self.step = self.step + done
        self._latest_is_current = False
        if self.step >= self._rate_until:
            self.follow_log()
        if done < asked:
            self.fault = (
                f"training diverged at step {self.step}: the loss, a gradient or the update is not finite, "
                "so the step was not applied. Start again with a lower rate, or scale the data"
            )
        return done

    def _jump(self, step: int) -> None:
        self.page.step = self.step = step
        self.page.clear_pending()
        self.fault = ""
        self._latest_is_current = False
        self.follow_log()
