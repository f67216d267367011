"""The program of every job file: a batch schedule, a gradient source and an updater."""

import time
from collections.abc import Sequence

from mesh.page import LOSS_RING, ViewPage
from mesh.program import Floats, Ready, reduce_on_host
from mesh.tree import Span
from mesh.views.spec.job import Job
from mesh.views.spec.workload import Serving
from mesh.views.training.gradients import GradientSource, Vectors
from mesh.views.training.schedule import BatchSchedule
from mesh.views.training.step_graph import StepGraph
from mesh.views.training.updater import Updater

# A device idles between two bursts of steps, and a peer is deaf during one.
_BURST_S = 0.04


class Trainer:
    """In a step, the source computes the gradients of the schedule's batch, and the updater applies them."""

    reduce = staticmethod(reduce_on_host)
    fused_loop = None

    def __init__(self, job: Job, source: GradientSource, updater: Updater, serving: Serving | None) -> None:
        self.job, self.source, self._updater, self.serving = job, source, updater, serving
        self.backend, self.width, self.page = source.workspace.backend, source.workspace.width, ViewPage()
        self.initial_rate, self.burst = job.optimizer.lr, 1
        self.default_shards, self.default_steps = job.shards, job.steps
        self.schedule = BatchSchedule(job.seed, job.batch, source.epoch_examples, job.shards, 0)
        self._graph = StepGraph(source, updater)
        self.reset(job.shards, 0)
        source.prepare(updater.state)
        self._graph.prepare()
        self.fingerprint = source.fingerprint()

    def reset(self, shards: int, first_step: int) -> None:
        if shards != self.schedule.shards:
            self._graph.forget()
        self.schedule = self.schedule._replace(shards=shards, first_step=first_step)
        self.page.set_batch(self.job.batch)
        self._updater.reset(self.source.reset(self.schedule))

    def compute(self, step: int, node: Span, out: Floats, ready: Ready | None = None) -> None:
        self.source.compute(step, node, self._updater.state, out, ready)

    def apply(self, step: int, nodes: tuple[Span, ...], parts: Sequence[Floats]) -> bool:
        self._update(step, 0, self.source.workspace.reduce(nodes, parts))
        return self._commit(step, 1) == 1

    def run_alone(self, step: int, count: int) -> int:
        started_s = time.monotonic()
        if not self._graph.run(self.schedule, step, count, self.page.lr):
            for slot in range(count):
                self._update(step + slot, slot, (self.source.total(step + slot, self._updater.state),))
        done = self._commit(step, count)
        burst_s = (time.monotonic() - started_s) / count * self.burst
        if burst_s > 2 * _BURST_S:
            self.burst = max(self.burst // 2, 1)
        elif burst_s < _BURST_S / 2:
            self.burst = min(2 * self.burst, self.source.queue_depth)
        return done

    def save(self) -> memoryview:
        self.source.check()
        return self._updater.save()

    def load(self, state: memoryview) -> None:
        self._updater.load(state)

    def _update(self, step: int, slot: int, gradients: Vectors) -> None:
        done, examples = step - self.schedule.first_step, self.schedule.at(step).examples
        self._updater.apply(gradients, self._updater.scalars(self.page.lr, done, slot, examples))

    def _commit(self, step: int, count: int) -> int:
        losses = self._updater.commit(count)
        for slot in range(len(losses)):
            self.page.losses[(step + slot) % LOSS_RING] = losses[slot]
        return len(losses)
