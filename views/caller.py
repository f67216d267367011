"""The program of a caller who owns the loop.

The peer and the caller's code each want to call the other, so they run as two coroutines of one thread. The
peer's calls of this program switch to the caller, whose `next_step` and `all_reduce` switch back.
"""

import operator
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import NamedTuple, Protocol

from greenlet import getcurrent, greenlet

from mesh.errors import OutOfStep
from mesh.page import LOSS_RING, ViewPage
from mesh.program import Floats, Piece, Ready, reduce_on_host
from mesh.tree import Span

#: Writes a round's total. In place of one, None says to compute every shard here.
Total = Callable[[Floats], None]

#: A state starts with its rounds so far, and whether the run has ended.
_HEAD = struct.Struct("<Q?7x")
# A round's stamp, times the most shards, is exact in float32.
_STAMPS = 8191
# More than any library reads: NumPy looks at 10 frames, and PyTorch's errors at about 64.
_NATIVE_FRAMES = 80


class Round(Protocol):
    """One all-reduce. A shard's floats may depend only on the state, the step and its earlier rounds."""

    width: int

    def compute(self, node: Span, out: Floats) -> None:
        """Write the sum of one subtree's shards. Any may be asked for, and more than once."""

    def finish(self, total: Total | None) -> bool:
        """Take the result, and return whether it is finite."""


def coroutine(run: Callable[..., object]) -> greenlet:
    """It starts with our context variables, in which PyTorch keeps its compiler's settings.

    Beyond a greenlet's first frame lies whatever its starter's stack holds by now, and a native backtrace
    that walks into that crashes. So it begins with a chain of native calls, which no backtrace gets past.
    """
    call: Callable[..., object] = operator.call
    made = greenlet(partial(call, *[call] * _NATIVE_FRAMES, run))
    made.gr_context = copy_context()
    return made


class _Work(NamedTuple):
    run: Callable[[], object]


class CallerProgram(ABC):
    """A subclass holds the state."""

    reduce = staticmethod(reduce_on_host)
    burst = 1

    def __init__(self, widest: int, initial_rate: float, length: int | None) -> None:
        """The coroutine that makes it is the caller, unless `hand_to` names another."""
        self.width, self.initial_rate, self.length = widest + 1, initial_rate, length
        self.page, self.serial = ViewPage(), 0
        self.is_in_step = self.has_ended = self.is_regular = False
        #: Whether the present step is only run to its end, so that another state can be loaded.
        self.is_void = False
        #: How many steps have been.
        self.voided = 0
        #: The present step's, for the caller to set. Without one, the step repeats the one before.
        self.loss: float | None = None
        #: The all-reduce at which the caller stands.
        self.open_round: Round | None = None
        #: The coroutine that runs the peer.
        self.peer = self._caller = getcurrent()
        self._step = self._first_serial = 0
        self._is_alone = self._has_diverged = False

    # What the caller calls.

    def hand_to(self, loop: Callable[[], object]) -> None:
        """Make `loop` the caller. It starts inside the first step, whose number is `step`."""
        self._caller, self.is_regular = coroutine(lambda _: loop()), True

    @property
    def step(self) -> int:
        return self._step

    @property
    def is_alone(self) -> bool:
        """Whether the present step has no partners."""
        return self._is_alone

    def next_step(self) -> int:
        """End the present step, and wait for another. Its number jumps after a resume, and may go back."""
        if self.is_in_step and not self.is_void:
            losses, step = self.page.losses, self._step
            losses[step % LOSS_RING] = losses[(step - 1) % LOSS_RING] if self.loss is None else self.loss
        self.is_in_step = False
        self.peer.switch()
        return self._step

    def all_reduce(self, round_: Round) -> None:
        self.width = round_.width + 1
        total = None if self._is_alone else self._serve(round_)
        while not (round_.finish(total) or self.is_void):
            self._has_diverged = True
            total = self._serve(round_)
        self.serial += 1

    def _serve(self, round_: Round) -> Total | None:
        self.open_round = round_
        while isinstance(order := self.peer.switch(), _Work):
            order.run()
        self.open_round = None
        total: Total | None = order
        return total

    # What the peer calls.

    @property
    def stamp(self) -> int:
        """It follows a round's floats, and shows if peers have reached different rounds."""
        return (self._step * 61 + self.serial - self._first_serial) % _STAMPS

    def reset(self, shards: int, first_step: int) -> None:
        self._leave_step()
        self.serial, self.has_ended = 0, False
        self._reset_state(shards, first_step)

    def begin(self, step: int, is_alone: bool = False) -> None:
        self._step, self._first_serial, self.loss, self.is_in_step = step, self.serial, None, True
        self._resume(None, is_alone)

    def compute(self, step: int, node: Span, out: Floats, ready: Ready | None = None) -> None:
        assert self.open_round
        out[-1] = self.stamp * (node[1] - node[0])
        self.run_in_caller(partial(self.open_round.compute, node, out[:-1]))

    def run_in_caller(self, work: Callable[[], object]) -> None:
        """At the open round, with the caller's context variables. An exception goes to the caller."""
        self._resume(_Work(work), False)

    def apply(self, step: int, nodes: tuple[Span, ...], parts: Sequence[Floats]) -> bool:
        total = partial(reduce_on_host, nodes, [part[:-1] for part in parts])
        return self.deliver(step, sum(float(part[-1]) for part in parts), nodes[-1][1], total)

    def deliver(self, step: int, stamps: float, shards: int, total: Total) -> bool:
        """As `apply`, given the sum of all shards' stamps, and the total of what comes before them."""
        if stamps != self.stamp * shards:
            raise OutOfStep.at(step)
        self._resume(total, False)
        return not self._has_diverged

    def run_alone(self, step: int, count: int) -> int:
        if self.is_in_step:
            self._resume(None, True)
        else:
            self.begin(step, True)
        return int(not self._has_diverged)

    def save(self) -> list[Piece]:
        return [_HEAD.pack(self.serial, self.has_ended), *self._save_state()]

    def load(self, state: memoryview) -> None:
        self._leave_step()
        self.serial, self.has_ended = _HEAD.unpack_from(state)
        self._load_state(state[_HEAD.size :])

    @abstractmethod
    def _reset_state(self, shards: int, first_step: int) -> None: ...

    @abstractmethod
    def _save_state(self) -> Sequence[Piece]: ...

    @abstractmethod
    def _load_state(self, state: memoryview) -> None: ...

    def _leave_step(self) -> None:
        """A loop's body cannot be left from outside, so it runs to its end."""
        if self.is_in_step:
            self.is_void, self.voided = True, self.voided + 1
            self._resume(None, True)
            self.is_void = False

    def _resume(self, order: _Work | Total | None, is_alone: bool) -> None:
        self.peer, self._is_alone, self._has_diverged = getcurrent(), is_alone, False
        if self.is_regular:
            # So that its exceptions come here.
            self._caller.parent = self.peer
        self._caller.switch(order)
