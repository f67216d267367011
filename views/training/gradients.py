"""What a trainer needs from a model, and the vectors in which gradients are reduced on the device."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Protocol

from mesh.kernels.basic.elementwise import add
from mesh.kernels.core.backend import Backend
from mesh.kernels.core.tensor import Tensor
from mesh.program import Floats, Ready
from mesh.tree import Span, additions, children
from mesh.views.carrier.reduction import Outflow
from mesh.views.engine.parameters import Parameters
from mesh.views.engine.plan import Arena, Plan
from mesh.views.training.schedule import BatchSchedule, Cursor

Vectors = tuple[Tensor, ...]


class Workspace:
    """The device memory that a gradient source and the updater share.

    A gradient vector has the gradients, the running statistics and the loss, each summed over examples.
    If it `is_weighted`, examples count unequally, and the sum of their weights follows.
    """

    def __init__(self, backend: Backend, parameters: Parameters, is_weighted: bool = False) -> None:
        self.backend, self.parameters, self.arena = backend, parameters, Arena(backend)
        self.is_weighted = is_weighted
        self.width = width = parameters.trained_size + parameters.tracked_size + 1 + is_weighted
        # All of these are made on first use.
        self.vector = cache(lambda _number: backend.zeros((width,)))
        self.host_buffer = cache(lambda _number: backend.host_buffer(width))
        self.addition = cache(lambda left, right, out: backend.bind([add(left, right, out)]))

    def passes(
        self, node: Span, fits: Callable[[int], bool], out: Tensor, spare: int, addends: Vectors = ()
    ) -> Iterator[tuple[Span, Tensor, Vectors]]:
        """Walk a subtree down to the parts whose number of shards `fits`, using vectors from `spare` on.

        For each (part, target, addends), the caller sets target = addends[0] + (addends[1] + ... + the
        part's gradients). The target is also the first addend, if there are any. The last one is `out`.
        """
        while not fits(node[1] - node[0]):
            left, node = children(node)
            target, spare = (self.vector(spare), spare + 1) if addends else (out, spare)
            yield from self.passes(left, fits, target, spare)
            addends = *addends, target
        yield node, out, addends

    def reduce(self, nodes: tuple[Span, ...], parts: Sequence[Floats]) -> Vectors:
        """A tiling's gradients, added up to the tree's two halves. The update does the last addition."""
        vectors = []
        for index, part in enumerate(parts):
            buffer = self.host_buffer(index)
            buffer.read_from(part)
            vectors.append(buffer.tensor)
        pairs = additions(nodes)
        for left, right in pairs[:-1]:
            self.addition(vectors[left], vectors[right], self.vector(left))()
            vectors[left] = self.vector(left)
        return (vectors[pairs[-1][0]], vectors[pairs[-1][1]]) if pairs else (vectors[0],)


class GradientSource(Protocol):
    """A model with its loss and its training data. `state` is a vector that starts with the weights."""

    workspace: Workspace
    epoch_examples: int
    #: How many terms one example adds to the mean loss.
    terms: int
    #: The most steps that are worth queueing before a wait.
    queue_depth: int

    def reset(self, schedule: BatchSchedule) -> Floats:
        """Follow this schedule from now on. Return the initial weights."""

    def prepare(self, state: Tensor) -> None:
        """Compile or try now what would otherwise delay or fail a round."""

    def fingerprint(self) -> dict[str, str]:
        """The program's, once it is prepared."""

    def compute(self, step: int, node: Span, state: Tensor, out: Floats, ready: Ready | None) -> None:
        """As `Program.compute`."""

    def compute_on_device(
        self, step: int, node: Span, state: Tensor, out: Tensor, outflow: Outflow | None
    ) -> None:
        """As `compute`. It may release parts of `out` before the others are computed."""

    def total(self, step: int, state: Tensor) -> Tensor:
        """The reduced gradients of all shards, on the device."""

    def plan_total(self, plan: Plan, cursor: Tensor, state: Tensor) -> Tensor | None:
        """Plan `total` for the batch at `cursor`, if one pass of our own kernels can compute it."""

    def batch_weight(self, cursor: Cursor) -> float | None:
        """What the batch's summed loss is divided by, if its labels say so before it is computed."""

    def check(self) -> None:
        """Raise BadValue if training has changed something that the state does not hold."""
