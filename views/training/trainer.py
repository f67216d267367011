"""The program of every job file: a batch schedule, a gradient source and an updater."""

import time
from collections.abc import Iterable, Sequence

import numpy as np

from mesh.kernels.core.backend import download
from mesh.kernels.core.tensor import Tensor
from mesh.page import LOSS_RING, ViewPage
from mesh.program import Floats, Piece, Ready, Validating, reduce_on_host
from mesh.tree import Span
from mesh.views.carrier.reduction import Outflow
from mesh.views.spec.job import Job
from mesh.views.spec.workload import Serving
from mesh.views.training.freezer import Freezer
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
    validator: Validating | None = None

    def __init__(self, job: Job, source: GradientSource, updater: Updater, serving: Serving | None) -> None:
        self.job = job.in_steps(source.epoch_examples)
        self.source, self._updater, self.serving = source, updater, serving
        self.backend, self.width, self.page = source.workspace.backend, source.workspace.width, ViewPage()
        self.initial_rate, self.burst = job.optimizer.lr, 1
        self.default_shards, self.default_steps = job.shards, self.job.steps
        self.length = self.job.steps if job.epochs else None
        self.schedule = BatchSchedule(
            job.seed, job.batch, source.epoch_examples, job.shards, 0, job.drop_last
        )
        self._graph, self._freezer = StepGraph(source, updater), Freezer(self.backend)
        self.state_bytes, self._has_stepped = 4 * updater.state.size, False
        self.reset(job.shards, 0)
        # The source comes first, so that the updater finds an arena that is large enough.
        source.prepare(updater.state)
        updater.prepare(source.workspace)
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
        weight = None
        if self.source.workspace.is_weighted:
            self.reduce(nodes, [part[-1:] for part in parts], weight := np.empty(1, np.float32))
        self._update(step, 0, self.source.workspace.reduce(nodes, parts), weight)
        return self._commit(step, 1) == 1

    def compute_on_device(self, step: int, node: Span, out: Tensor, outflow: Outflow | None) -> None:
        self.source.compute_on_device(step, node, self._updater.state, out, outflow)

    def apply_on_device(self, step: int, total: Tensor) -> bool:
        self._update_from(step, 0, total)
        return self._commit(step, 1) == 1

    def run_alone(self, step: int, count: int) -> int:
        started_s = time.monotonic()
        if not self._graph.run(self.schedule, step, count, self.page.lr):
            for slot in range(count):
                self._update_from(step + slot, slot, self.source.total(step + slot, self._updater.state))
        done = self._commit(step, count)
        burst_s = (time.monotonic() - started_s) / count * self.burst
        if burst_s > 2 * _BURST_S:
            self.burst = max(self.burst // 2, 1)
        elif burst_s < _BURST_S / 2:
            self.burst = min(2 * self.burst, self.source.queue_depth)
        return done

    def save(self) -> list[Piece]:
        self.source.check()
        return [self._updater.save()]

    def checksum(self) -> bytes:
        self.source.check()
        return self._freezer.checksum(self._updater.state)

    def freeze(self) -> Iterable[Piece] | None:
        """Not before the first step, which has yet to allocate what it needs."""
        return self._freezer.freeze(self._updater.state) if self._has_stepped else None

    def load(self, state: memoryview) -> None:
        self._updater.load(state)

    def _update_from(self, step: int, slot: int, total: Tensor) -> None:
        weight = None
        if self.source.workspace.is_weighted:
            weight = download(self.backend, total.narrow(0, self.width - 1, 1))
        self._update(step, slot, (total,), weight)

    def _update(self, step: int, slot: int, gradients: Vectors, weight: Floats | None) -> None:
        done, cursor = step - self.schedule.first_step, self.schedule.at(step)
        count = self.source.batch_weight(cursor) if weight is None else float(weight[0])
        scalars = self._updater.scalars(self.page.lr, done, slot, cursor.examples, count)
        self._updater.apply(gradients, scalars)

    def _commit(self, step: int, count: int) -> int:
        losses, self._has_stepped = self._updater.commit(count), True
        for slot in range(len(losses)):
            self.page.losses[(step + slot) % LOSS_RING] = losses[slot]
        return len(losses)
