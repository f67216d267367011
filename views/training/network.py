"""Train the network that a job file's layers define."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np

from mesh.errors import BadValue
from mesh.kernels import NUMERICS_VERSION, OutOfMemory
from mesh.kernels.basic.batches import CURSOR_WORDS, next_order
from mesh.kernels.core.backend import Array, Backend, download
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.columns import Batch
from mesh.program import Floats, Ready
from mesh.schema import changed_fields
from mesh.tree import Span, children
from mesh.views.data.datasets import Data
from mesh.views.engine.plan import Plan
from mesh.views.inference.forward import Inference
from mesh.views.model.model import Model
from mesh.views.model.objective import Objective
from mesh.views.model.sources import place
from mesh.views.spec.card import CARD_VERSION, Card
from mesh.views.spec.job import Job
from mesh.views.training.passes import plan_pass, stages
from mesh.views.training.trainer import ORDER, Trainer

# A device idles between two bursts of steps, and a peer is deaf during one.
_BURST_S = 0.04


class Network(Trainer):
    """Every shard has ceil(batch / shards) rows, filled in order, so that shapes never change.

    What an epoch's last batch leaves empty is padding, which adds nothing to the gradients.
    """

    def __init__(self, job: Job, data: Data, backend: Backend, pretrained: dict[str, Floats]) -> None:
        self.serving = self
        self.card = Card(CARD_VERSION, NUMERICS_VERSION, job.model, data.features)
        self.model = model = Model(job.model, data.features)
        if not model.parameters.trained:
            raise BadValue("model.layers has nothing to train; add a dense layer, or freeze less")
        self._objective, self._inference = Objective(job.model.loss, model), Inference(model, backend)
        self._objective.check(data)
        self._pretrained = model.parameters.usable(pretrained) if job.model.weights else {}
        self._train = place(backend, data.train, model)
        self._test = cache(lambda: data.test and place(backend, data.test, model, each_once=True))
        self._pass, self._whole_step = cache(self._bind_pass), cache(self._bind_whole_step)
        self._fits, self._orders = cache(self._fits_one_pass), lru_cache(maxsize=1)(self._write_orders)
        try:
            super().__init__(job, backend, model.parameters, self._train.count, self._objective.terms)
            self._prepare()
        except OutOfMemory as error:
            raise OutOfMemory(
                f"{error}. The model has {model.parameters.size:,} parameters, and {model.activations:,} "
                f"activations for each of a shard's {-(-job.batch // job.shards):,} examples; "
                "shrink it or the batch, or use more shards"
            ) from error
        self.fingerprint = self._job_facts("a network") | self._model_facts() | {"data": data.fingerprint()}

    def reset(self, shards: int, first_step: int) -> None:
        if shards != self._shards:
            for planned in (self._pass, self._whole_step, self._fits):
                planned.cache_clear()
        self._orders.cache_clear()
        super().reset(shards, first_step)

    def compute(self, step: int, node: Span, out: Floats, ready: Ready | None = None) -> None:
        port, end = self._port(0), self.width

        def hand_on(start: int) -> None:
            nonlocal end
            self.backend.drain(port, out, start, end)
            end = start
            if ready:
                ready(start)

        self.backend.aim(port, out)
        self._gradients(step, node, port, (), 0, hand_on, ready is not None)

    def run_alone(self, step: int, count: int) -> int:
        started_s = time.monotonic()
        done = (self._run_whole_steps if self._fits(self._shards) else super().run_alone)(step, count)
        burst_s = (time.monotonic() - started_s) / count * self.burst
        if burst_s > 2 * _BURST_S:
            self.burst = max(self.burst // 2, 1)
        elif burst_s < _BURST_S / 2:
            self.burst = min(2 * self.burst, self.backend.queue_depth)
        return done

    def predict(self, inputs: Floats) -> Floats:
        return self._inference.predict(self._weights, inputs)

    def evaluate(self) -> dict[str, float]:
        source = self._test()
        return self._inference.evaluate(self._weights, source, self._objective) if source else {}

    def weights(self) -> dict[str, Floats]:
        return self._parameters.export(download(self.backend, self._weights))

    def _prepare(self) -> None:
        self._script = self.backend.zeros((1 + self.backend.queue_depth * self._order.size,), np.int64)
        self._cursor = self._order.narrow(0, 0, CURSOR_WORDS)
        self.reset(self.job.shards, 0)
        # Compile now, so that no round's wait has to cover it. Each number of shards may need other kernels.
        for shards in filter(self._fits, {-(-self._shards >> level) for level in range(11)}):
            self._pass(shards, self._vector(0), (), 0, False)
        if self._fits(self._shards):
            self._whole_step(0)

    def _run_whole_steps(self, step: int, count: int) -> int:
        script = self._orders(step, count, self.page.lr)
        self.backend.write(self._script.narrow(0, 0, script.size), script)
        for _ in range(count):
            self._whole_step(self._current)()
            self._current ^= 1
        # While the device works, write out the steps that are likely to come next.
        self._orders(step + count, count, self.page.lr)
        return self._conclude(step, count)

    def _write_orders(self, step: int, count: int, _rate: float) -> Array:
        """The script of `next_order`."""
        batches = enumerate(self._batch(step + slot) for slot in range(count))
        with np.errstate(over="ignore"):
            orders = np.array([(b, self._scalars_of(step + slot, slot, b[2])) for slot, b in batches], ORDER)
        return np.concatenate([[0], orders.view(np.int64)])

    def _initial(self) -> Floats:
        return self._parameters.flatten(self._pretrained, self._parameters.initial(self.job.seed))

    def _total(self, step: int) -> Tensor:
        total: Tensor = self._vector(0)
        self._gradients(step, (0, self._shards), total, (), 1)
        return total

    def _gradients(
        self,
        step: int,
        node: Span,
        out: Tensor,
        addends: tuple[Tensor, ...],
        spare: int,
        hand_on: Ready | None = None,
        staged: bool = False,
    ) -> None:
        """Compute a subtree's gradients onto the addends, using vectors from number `spare` on."""
        if not self._fits(node[1] - node[0]):
            left, right = children(node)
            self._gradients(step, left, self._vector(spare), (), spare + 1)
            self._gradients(step, right, out, (*addends, self._vector(spare)), spare + 1, hand_on, staged)
            return
        (key, start, count, noise), skipped = self._batch(step), node[0] * self._rows
        self.backend.write(self._cursor, np.array([key, start + skipped, count - skipped, noise], np.int64))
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
        try:
            plan = self._plan_pass(Plan(self._arena), shards, self._vector(0), (), 0)
        except OutOfMemory:
            return False
        return plan.size <= self.backend.pass_bytes

    def _bind_pass(
        self, shards: int, out: Tensor, addends: tuple[Tensor, ...], current: int, staged: bool
    ) -> list[tuple[Callable[[], None], int]]:
        launches = self._plan_pass(Plan(self._arena), shards, out, addends, current).finish()
        return [
            (self.backend.bind(part), start)
            for part, start in (stages(launches, out) if staged else [(launches, 0)])
        ]

    def _bind_whole_step(self, current: int) -> Callable[[], None]:
        plan, total = Plan(self._arena), self._vector(0)
        plan.add(next_order(self._script, self._order))
        return self._bind_update((total,), current, self._plan_pass(plan, self._shards, total, (), current))

    def _model_facts(self) -> dict[str, str]:
        spec, parameters = self.job.model, self._parameters
        facts = {
            f"model.layers[{index}]": json.dumps({"type": placed.type, **changed_fields(placed.layer)})
            for index, placed in enumerate(self.model.placed)
        }
        if spec.freeze:
            facts["model.freeze"] = str(
                sorted(set(parameters.names or ()) - parameters.trained - parameters.tracked)
            )
        if spec.weights:
            facts["model.weights"] = hashlib.sha256(
                parameters.flatten(self._pretrained, parameters.initial(0)).data
            ).hexdigest()
        return facts
