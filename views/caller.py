"""The program of a caller who owns the loop: it hands in each step's gradients, and applies the total."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from mesh.errors import MeshError
from mesh.kernels.core.backend import Backend
from mesh.page import LOSS_RING, ViewPage
from mesh.program import Floats, Ready, reduce_on_host
from mesh.tree import Span, children
from mesh.views.spec.fingerprint import fingerprint_of

#: Takes a shard's number, and writes its gradients. They may depend only on that, the step and the state.
ShardGradients = Callable[[int, Floats], None]


class CallerModel(Protocol):
    """A state and its update. The fields and `save` and `load` are as a Program's."""

    width: int
    initial_rate: float
    #: Whatever decides the bits, by name.
    fingerprint: Mapping[str, str]

    def reset(self, shards: int) -> None: ...

    def update(self, step: int, rate: float, total: Floats) -> float | None:
        """Return the loss; or change nothing and return None, if something is not finite."""

    def save(self) -> bytes | memoryview: ...

    def load(self, state: memoryview) -> None: ...


class CallerProgram:
    reduce = staticmethod(reduce_on_host)
    burst = 1
    job = serving = fused_loop = default_shards = default_steps = None

    def __init__(self, model: CallerModel, backend: Backend) -> None:
        self._model, self.backend, self.page = model, backend, ViewPage()
        self.width, self.initial_rate = model.width, model.initial_rate
        self.save, self.load = model.save, model.load
        self.fingerprint = fingerprint_of("a caller's loop", model.fingerprint)
        self._shards = 1
        self._gradients: ShardGradients | None = None

    @contextmanager
    def handed(self, gradients: ShardGradients) -> Iterator[None]:
        self._gradients = gradients
        try:
            yield
        finally:
            self._gradients = None

    def reset(self, shards: int, first_step: int) -> None:
        self._shards = shards
        self._model.reset(shards)

    def compute(self, step: int, node: Span, out: Floats, ready: Ready | None = None) -> None:
        if self._gradients is None:
            raise MeshError(f"step {step} was begun, but no gradients were handed in")
        if node[1] - node[0] == 1:
            self._gradients(node[0], out)
            return
        (left, right), spare = children(node), np.empty_like(out)
        self.compute(step, left, out)
        self.compute(step, right, spare)
        self.reduce((left, right), (out, spare), out)

    def apply(self, step: int, nodes: tuple[Span, ...], parts: Sequence[Floats]) -> bool:
        self.reduce(nodes, parts, total := np.empty(self.width, np.float32))
        if (loss := self._model.update(step, self.page.lr, total)) is not None:
            self.page.losses[step % LOSS_RING] = loss
        return loss is not None

    def run_alone(self, step: int, count: int) -> int:
        assert count == self.burst
        root, total = (0, self._shards), np.empty(self.width, np.float32)
        self.compute(step, root, total)
        return int(self.apply(step, (root,), (total,)))
