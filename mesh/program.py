"""What the round loop needs from a program."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from mesh.page import ViewPage
from mesh.tree import Span, additions

Floats = NDArray[np.float32]
#: Called with `start` once `out[start:]` is final.
Ready = Callable[[int], None]
Piece = bytes | memoryview

DIVERGED = (
    "training diverged at step {step}: the loss, a gradient or the update is not finite, "
    "so the step was not applied. Start again with a lower rate, or scale the data"
)


class Program(Protocol):
    """A model, its data and its optimiser. Each result depends on the state and the arguments alone."""

    page: ViewPage
    #: Floats in one shard's gradients. Its loss and running statistics count among them.
    width: int
    #: The rate after OP_INIT.
    initial_rate: float
    #: The most steps to ask of `run_alone` at once, so that the peer stays responsive.
    burst: int
    #: The steps of a run whose OP_INIT names no end, if only the loaded program can tell.
    length: int | None

    def reset(self, shards: int, first_step: int) -> None:
        """Take the initial state, and fill in the program's own fields of a cleared page."""

    def compute(self, step: int, node: Span, out: Floats, ready: Ready | None = None) -> None:
        """Write the sum of one subtree's shards to `out`. It may call `ready` as `out` fills from its end."""

    def reduce(self, nodes: tuple[Span, ...], parts: Sequence[Floats], out: Floats) -> None:
        """Reduce the same stretch of a tiling's gradients as `apply` would, such as by `reduce_on_host`."""

    def apply(self, step: int, nodes: tuple[Span, ...], parts: Sequence[Floats]) -> bool:
        """Reduce a tiling's gradients, update the state at the page's rate, and put the loss in the page.

        If the gradients or the update are not finite, change nothing and return False.
        """

    def run_alone(self, step: int, count: int) -> int:
        """Do `count` whole steps, with the bits of `compute` and `apply`. Return how many were finite."""

    def save(self) -> Sequence[Piece]:
        """The state, in pieces that hold until the next call."""

    def load(self, state: memoryview) -> None:
        """Take a state that `save` returned."""


@runtime_checkable
class Stepwise(Protocol):
    """A Program whose step is somebody's code, with any number of rounds in it.

    `width` is that of the open round, and at first that of the widest. `apply` runs the code up to its next
    round, and `run_alone` to the step's end. The state's length may change.
    """

    #: The rounds since the run began. It is part of the state.
    serial: int
    #: Whether the code stands at a round, and whether it has ended the run.
    is_in_step: bool
    has_ended: bool
    #: Whether every step is one round, takes about as long, and changes nothing before it.
    is_regular: bool

    def begin(self, step: int) -> None:
        """Run the step's code up to its first round, or to its end."""


@runtime_checkable
class Freezing(Protocol):
    """A Program whose state can be compared without leaving its device."""

    state_bytes: int

    def checksum(self) -> bytes:
        """Of the state's bytes alone, and the same on every device."""

    def freeze(self) -> Iterable[Piece] | None:
        """The state whose checksum was just taken, for any thread to read once, later. None if it cannot."""


class Validation(NamedTuple):
    """Of the weights after so many steps. `value` is that of the job's metric."""

    step: int
    loss: float
    value: float


class Validating(Protocol):
    """Judges a program's weights between steps. Its own state follows the program's in a snapshot."""

    @property
    def metric(self) -> str: ...

    @property
    def history(self) -> Sequence[Validation]:
        """A change replaces it, so any thread may read it."""

    @property
    def best(self) -> Validation | None: ...

    @property
    def end(self) -> int:
        """The step at which it has ended the run, or NEVER."""

    def reset(self, first_step: int) -> None: ...

    def next_step(self, step: int) -> int:
        """The first after `step` that is validated."""

    def validate(self, step: int) -> None:
        """The program has just reached that step."""

    def save(self) -> Sequence[Piece]:
        """The pieces never change."""

    def checksum(self) -> bytes:
        """Of what `save` gives, without reading it all."""

    def load(self, state: memoryview) -> memoryview:
        """Take its own state from the end, and return the rest."""


def validator_of(program: object) -> Validating | None:
    """A program need not have the attribute."""
    return getattr(program, "validator", None)


def reduce_on_host(nodes: tuple[Span, ...], parts: Sequence[Floats], out: Floats) -> None:
    gradients, pairs = list(parts), additions(nodes)
    with np.errstate(over="ignore", invalid="ignore"):
        for left, right in pairs:
            gradients[left] = np.add(gradients[left], gradients[right], out=None if left else out)
    if not pairs:
        out[:] = gradients[0]
