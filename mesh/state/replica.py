"""One copy of the training state, advanced under the control log."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain

import numpy as np
from xxhash import xxh3_128

from mesh.control.storage import Store
from mesh.limits import NEVER
from mesh.log import ControlLog
from mesh.page import LOSS_RING
from mesh.program import DIVERGED, Floats, Freezing, Piece, Program, Ready, Stepwise, validator_of
from mesh.snapshot import LARGE_STATE_BYTES, STEP_BYTES, Content, InHand, Snapshot, digest_of, stretches
from mesh.state.activity import Activity
from mesh.tree import Span, tiling

_HEAD_BYTES = STEP_BYTES + 4 * LOSS_RING
HASHING = "taking a state's digest"
ON_DEVICE = "on its device"

_tiling = lru_cache(maxsize=256)(tiling)


class Replica:
    """Every call of the program goes through `activity`, and the fields change only outside one."""

    large_bytes = LARGE_STATE_BYTES

    def __init__(
        self, program: Program, log: ControlLog, activity: Activity | None = None, store: Store | None = None
    ) -> None:
        """Without a store, every snapshot is kept in memory."""
        self._store = store
        self.program, self.page, self.log = program, program.page, log
        self.activity = activity or Activity()
        self.stepwise = stepwise = program if isinstance(program, Stepwise) else None
        self._call = self.activity.call_once if stepwise and not stepwise.is_regular else self.activity.call
        self.validator = validator_of(program)
        #: Whether every state of a run has the same length.
        self.has_fixed_size = not (stepwise or self.validator)
        #: The next step, and the number of the next round. They differ only for a stepwise program.
        self.step = self.serial = 0
        #: Whether a round of the present step has been applied.
        self.is_past_first_round = False
        #: The step to which the work in hand may take the state.
        self.heading = 0
        self.shards = 1
        #: The run that the state belongs to, and a log under which it was reached.
        self.run = self.tag = 0
        #: How often the state was replaced, and the step of the one that last came in.
        self.jumps = self.landed = 0
        #: Why the state cannot advance, if so.
        self.fault = ""
        #: The snapshot of the present state, if one was taken.
        self.current: Snapshot | None = None
        #: The length of the latest snapshot.
        self.state_bytes = 0
        #: How often a state had to be taken again. After that, none is copied out in the background.
        self.failed_copies = 0
        self._is_jumping = False
        self._rate_until = NEVER

    @property
    def end(self) -> int:
        log, length = self.log, self.program.length
        end = log.init.step + length if log.run and log.end == NEVER and length is not None else log.end
        return min(self.early_end, end)

    @property
    def early_end(self) -> int:
        """The step at which the program itself has ended the run, or NEVER."""
        if self._is_jumping:
            return NEVER
        if self.stepwise and self.stepwise.has_ended:
            return self.step + self.is_in_step
        return self.validator.end if self.validator else NEVER

    @property
    def is_in_step(self) -> bool:
        return self.stepwise is not None and self.stepwise.is_in_step

    @property
    def has_state(self) -> bool:
        """Whether `snapshot` can be called. A step that has begun may have changed anything."""
        return self.current is not None or self.is_intact

    @property
    def is_intact(self) -> bool:
        """Whether the program still holds the state before the present step."""
        return self.stepwise is None or self.stepwise.is_regular or not self.stepwise.is_in_step

    def accepts(self, tag: int, step: int) -> bool:
        """Whether a step's gradients under that log hold here. A loop may use the rate before a round."""
        return self.log.supports(tag, step + bool(self.stepwise))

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
        if self.validator:
            self.validator.reset(init.step)
        self.run, self.shards = self.log.run, init.shards
        self._land(init.step)

    def load(self, snapshot: Snapshot) -> None:
        data = memoryview(snapshot.data)
        self._leave(snapshot.step)
        self.page.losses[:] = np.frombuffer(data[STEP_BYTES:_HEAD_BYTES], np.float32)
        self.activity.call_once("loading a state", self._load, data[_HEAD_BYTES:])
        checksum = self.activity.call_once(HASHING, self._checksum, [data[:_HEAD_BYTES], data[_HEAD_BYTES:]])
        self._land(snapshot.step)
        self.state_bytes = len(data)
        self.current = Snapshot(snapshot.step, self.tag, snapshot.content, checksum=checksum)

    def snapshot(self) -> Snapshot:
        assert self.has_state
        if self.current and self.current.content.has_failed and self.is_intact:
            self.current, self.failed_copies = None, self.failed_copies + 1
        if self.current is None:
            self.current = self.activity.call_once(HASHING, self._capture)
        return self.current

    def keep(self, parts: Sequence[Piece]) -> Content:
        """A copy of a state's bytes, for a snapshot."""
        if self._store and self._is_large(size := _size(parts)):
            return self._store.hold(size, parts, False)
        # NumPy lets other threads run while it copies gigabytes, and `bytes` would not.
        data = np.concatenate([np.frombuffer(part, np.uint8) for part in parts]).data
        return InHand(data, digest_of(data))

    def follow_log(self) -> None:
        """Put the rate that the log now gives for the next step into the page."""
        self.tag = self.log.tag
        self.page.lr, self._rate_until = self.log.rate_at(self.step, self.program.initial_rate)

    def begin(self) -> int:
        """Bring the program to a round, unless its step turns out to have none. Return the steps done."""
        if self.stepwise is None or self.stepwise.is_in_step:
            return 0
        self.heading = self.step + 1
        self._call("beginning a step", self.stepwise.begin, self.step)
        return 0 if self.is_in_step else self.advance(1, 1)

    def compute(self, node: Span, out: Floats | None = None, ready: Ready | None = None) -> Floats:
        out = np.empty(self.program.width, np.float32) if out is None else out
        ready = ready and self.activity.callback(ready)
        self._call(_computing(node[1] - node[0]), self.program.compute, self.step, node, out, ready)
        return out

    def apply(self, known: Mapping[Span, Floats]) -> int:
        """Finish a round, computing whichever gradients are not known. Return the steps done."""
        nodes, parts = self._complete(known)
        return self._end_round(self._call("updating", self.program.apply, self.step, nodes, parts))

    def total(self, known: Mapping[Span, Floats]) -> Floats:
        """What `apply` would make of the gradients, in memory of its own."""
        (nodes, parts), out = self._complete(known), np.empty(self.program.width, np.float32)
        self.activity.call_once("adding gradients", self.program.reduce, nodes, parts, out)
        return out

    def compute_with(self, start: Callable[[int], None], span: Span) -> None:
        """As `compute`, by a function that keeps the gradients on the device."""
        self._call(f"{_computing(span[1] - span[0])} {ON_DEVICE}", start, self.step)

    def apply_with(self, apply: Callable[[int], bool]) -> int:
        """As `apply`, by a function that has the total on the device."""
        return self._end_round(self._call(f"updating {ON_DEVICE}", apply, self.step))

    def _complete(self, known: Mapping[Span, Floats]) -> tuple[tuple[Span, ...], list[Floats]]:
        nodes = _tiling(self.shards, tuple(known))
        return nodes, [known[node] if node in known else self.compute(node) for node in nodes]

    def _end_round(self, is_finite: bool) -> int:
        if is_finite and self.stepwise and self.stepwise.is_in_step:
            self.serial, self.is_past_first_round = self.stepwise.serial, True
            return 0
        return self.advance(int(is_finite), 1)

    def run_alone(self, limit: int) -> int:
        """Take a burst of steps towards `limit`, computing every shard. Return the steps done."""
        count = self.burst(limit)
        self.heading = self.step + count
        done = self._call("computing whole steps", self.program.run_alone, self.step, count)
        return self.advance(done, count)

    def burst(self, limit: int) -> int:
        """How many steps the program may take without looking up."""
        if self.validator:
            limit = min(limit, self.validator.next_step(self.step))
        return min(limit, self._rate_until, self.step + self.program.burst) - self.step

    def advance(self, done: int, asked: int) -> int:
        """Note the steps that the program took. Fewer than were asked means that training diverged."""
        if self.validator and self.step + done == self.validator.next_step(self.step):
            self.heading = self.step + done
            self.activity.call_once("validating", self.validator.validate, self.heading)
        self.page.step = self.heading = self.step = self.step + done
        self.serial = self.stepwise.serial if self.stepwise else self.step
        self.current, self.is_past_first_round = None, False
        if self.step >= self._rate_until:
            self.follow_log()
        if done < asked:
            self.fault = DIVERGED.format(step=self.step)
        return done

    def _load(self, state: memoryview) -> None:
        self.program.load(self.validator.load(state) if self.validator else state)

    def _capture(self) -> Snapshot:
        program, head = self.program, self.step.to_bytes(STEP_BYTES, "little") + self.page.losses.tobytes()
        tail = self.validator.save() if self.validator else ()
        if (
            self._store
            and isinstance(program, Freezing)
            and self._is_large(size := len(head) + program.state_bytes)
        ):
            checksum, frozen = self._checksum([head]), None if self.failed_copies else program.freeze()
            pieces = chain([head], program.save() if frozen is None else frozen, tail)
            content = self._store.hold(size + _size(tail), pieces, frozen is not None)
        else:
            parts = [head, *program.save(), *tail]
            checksum, content = self._checksum(parts), self.keep(parts)
        self.state_bytes = content.size
        return Snapshot(self.step, self.tag, content, checksum=checksum)

    def _is_large(self, size: int) -> bool:
        return self._store is not None and size >= self.large_bytes

    def _checksum(self, parts: Sequence[Piece]) -> bytes:
        """Of the program's present state. For a Freezing program, the parts need only have the head."""
        program = self.program
        if isinstance(program, Freezing):
            if not self._is_large(_HEAD_BYTES + program.state_bytes):
                return b""
            tail = self.validator.checksum() if self.validator else b""
            return hashlib.sha256(bytes(parts[0]) + program.checksum() + tail).digest()
        if not self._is_large(_size(parts)):
            return b""
        checksum = xxh3_128()
        for stretch in chain.from_iterable(map(stretches, parts)):
            checksum.update(stretch)
        return hashlib.sha256(checksum.digest()).digest()

    def _leave(self, heading: int) -> None:
        self.heading, self.current, self._is_jumping = heading, None, True

    def _land(self, step: int) -> None:
        self.page.step = self.step = self.landed = step
        self.serial = self.stepwise.serial if self.stepwise else step
        self.page.clear_pending()
        self.fault, self._is_jumping, self.is_past_first_round = "", False, False
        self.jumps += 1
        self.follow_log()


def _size(parts: Sequence[Piece]) -> int:
    return sum(memoryview(part).nbytes for part in parts)


@cache
def _computing(shards: int) -> str:
    return f"computing {shards} shard{'s' * (shards > 1)}"
