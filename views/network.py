"""Train the network that a job file defines."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np

from mesh.errors import BadValue
from mesh.kernels import NUMERICS_VERSION, DeviceError
from mesh.kernels.batches import CURSOR_WORDS, next_order
from mesh.kernels.boxes import add
from mesh.kernels.columns import Batch
from mesh.kernels.counter import derive_key, draw_once
from mesh.kernels.optimizers import SCALARS
from mesh.kernels.statistics import statistics
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Tier, download
from mesh.page import LOSS_RING, ViewPage
from mesh.program import Floats, Ready, add_by_tree
from mesh.schema import changed_fields
from mesh.tree import Span, additions, children
from mesh.views.card import CARD_VERSION, Card
from mesh.views.data import Data
from mesh.views.inference import Inference
from mesh.views.job import Job
from mesh.views.model import Model
from mesh.views.objective import Objective
from mesh.views.optimizer import Optimizer
from mesh.views.parameters import NOISE_STREAM, SHUFFLE_STREAM
from mesh.views.passes import plan_pass, stages
from mesh.views.plan import Arena, Plan
from mesh.views.sources import place

#: What the kernels of one step are told.
_ORDER = np.dtype([("cursor", np.int64, CURSOR_WORDS), ("scalars", np.float32, SCALARS)])
_key = lru_cache(maxsize=4)(derive_key)


class Network:
    """A step's batch is the next stretch of the epoch's shuffled order.

    Every shard has ceil(batch / shards) rows, filled in order, so that shapes never change. What an
    epoch's last batch leaves empty is padding, which adds nothing to the sums.
    """

    fold = staticmethod(add_by_tree)

    def __init__(self, job: Job, data: Data, tier: Tier, pretrained: dict[str, Floats]) -> None:
        self.job, self.tier, self.page = job, tier, ViewPage()
        self.card = Card(CARD_VERSION, NUMERICS_VERSION, job.model, data.features)
        self.model = model = Model(job.model, data.features)
        self._parameters = parameters = model.parameters
        if not parameters.trained:
            raise BadValue("model.layers has nothing to train; add a dense layer, or freeze less")
        self._objective, self._optimizer = Objective(job.model.loss, model), Optimizer(job, parameters)
        self._objective.check(data)
        self._pretrained = parameters.usable(pretrained) if job.model.weights else {}
        self.width = parameters.trained_size + parameters.tracked_size + 1
        self.initial_rate, self.burst = job.optimizer.lr, tier.queue_depth
        self.default_shards, self.default_steps = job.shards, job.steps
        self.facts = self._facts(data)
        self._inference, self._arena = Inference(model, tier), Arena(tier)
        self._train = place(tier, data.train, model)
        self._test = cache(lambda: data.test and place(tier, data.test, model, each_once=True))
        self._steps_per_epoch = -(-self._train.count // job.batch)
        # All of these are made on first use. Vectors stay on the device, and ports lead to the host.
        self._vector = cache(lambda _number: tier.zeros((self.width,)))
        self._port = cache(lambda _number: tier.port(self.width))
        self._addition = cache(lambda left, right, out: tier.bind([add(left, right, out)]))
        self._pass, self._whole_step = cache(self._bind_pass), cache(self._bind_whole_step)
        self._update, self._fits = cache(self._bind_update), cache(self._fits_one_pass)
        self._shards = 0
        try:
            self._allocate()
        except DeviceError as error:
            raise DeviceError(
                f"{error}. The model has {parameters.size:,} parameters, and {model.activations:,} "
                f"activations for each of a shard's {-(-job.batch // job.shards):,} examples; "
                "shrink it or the batch, or use more shards"
            ) from error

    def reset(self, shards: int, first_step: int) -> None:
        if shards != self._shards:
            for planned in (self._pass, self._whole_step, self._fits):
                planned.cache_clear()
        self._shards, self._first_step = shards, first_step
        self._rows = -(-self.job.batch // shards)
        self.page.set_batch(self.job.batch)
        state, parameters = np.zeros(self._states[0].shape, np.float32), self._parameters
        state[: parameters.size] = parameters.flatten(self._pretrained, parameters.initial(self.job.seed))
        self.load(state.data)

    def compute(self, step: int, node: Span, out: Floats, ready: Ready | None = None) -> None:
        port, end = self._port(0), self.width

        def hand_on(start: int) -> None:
            nonlocal end
            self.tier.drain(port, out, start, end)
            end = start
            if ready:
                ready(start)

        self.tier.aim(port, out)
        self._sums(step, node, port, (), 0, hand_on, ready is not None)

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
        if not self._fits(self._shards):
            for slot in range(count):
                self._sums(step + slot, (0, self._shards), self._vector(0), (), 1)
                self._take_step(step + slot, slot, (self._vector(0),))
            return self._conclude(step, count)
        with np.errstate(over="ignore"):
            orders = np.array(
                [(self._cursor_of(step + i, 0), self._scalars_of(step + i, i)) for i in range(count)], _ORDER
            )
        script = np.concatenate([[0], orders.view(np.int64)])
        self.tier.write(self._script.narrow(0, 0, script.size), script)
        for _ in range(count):
            self._whole_step(self._current)()
            self._current ^= 1
        return self._conclude(step, count)

    def save(self) -> bytes:
        return download(self.tier, self._states[self._current]).tobytes()

    def load(self, state: memoryview) -> None:
        # No update writes frozen weights, so both copies need them.
        for copy in self._states:
            self.tier.write(copy, np.frombuffer(state, np.float32))

    def predict(self, inputs: Floats) -> Floats:
        return self._inference.predict(self._weights, inputs)

    def evaluate(self) -> dict[str, float]:
        source = self._test()
        return self._inference.evaluate(self._weights, source, self._objective) if source else {}

    def weights(self) -> dict[str, Floats]:
        return self._parameters.export(download(self.tier, self._weights))

    def statistics(self) -> dict[str, dict[str, float]]:
        names = [parameter.name for parameter in self._parameters.all]
        tensors = [self._parameters.within(self._weights, name) for name in names]
        return dict(zip(names, statistics(self.tier, tensors), strict=True))

    @property
    def _weights(self) -> Tensor:
        return self._states[self._current].narrow(0, 0, self._parameters.size)

    def _allocate(self) -> None:
        tier, words = self.tier, _ORDER.itemsize // 8
        # An update reads the current state and writes the other one.
        self._states, self._current = [tier.zeros((self._optimizer.state_size,)) for _ in range(2)], 0
        self._order, self._script = (
            tier.zeros((words,), np.int64),
            tier.zeros((1 + self.burst * words,), np.int64),
        )
        self._cursor = self._order.narrow(0, 0, CURSOR_WORDS)
        self._scalars = self._order.narrow(0, CURSOR_WORDS, words - CURSOR_WORDS).view(np.float32)
        self._journal, self._journal_copy = (
            tier.zeros((1 + self.burst,)),
            np.zeros(1 + self.burst, np.float32),
        )
        self.reset(self.job.shards, 0)
        # Compile now, so that no round's wait has to cover it. A single shard may need other kernels.
        total = self._vector(0)
        for shards in {1, next(n for n in range(self._shards, 0, -1) if self._fits(n))}:
            self._pass(shards, total, (), 0, False)
        self._addition(total, total, total)
        for sums in ((total,), (total, total)):
            self._update(sums, 0)

    def _batch(self, step: int) -> tuple[int, int, int]:
        """The step's epoch, its first place in that epoch's order, and its number of examples."""
        epoch, index = divmod(step - self._first_step, self._steps_per_epoch)
        start = index * self.job.batch
        return epoch, start, min(self.job.batch, self._train.count - start)

    def _cursor_of(self, step: int, shard: int) -> tuple[int, ...]:
        (epoch, start, count), skipped, seed = self._batch(step), shard * self._rows, self.job.seed
        noise = draw_once(_key(seed, NOISE_STREAM), step - self._first_step) >> 1
        return _key(seed, SHUFFLE_STREAM, epoch), start + skipped, count - skipped, noise

    def _scalars_of(self, step: int, slot: int) -> tuple[float, ...]:
        rate, inv_root, shrink = self._optimizer.scalars(self.page.lr, step - self._first_step)
        examples = self._batch(step)[2]
        return rate, 1 / (examples * self._objective.terms), inv_root, slot, shrink, 1 / examples

    def _sums(
        self,
        step: int,
        node: Span,
        out: Tensor,
        addends: tuple[Tensor, ...],
        spare: int,
        hand_on: Ready | None = None,
        staged: bool = False,
    ) -> None:
        """Compute a subtree's sums onto the addends, using vectors from number `spare` on."""
        if not self._fits(node[1] - node[0]):
            left, right = children(node)
            self._sums(step, left, self._vector(spare), (), spare + 1)
            self._sums(step, right, out, (*addends, self._vector(spare)), spare + 1, hand_on, staged)
            return
        self.tier.write(self._cursor, np.array(self._cursor_of(step, node[0]), np.int64))
        for run, start in self._pass(node[1] - node[0], out, addends, self._current, staged):
            run()
            if hand_on:
                hand_on(start)

    def _plan_pass(
        self, plan: Plan, shards: int, out: Tensor, addends: Sequence[Tensor], current: int
    ) -> Plan:
        batch = Batch(self._cursor, shards, self._rows)
        plan_pass(plan, self.model, self._objective, self._train, self._states[current], batch, out, addends)
        return plan

    def _fits_one_pass(self, shards: int) -> bool:
        if shards == 1:
            return True
        if not self._fits((shards + 1) // 2):
            return False
        return self._plan_pass(Plan(self._arena), shards, self._vector(0), (), 0).size <= self.tier.pass_bytes

    def _bind_pass(
        self, shards: int, out: Tensor, addends: tuple[Tensor, ...], current: int, staged: bool
    ) -> list[tuple[Callable[[], None], int]]:
        launches = self._plan_pass(Plan(self._arena), shards, out, addends, current).finish()
        return [
            (self.tier.bind(part), start)
            for part, start in (stages(launches, out) if staged else [(launches, 0)])
        ]

    def _bind_update(
        self, sums: tuple[Tensor, ...], current: int, plan: Plan | None = None
    ) -> Callable[[], None]:
        plan, old, new = plan or Plan(self._arena), self._states[current], self._states[current ^ 1]
        self._optimizer.plan(plan, old, new, sums, self._scalars, self._journal)
        return plan.bind()

    def _bind_whole_step(self, current: int) -> Callable[[], None]:
        plan, total = Plan(self._arena), self._vector(0)
        plan.add(next_order(self._script, self._order))
        return self._bind_update((total,), current, self._plan_pass(plan, self._shards, total, (), current))

    def _take_step(self, step: int, slot: int, sums: tuple[Tensor, ...]) -> None:
        with np.errstate(over="ignore"):
            self.tier.write(self._scalars, np.array(self._scalars_of(step, slot), np.float32))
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

    def _facts(self, data: Data) -> dict[str, str]:
        """What decides the bits, by the name that it has in a job file. OP_INIT carries the rest."""
        job, parameters = self.job, self._parameters
        facts = {"job": "a network", "seed": job.seed, "batch": job.batch, "model.loss": job.model.loss}
        facts |= {f"optimizer.{key}": value for key, value in changed_fields(job.optimizer).items()}
        for index, placed in enumerate(self.model.placed):
            facts[f"model.layers[{index}]"] = json.dumps(
                {"type": placed.type, **changed_fields(placed.layer)}
            )
        if self._optimizer.decay_steps:
            facts["optimizer.decay_steps"] = self._optimizer.decay_steps
        if job.model.freeze:
            facts["model.freeze"] = sorted(
                set(parameters.names or ()) - parameters.trained - parameters.tracked
            )
        if job.model.weights:
            facts["model.weights"] = hashlib.sha256(
                parameters.flatten(self._pretrained, parameters.initial(0)).data
            ).hexdigest()
        return {key: str(value) for key, value in facts.items()} | {"data": data.fingerprint()}
