"""One copy of the training state, advanced under the control log."""

import hashlib
from collections.abc import Mapping
from functools import cache, lru_cache

import numpy as np

from mesh.limits import NEVER
from mesh.log import ControlLog
from mesh.page import LOSS_RING
from mesh.program import Floats, Program, Ready
from mesh.snapshot import STEP_BYTES, Snapshot
from mesh.state.activity import Activity
from mesh.tree import Span, tiling

_HEAD_BYTES = STEP_BYTES + 4 * LOSS_RING
HASHING = "taking a state's digest"

_tiling = lru_cache(maxsize=256)(tiling)


class Replica:
    """Every call of the program goes through `activity`, and the fields change only outside one."""

    def __init__(self, program: Program, log: ControlLog, activity: Activity | None = None) -> None:
        self.program, self.page, self.log = program, program.page, log
        self.activity = activity or Activity()
        self.step = 0
        #: The step to which the work in hand may take the state.
        self.heading = 0
        #: A burst of steps ends here at the latest.
        self.until = NEVER
        self.shards = 1
        #: The run that the state belongs to, and a log under which it was reached.
        self.run = self.tag = 0
        #: How often the state was replaced, and the step of the one that last came in.
        self.jumps = self.landed = 0
        #: Why the state cannot advance, if so.
        self.fault = ""
        #: The snapshot of the present state, if one was taken.
        self.current: Snapshot | None = None
        self._is_jumping = False
        self._rate_until = NEVER

    @property
    def loss(self) -> float | None:
        """The latest step's loss."""
        return next(iter(self.losses(1)), None)

    def losses(self, most: int) -> list[float]:
        """Those of the latest steps, as far as the work in hand leaves them in the ring."""
        if self._is_jumping or not self.run:
            return []
        first = max(self.log.init.step, self.step - most, max(self.step, self.heading) - LOSS_RING)
        return [float(self.page.losses[step % LOSS_RING]) for step in range(first, self.step)]

    def reset(self) -> None:
        """Take the initial state of the log's latest run."""
        init = self.log.init
        self._leave(init.step)
        self.page.clear()
        self.activity.call_once("drawing the initial state", self.program.reset, init.shards, init.step)
        self.run, self.shards = self.log.run, init.shards
        self._land(init.step)

    def load(self, snapshot: Snapshot) -> None:
        data = memoryview(snapshot.data)
        self._leave(snapshot.step)
        self.page.losses[:] = np.frombuffer(data[STEP_BYTES:_HEAD_BYTES], np.float32)
        self.activity.call_once("loading a state", self.program.load, data[_HEAD_BYTES:])
        self._land(snapshot.step)
        self.current = Snapshot(snapshot.step, self.tag, snapshot.data, snapshot.digest)

    def snapshot(self) -> Snapshot:
        if self.current is None:
            self.current = self.activity.call_once(HASHING, self._capture)
        return self.current

    def follow_log(self) -> None:
        """Put the rate that the log now gives for the next step into the page."""
        self.tag = self.log.tag
        self.page.lr, self._rate_until = self.log.rate_at(self.step, self.program.initial_rate)

    def compute(self, node: Span, out: Floats | None = None, ready: Ready | None = None) -> Floats:
        out = np.empty(self.program.width, np.float32) if out is None else out
        ready = ready and self.activity.callback(ready)
        self.activity.call(_computing(node[1] - node[0]), self.program.compute, self.step, node, out, ready)
        return out

    def apply(self, known: Mapping[Span, Floats]) -> int:
        """Take one step, computing whichever gradients are not known. Return the steps done."""
        nodes = _tiling(self.shards, tuple(known))
        parts = [known[node] if node in known else self.compute(node) for node in nodes]
        return self.advance(
            int(self.activity.call("updating", self.program.apply, self.step, nodes, parts)), 1
        )

    def run_alone(self, limit: int) -> int:
        """Take a burst of steps towards `limit`, computing every shard. Return the steps done."""
        count = self.burst(limit)
        self.heading = self.step + count
        done = self.activity.call("computing whole steps", self.program.run_alone, self.step, count)
        return self.advance(done, count)

    def burst(self, limit: int) -> int:
        """How many steps the program may take without looking up."""
        return min(limit, self.until, self._rate_until, self.step + self.program.burst) - self.step

    def advance(self, done: int, asked: int) -> int:
        """Note the steps that the program took. Fewer than were asked means that training diverged."""
        self.page.step = self.heading = self.step = self.step + done
        self.current = None
        if self.step >= self._rate_until:
            self.follow_log()
        if done < asked:
            self.fault = (
                f"training diverged at step {self.step}: the loss, a gradient or the update is not finite, "
                "so the step was not applied. Start again with a lower rate, or scale the data"
            )
        return done

    def _capture(self) -> Snapshot:
        parts = self.step.to_bytes(STEP_BYTES, "little"), self.page.losses, self.program.save()
        # NumPy lets other threads run while it copies gigabytes, and `bytes` would not.
        data = np.concatenate([np.frombuffer(part, np.uint8) for part in parts]).data
        return Snapshot(self.step, self.tag, data, hashlib.sha256(data).digest())

    def _leave(self, heading: int) -> None:
        self.heading, self.current, self._is_jumping = heading, None, True

    def _land(self, step: int) -> None:
        self.page.step = self.step = self.landed = step
        self.page.clear_pending()
        self.fault, self._is_jumping = "", False
        self.jumps += 1
        self.follow_log()


@cache
def _computing(shards: int) -> str:
    return f"computing {shards} shard{'s' * (shards > 1)}"
