"""Hold the training state on the device, and update it from a step's gradients."""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from mesh.kernels.core.backend import Backend
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.optimizers import SCALARS
from mesh.program import Floats
from mesh.snapshot import STRETCH_BYTES, stretches
from mesh.views.engine.plan import Plan
from mesh.views.spec.job import Job
from mesh.views.training.gradients import Vectors, Workspace
from mesh.views.training.optimizer import Optimizer

_LEAST_IN_PLACE_BYTES = 256 << 20


def state_copies(job: Job, backend: Backend, floats: int) -> int:
    """A second copy spares one reading of the state, which shows only beside fixed16's quick products."""
    spare_bytes = backend.pass_bytes if job.precision == "fixed16" else 0
    return 2 if 4 * floats < max(_LEAST_IN_PLACE_BYTES, spare_bytes) else 1


class Updater:
    """An update reads one copy of the state and writes the other, so that a bad one can be taken back.
    A large state has one copy, and each update is first tried without writing.

    Updates are queued. Each notes its loss at its slot of a journal, which `commit` reads.
    """

    def __init__(self, job: Job, workspace: Workspace, terms: int) -> None:
        """Each example adds `terms` to the mean loss."""
        self._backend, self._arena, self._terms = workspace.backend, workspace.arena, terms
        self._optimizer = Optimizer(job, workspace.parameters)
        #: The weights, and then the optimiser's moments.
        self.state = self._other = self._backend.zeros((self._optimizer.state_size,))
        if state_copies(job, self._backend, self.state.size) == 2:
            self._other = self._backend.zeros(self.state.shape)
        self._scalars = self._backend.zeros((SCALARS,))
        self._journal_copy = np.zeros(1 + self._backend.queue_depth, np.float32)
        self._journal = self._backend.zeros(self._journal_copy.shape)
        self._bound = cache(self._bind)

    def prepare(self, workspace: Workspace) -> None:
        """Compile now, so that no round's wait has to cover it."""
        total = workspace.vector(0)
        workspace.addition(total, total, total)
        for gradients in ((total,), (total, total)):
            self._bound(gradients, self.state)

    def reset(self, weights: Floats) -> None:
        zeros = np.zeros(min(self.state.size, STRETCH_BYTES // 4), np.float32)
        moments = (zeros[: self.state.size - at] for at in range(weights.size, self.state.size, zeros.size))
        self._write([weights, *moments])

    def save(self) -> memoryview:
        return self._backend.peek(self.state).data.cast("B")

    def load(self, state: memoryview) -> None:
        self._write(np.frombuffer(stretch, np.float32) for stretch in stretches(state))

    def _write(self, parts: Iterable[Floats]) -> None:
        start = 0
        for part in parts:
            # No update writes frozen weights, so both copies need them.
            for copy in {self.state, self._other}:
                self._backend.write(copy.narrow(0, start, part.size), part)
            start += part.size
        assert start == self.state.size

    def scalars(
        self, rate: float, done: int, slot: int, examples: int, weight: float | None = None
    ) -> tuple[float, ...]:
        """What the kernel is told for the update after `done` others."""
        rate, inv_root, shrink = self._optimizer.scalars(rate, done)
        count = examples * self._terms if weight is None else weight
        return rate, count and 1 / count, inv_root, slot, shrink, 1 / examples

    def apply(self, gradients: Vectors, scalars: tuple[float, ...]) -> None:
        """`gradients` has the tree's total, or its two halves."""
        with np.errstate(over="ignore"):
            rounded = np.array(scalars, np.float32)
        self._backend.write(self._scalars, rounded)
        self.run(self._bound(gradients, self.state))

    def plan(self, plan: Plan, gradients: Vectors, scalars: Tensor, state: Tensor) -> None:
        """End a plan with the update of `state`. Give the bound plan to `run` while that copy is current."""
        other = self._other if state is self.state else self.state
        self._optimizer.plan(plan, state, other, gradients, scalars, self._journal)

    def run(self, update: Callable[[], None]) -> None:
        update()
        self.state, self._other = self._other, self.state

    def commit(self, count: int) -> Floats:
        """Wait for the last `count` updates, and take back those not applied. Return the others' losses."""
        journal, done = self._journal_copy, count
        self._backend.read(self._journal, journal)
        if journal[0]:
            done = int(journal[0]) - 1
            if (count - done) % 2:
                self.state, self._other = self._other, self.state
            self._backend.write(self._journal, np.zeros_like(journal))
        return journal[1 : 1 + done]

    def _bind(self, gradients: Vectors, state: Tensor) -> Callable[[], None]:
        plan = Plan(self._arena)
        self.plan(plan, gradients, self._scalars, state)
        return plan.bind()
