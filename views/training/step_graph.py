"""A lone peer's fast path: each step, from its batch to its update, is one bound call."""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from mesh.kernels.basic.batches import CURSOR_WORDS, next_order
from mesh.kernels.core.backend import Array
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.optimizers import SCALARS
from mesh.views.engine.plan import Plan
from mesh.views.training.gradients import GradientSource
from mesh.views.training.schedule import BatchSchedule
from mesh.views.training.updater import Updater

#: What the kernels of one step are told.
_ARGUMENTS = np.dtype([("cursor", np.int64, CURSOR_WORDS), ("scalars", np.float32, SCALARS)])


class StepGraph:
    """The arguments of a burst's steps are written ahead as a script, from which each call takes its own."""

    def __init__(self, source: GradientSource, updater: Updater) -> None:
        self._source, self._updater, self._backend = source, updater, source.workspace.backend
        self._arguments = self._backend.zeros((_ARGUMENTS.itemsize // 8,), np.int64)
        self._script = self._backend.zeros((1 + source.queue_depth * self._arguments.size,), np.int64)
        self._script_start = cache(lambda size: self._script.narrow(0, 0, size))
        self._bound, self._script_for = cache(self._bind), lru_cache(maxsize=1)(self._write_script)

    def prepare(self) -> None:
        """Compile now, so that no round's wait has to cover it."""
        self._bound(self._updater.state)

    def forget(self) -> None:
        """The number of shards has changed."""
        self._bound.cache_clear()

    def run(self, schedule: BatchSchedule, step: int, count: int, rate: float) -> bool:
        """Queue the steps for `Updater.commit`, or return False if the source cannot be part of a graph."""
        if not self._bound(self._updater.state):
            return False
        script = self._script_for(schedule, step, count, rate)
        self._backend.write(self._script_start(script.size), script)
        for _ in range(count):
            whole_step = self._bound(self._updater.state)
            assert whole_step
            self._updater.run(whole_step)
        # While the device works, write out the steps that are likely to come next.
        self._script_for(schedule, step + count, count, rate)
        return True

    def _bind(self, state: Tensor) -> Callable[[], None] | None:
        plan, arguments = Plan(self._source.workspace.arena), self._arguments
        plan.add(next_order(self._script, arguments))
        total = self._source.plan_total(plan, arguments.narrow(0, 0, CURSOR_WORDS), state)
        if total is None:
            return None
        scalars = arguments.narrow(0, CURSOR_WORDS, SCALARS // 2).view(np.float32)
        self._updater.plan(plan, (total,), scalars, state)
        return plan.bind()

    def _write_script(self, schedule: BatchSchedule, step: int, count: int, rate: float) -> Array:
        done, cursors = step - schedule.first_step, enumerate(map(schedule.at, range(step, step + count)))
        scalars, weight = self._updater.scalars, self._source.batch_weight
        steps = [(c, scalars(rate, done + slot, slot, c.examples, weight(c))) for slot, c in cursors]
        with np.errstate(over="ignore"):
            return np.concatenate([[0], np.array(steps, _ARGUMENTS).view(np.int64)])
