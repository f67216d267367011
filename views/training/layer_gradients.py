"""The gradient source for a job file's layers."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from mesh.kernels import OutOfMemory
from mesh.kernels.basic.batches import CURSOR_WORDS
from mesh.kernels.core.backend import Backend
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Memory, Tensor
from mesh.kernels.nn.columns import Batch
from mesh.program import Floats, Ready
from mesh.schema import changed_fields
from mesh.tree import Span
from mesh.views.carrier.buckets import Buckets
from mesh.views.carrier.reduction import Outflow
from mesh.views.data.datasets import Data
from mesh.views.engine.plan import Plan
from mesh.views.model.objective import Objective
from mesh.views.model.resident import place
from mesh.views.spec.fingerprint import network_fingerprint
from mesh.views.spec.job import Job
from mesh.views.training.gradients import Vectors, Workspace
from mesh.views.training.passes import bucket_stages, plan_pass, stages
from mesh.views.training.schedule import BatchSchedule, Cursor, shuffled_indices


class LayerGradients:
    """Every shard has the same rows, so that shapes never change. Rows without an example add nothing."""

    _schedule: BatchSchedule

    def __init__(
        self, job: Job, objective: Objective, data: Data, backend: Backend, pretrained: dict[str, Floats]
    ) -> None:
        self._job, self._objective, self._data, self._backend = job, objective, data, backend
        self._model = model = objective.model
        self._pretrained = model.parameters.usable(pretrained) if job.model.weights else {}
        self.workspace, self.train = Workspace(backend, model.parameters), place(backend, data.train, model)
        self.epoch_examples, self.terms = self.train.count, objective.terms
        self.queue_depth = backend.queue_depth
        self._cursor, self._rows = backend.zeros((CURSOR_WORDS,), np.int64), 0
        self._bound, self._fits = cache(self._bind), cache(self._fits_one_pass)

    def reset(self, schedule: BatchSchedule) -> Floats:
        if schedule.rows != self._rows:
            self._bound.cache_clear()
            self._fits.cache_clear()
        self._schedule, self._rows = schedule, schedule.rows
        return self._initial(self._job.seed)

    def prepare(self, state: Tensor) -> None:
        counts = {-(-self._schedule.shards >> level) for level in range(11)}
        total = self.workspace.vector(0)
        # Each number of shards may need other kernels. The largest pass comes first, and sizes the arena.
        for shards in sorted(filter(self._fits, counts), reverse=True):
            self._bound(shards, state, total, (total,) * (not self._fits(self._schedule.shards)), False)

    def fingerprint(self) -> dict[str, str]:
        parameters = self._model.parameters
        layers = [
            {"type": kind, **changed_fields(layer), **({"from": source} if source else {})}
            for layer, kind, _, source in self._model.placed
        ]
        frozen = set(parameters.names or ()) - parameters.trained - parameters.tracked
        weights = self._initial(0) if self._job.model.weights else None
        return network_fingerprint(
            self._job.in_steps(self.epoch_examples), layers, frozen, weights, self._data.digest()
        )

    def compute(self, step: int, node: Span, state: Tensor, out: Floats, ready: Ready | None) -> None:
        buffer, end = self.workspace.host_buffer(0), self.workspace.width

        def hand_on(start: int) -> None:
            nonlocal end
            buffer.flush(out, start, end)
            end = start
            if ready:
                ready(start)

        buffer.write_to(out)
        self._run(step, node, state, buffer.tensor, 0, hand_on, ready is not None)

    def compute_on_device(
        self, step: int, node: Span, state: Tensor, out: Tensor, outflow: Outflow | None
    ) -> None:
        if outflow:
            self._run(step, node, state, out, 0, outflow.release, outflow.buckets)
        else:
            self._run(step, node, state, out, 0, None, False)

    def total(self, step: int, state: Tensor) -> Tensor:
        out: Tensor = self.workspace.vector(0)
        self._run(step, (0, self._schedule.shards), state, out, 1, None, False)
        return out

    def plan_total(self, plan: Plan, cursor: Tensor, state: Tensor) -> Tensor | None:
        if not self._fits(self._schedule.shards):
            return None
        out: Tensor = self.workspace.vector(0)
        self._plan(plan, cursor, self._schedule.shards, state, out, ())
        return out

    def batch_weight(self, cursor: Cursor) -> float | None:
        if (weights := self._objective.class_weights) is None:
            return None
        chosen = shuffled_indices(cursor, self.epoch_examples)
        return math.fsum(weights[self.train.targets[chosen, 0]].tolist())

    def check(self) -> None:
        """Layers keep nothing outside the state."""

    def _initial(self, seed: int) -> Floats:
        return self._model.parameters.flatten(self._pretrained, self._model.parameters.initial(seed))

    def _run(
        self,
        step: int,
        node: Span,
        state: Tensor,
        out: Tensor,
        spare: int,
        hand_on: Ready | None,
        staged: bool | Buckets,
    ) -> None:
        """If it is `staged`, the last pass hands on parts of `out`: as they come, or by those buckets."""
        for (first, end), target, addends in self.workspace.passes(node, self._fits, out, spare):
            self._backend.write(self._cursor, np.array(self._schedule.filled_in_order(step, first), np.int64))
            for run, start in self._bound(end - first, state, target, addends, end == node[1] and staged):
                run()
                if hand_on and end == node[1]:
                    hand_on(start)

    def _plan(
        self, plan: Plan, cursor: Tensor, shards: int, state: Tensor, out: Tensor, addends: Vectors
    ) -> None:
        batch = Batch(cursor, shards, self._rows)
        plan_pass(plan, self._objective, self.train, state, batch, out, addends)

    def _bind(
        self, shards: int, state: Tensor, out: Tensor, addends: Vectors, staged: bool | Buckets
    ) -> list[tuple[Callable[[], None], int]]:
        plan = Plan(self.workspace.arena)
        self._plan(plan, self._cursor, shards, state, out, addends)
        parts: Iterable[tuple[Sequence[Launch], int]]
        if isinstance(staged, Buckets):
            parts = bucket_stages(plan.finish(), out, staged)
        else:
            parts = stages(plan.finish(), out) if staged else [(plan.finish(), 0)]
        return [(self._backend.bind(launches), start) for launches, start in parts]

    def _fits_one_pass(self, shards: int) -> bool:
        if shards == 1:
            return True
        if not self._fits((shards + 1) // 2):
            return False
        try:
            return self.pass_bytes(shards, self._rows) <= self._backend.pass_bytes
        except OutOfMemory:
            return False

    def pass_bytes(self, shards: int, rows: int) -> int:
        """This plan is only measured, so its vectors need no memory."""
        plan, sizes = Plan(self.workspace.arena), (self._model.parameters.size, self.workspace.width)
        weights, out = (Memory(self._backend.name, 0, 4 * size).tensor((size,)) for size in sizes)
        plan_pass(plan, self._objective, self.train, weights, Batch(self._cursor, shards, rows), out)
        return plan.size
