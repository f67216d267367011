"""What the programs of job files share: a state, its update, and each step's place in the data."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np

from mesh.kernels.basic.batches import CURSOR_WORDS
from mesh.kernels.basic.elementwise import add
from mesh.kernels.basic.statistics import statistics
from mesh.kernels.common.counter import derive_key, draw_once
from mesh.kernels.core.backend import Backend, download
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.optimizers import SCALARS
from mesh.page import LOSS_RING, ViewPage
from mesh.program import Floats, reduce_on_host
from mesh.schema import changed_fields
from mesh.tree import Span, additions
from mesh.views.engine.parameters import NOISE_STREAM, SHUFFLE_STREAM, Parameters
from mesh.views.engine.plan import Arena, Plan
from mesh.views.spec.fingerprint import fingerprint_of
from mesh.views.spec.job import Job
from mesh.views.training.optimizer import Optimizer

#: What the kernels of one step are told.
ORDER = np.dtype([("cursor", np.int64, CURSOR_WORDS), ("scalars", np.float32, SCALARS)])
_key = lru_cache(maxsize=4)(derive_key)


class Trainer:
    """A step's batch is the next stretch of the epoch's shuffled order. A subclass computes the gradients."""

    reduce = staticmethod(reduce_on_host)
    fused_loop = None

    def __init__(self, job: Job, backend: Backend, parameters: Parameters, examples: int, terms: int) -> None:
        """`examples` are those of an epoch, and each adds `terms` to the mean loss."""
        self.job, self.backend, self.page = job, backend, ViewPage()
        self._parameters, self._examples, self._terms = parameters, examples, terms
        self._optimizer, self._arena = Optimizer(job, parameters), Arena(backend)
        self.width = parameters.trained_size + parameters.tracked_size + 1
        # A step may be long, and a peer must look at its sockets between two bursts.
        self.initial_rate, self.burst = job.optimizer.lr, 1
        self.default_shards, self.default_steps = job.shards, job.steps
        self._shards, self._first_step = job.shards, 0
        # All of these are made on first use. Vectors stay on the device, and ports lead to the host.
        self._vector = cache(lambda _number: backend.zeros((self.width,)))
        self._port = cache(lambda _number: backend.port(self.width))
        self._addition = cache(lambda left, right, out: backend.bind([add(left, right, out)]))
        self._update = cache(self._bind_update)
        # An update reads the current state and writes the other one.
        self._states, self._current = [backend.zeros((self._optimizer.state_size,)) for _ in range(2)], 0
        self._order = backend.zeros((ORDER.itemsize // 8,), np.int64)
        self._scalars = self._order.narrow(0, CURSOR_WORDS, SCALARS // 2).view(np.float32)
        self._journal_copy = np.zeros(1 + backend.queue_depth, np.float32)
        self._journal = backend.zeros(self._journal_copy.shape)
        # Compile now, so that no round's wait has to cover it.
        total = self._vector(0)
        self._addition(total, total, total)
        for gradients in ((total,), (total, total)):
            self._update(gradients, 0)

    def reset(self, shards: int, first_step: int) -> None:
        self._shards, self._first_step = shards, first_step
        self.page.set_batch(self.job.batch)
        state = np.zeros(self._states[0].shape, np.float32)
        state[: self._parameters.size] = self._initial()
        self.load(state.data)

    def apply(self, step: int, nodes: tuple[Span, ...], parts: Sequence[Floats]) -> bool:
        gradients = [self._port(index) for index in range(len(parts))]
        for port, part in zip(gradients, parts, strict=True):
            self.backend.feed(port, part)
        pairs = additions(nodes)
        for left, right in pairs[:-1]:
            self._addition(gradients[left], gradients[right], self._vector(left))()
            gradients[left] = self._vector(left)
        self._take_step(step, 0, tuple(gradients[index] for index in (pairs[-1] if pairs else (0,))))
        return self._conclude(step, 1) == 1

    def run_alone(self, step: int, count: int) -> int:
        for slot in range(count):
            self._take_step(step + slot, slot, (self._total(step + slot),))
        return self._conclude(step, count)

    def save(self) -> memoryview:
        return download(self.backend, self._states[self._current]).data.cast("B")

    def load(self, state: memoryview) -> None:
        # No update writes frozen weights, so both copies need them.
        for copy in self._states:
            self.backend.write(copy, np.frombuffer(state, np.float32))

    def statistics(self) -> dict[str, dict[str, float]]:
        names = [parameter.name for parameter in self._parameters.all]
        tensors = [self._parameters.within(self._weights, name) for name in names]
        return dict(zip(names, statistics(self.backend, tensors), strict=True))

    def _initial(self) -> Floats:
        """The flat weights after OP_INIT."""
        raise NotImplementedError

    def _total(self, step: int) -> Tensor:
        """Compute the reduced gradients of all shards, on the device."""
        raise NotImplementedError

    @property
    def _weights(self) -> Tensor:
        return self._states[self._current].narrow(0, 0, self._parameters.size)

    @property
    def _rows(self) -> int:
        """The most examples in a shard."""
        return -(-self.job.batch // self._shards)

    def _batch(self, step: int) -> tuple[int, int, int, int]:
        """The key of the step's epoch, its first place in that order, its examples, and its noise key."""
        done, seed, batch = step - self._first_step, self.job.seed, self.job.batch
        epoch, index = divmod(done, -(-self._examples // batch))
        count, noise = min(batch, self._examples - index * batch), draw_once(_key(seed, NOISE_STREAM), done)
        return _key(seed, SHUFFLE_STREAM, epoch), index * batch, count, noise >> 1

    def _scalars_of(self, step: int, slot: int, examples: int) -> tuple[float, ...]:
        rate, inv_root, shrink = self._optimizer.scalars(self.page.lr, step - self._first_step)
        return rate, 1 / (examples * self._terms), inv_root, slot, shrink, 1 / examples

    def _bind_update(
        self, gradients: tuple[Tensor, ...], current: int, plan: Plan | None = None
    ) -> Callable[[], None]:
        plan, old, new = plan or Plan(self._arena), self._states[current], self._states[current ^ 1]
        self._optimizer.plan(plan, old, new, gradients, self._scalars, self._journal)
        return plan.bind()

    def _take_step(self, step: int, slot: int, gradients: tuple[Tensor, ...]) -> None:
        with np.errstate(over="ignore"):
            scalars = np.array(self._scalars_of(step, slot, self._batch(step)[2]), np.float32)
        self.backend.write(self._scalars, scalars)
        self._update(gradients, self._current)()
        self._current ^= 1

    def _conclude(self, step: int, count: int) -> int:
        """Read the journal of the last `count` updates, and take back those that were not applied."""
        journal, done = self._journal_copy, count
        self.backend.read(self._journal, journal)
        if journal[0]:
            done = int(journal[0]) - 1
            self._current ^= (count - done) % 2
            self.backend.write(self._journal, np.zeros_like(journal))
        for slot in range(done):
            self.page.losses[(step + slot) % LOSS_RING] = journal[1 + slot]
        return done

    def _job_facts(self, kind: str) -> dict[str, str]:
        """What decides the bits, by the name that it has in a job file. OP_INIT carries the rest."""
        job = self.job
        facts = {"seed": job.seed, "batch": job.batch, "model.loss": job.model.loss}
        facts |= {f"optimizer.{key}": value for key, value in changed_fields(job.optimizer).items()}
        if self._optimizer.decay_steps:
            facts["optimizer.decay_steps"] = self._optimizer.decay_steps
        return fingerprint_of(kind, {key: str(value) for key, value in facts.items()})
