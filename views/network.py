"""Train the network that a job file defines."""

import json
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np

from mesh.kernels import NUMERICS_VERSION
from mesh.kernels.counter import derive_key
from mesh.kernels.fold import add, fold, row_sums
from mesh.kernels.optimizers import Update
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Tier, download
from mesh.page import LOSS_RING, ViewPage
from mesh.program import Floats
from mesh.schema import changed_fields
from mesh.tree import Span, additions, children
from mesh.views.card import CARD_VERSION, Card
from mesh.views.data import Data
from mesh.views.inference import Inference
from mesh.views.job import Job
from mesh.views.layout import SHUFFLE_STREAM
from mesh.views.model import Model
from mesh.views.objective import Objective
from mesh.views.optimizer import Optimizer
from mesh.views.plan import Arena, Plan

# Shards share one pass until their gradients would take this much memory.
_PASS_BYTES = 256 << 20

_shuffle_key = lru_cache(maxsize=2)(derive_key)


class Network:
    """A step's batch is the next stretch of the epoch's shuffled order.

    Every shard has ceil(batch / shards) rows, filled in order, so that shapes never change. What an
    epoch's last batch leaves empty is padding, which adds nothing to the sums.
    """

    def __init__(self, job: Job, data: Data, tier: Tier) -> None:
        self.job, self.tier = job, tier
        self.card = Card(CARD_VERSION, NUMERICS_VERSION, job.model, data.features)
        self.page = ViewPage()
        self.model = model = Model(job.model, data.features, tier)
        self.width = model.layout.size + 1
        self.initial_rate, self.burst = job.optimizer.lr, tier.queue_depth
        self.default_shards, self.default_steps = job.shards, job.steps
        self.facts = _facts(job, model, data)
        self._test = data.test
        self._objective = Objective(job.model.loss, model, data)
        self._optimizer = Optimizer(job.optimizer)
        self._inference = Inference(model, tier)
        self._x, self._y = tier.upload(data.train.x), tier.upload(data.train.y)
        self._steps_per_epoch = -(-len(data.train.x) // job.batch)
        # An update reads the current state and writes the other one.
        self._states = [tier.zeros((1 + self._optimizer.moments, model.layout.size)) for _ in range(2)]
        self._current = 0
        self._cursor, self._scalars = tier.zeros((3,), np.int64), tier.zeros((4,))
        self._journal, self._journal_copy = (
            tier.zeros((1 + self.burst,)),
            np.zeros(1 + self.burst, np.float32),
        )
        self._arena = Arena(tier)
        # All of these are made on first use. Vectors stay on the device, and ports lead to the host.
        self._vector = cache(lambda _number: tier.zeros((self.width,)))
        self._port = cache(lambda _number: tier.port(self.width))
        self._pass = cache(self._plan_pass)
        self._addition = cache(lambda left, right, out: tier.bind([add(left, right, out)]))
        self._update = cache(self._plan_update)
        self._shards = 0
        self.reset(job.shards, 0)
        # Compile and allocate now, so that no round's wait has to cover it.
        self._sums(0, (0, job.shards), self._vector(0), 0)
        self._addition(self._vector(0), self._vector(0), self._vector(0))
        self._update((self._vector(0),), 0)

    def reset(self, shards: int, first_step: int) -> None:
        if shards != self._shards:
            self._pass.cache_clear()
        self._shards, self._first_step = shards, first_step
        self._rows = -(-self.job.batch // shards)
        self.page.set_batch(self.job.batch)
        state = np.zeros(self._states[0].shape, np.float32)
        state[0] = self.model.layout.initial(self.job.seed)
        self.tier.write(self._states[self._current], state)

    def compute(self, step: int, node: Span, out: Floats) -> None:
        self.tier.drain(lambda: self._sums(step, node, self._port(0), 0), self._port(0), out)

    def apply(self, step: int, nodes: tuple[Span, ...], parts: Sequence[Floats]) -> bool:
        sums = [self._port(index) for index in range(len(parts))]
        for port, part in zip(sums, parts, strict=True):
            self.tier.feed(port, part)
        pairs = additions(nodes)
        for left, right in pairs[:-1]:
            self._addition(sums[left], sums[right], self._vector(left))()
            sums[left] = self._vector(left)
        self._take_step(step, 0, tuple(sums[index] for index in (pairs[-1] if pairs else (0,))))
        return self._conclude(step, 1) == 1

    def run_alone(self, step: int, count: int) -> int:
        total = self._vector(0)
        for slot in range(count):
            self._sums(step + slot, (0, self._shards), total, 1)
            self._take_step(step + slot, slot, (total,))
        return self._conclude(step, count)

    def save(self) -> bytes:
        return download(self.tier, self._states[self._current]).tobytes()

    def load(self, state: memoryview) -> None:
        self.tier.write(self._states[self._current], np.frombuffer(state, np.float32))

    def predict(self, inputs: Floats) -> Floats:
        return self._inference.predict(self._states[self._current][0], inputs)

    def evaluate(self) -> dict[str, float]:
        weights = self._states[self._current][0]
        return self._inference.evaluate(weights, self._test, self._objective) if self._test else {}

    def weights(self) -> dict[str, Floats]:
        return self.model.layout.export(download(self.tier, self._states[self._current][0]))

    def _batch(self, step: int) -> tuple[int, int, int]:
        """The step's epoch, its first place in that epoch's order, and its number of examples."""
        epoch, index = divmod(step - self._first_step, self._steps_per_epoch)
        start = index * self.job.batch
        return epoch, start, min(self.job.batch, self._x.shape[0] - start)

    def _sums(self, step: int, node: Span, out: Tensor, spare: int) -> None:
        """Compute a subtree's sums, using vectors from number `spare` on."""
        shards = node[1] - node[0]
        if shards > 1 and shards * self.width * 4 > _PASS_BYTES:
            left, right = children(node)
            self._sums(step, left, out, spare)
            self._sums(step, right, self._vector(spare), spare + 1)
            self._addition(out, self._vector(spare), out)()
            return
        epoch, start, count = self._batch(step)
        skipped = node[0] * self._rows
        cursor = _shuffle_key(self.job.seed, SHUFFLE_STREAM, epoch), start + skipped, count - skipped
        self.tier.write(self._cursor, np.array(cursor, np.int64))
        self._pass(shards, out, self._current)()

    def _plan_pass(self, shards: int, out: Tensor, current: int) -> Callable[[], None]:
        plan = Plan(self._arena, self.model.layout, self._states[current][0], shards, self._rows)
        values = self.model.forward(plan, self._x, self._cursor)
        losses, gradient = self._objective.plan(plan, values[-1], self._y, self._cursor)
        plan.add(row_sums(losses.reshape(shards, -1), plan.sums.narrow(1, self.width - 1, 1)))
        self.model.backward(plan, values, gradient)
        plan.add(fold(plan.sums, out))
        return plan.bind()

    def _plan_update(self, sums: tuple[Tensor, ...], current: int) -> Callable[[], None]:
        update = Update(self._states[current], self._states[current ^ 1], sums, self._scalars, self._journal)
        return self.tier.bind([self._optimizer.launch(update)])

    def _take_step(self, step: int, slot: int, sums: tuple[Tensor, ...]) -> None:
        rate, inv_root = self._optimizer.scalars(self.page.lr, step - self._first_step + 1)
        inv_count = 1 / (self._batch(step)[2] * self._objective.terms)
        with np.errstate(over="ignore"):
            self.tier.write(self._scalars, np.array([rate, inv_count, inv_root, slot], np.float32))
        self._update(sums, self._current)()
        self._current ^= 1

    def _conclude(self, step: int, count: int) -> int:
        """Read the journal of the last `count` updates, and take back those that were not applied."""
        journal, done = self._journal_copy, count
        self.tier.read(self._journal, journal)
        if journal[0]:
            done = int(journal[0]) - 1
            self._current ^= (count - done) % 2
            self.tier.write(self._journal, np.zeros_like(journal))
        for slot in range(done):
            self.page.losses[(step + slot) % LOSS_RING] = journal[1 + slot]
        return done


def _facts(job: Job, model: Model, data: Data) -> dict[str, str]:
    """What decides the bits, by the name that it has in a job file. OP_INIT carries the rest."""
    facts = {"job": "a network", "seed": job.seed, "batch": job.batch, "model.loss": job.model.loss}
    facts |= {f"optimizer.{key}": value for key, value in changed_fields(job.optimizer).items()}
    for index, layer in enumerate(model.layers):
        facts[f"model.layers[{index}]"] = json.dumps(
            {"type": job.model.layers[index]["type"].lower(), **changed_fields(layer)}
        )
    return {key: str(value) for key, value in facts.items()} | {"data": data.fingerprint()}
