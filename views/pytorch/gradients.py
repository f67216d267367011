"""The gradient source for `model.torch`: PyTorch computes one shard at a time, and our kernels add them."""

from functools import cache, lru_cache

import numpy as np
import torch

from mesh.errors import BadValue
from mesh.kernels.common.counter import shuffled_range
from mesh.kernels.core.backend import Array
from mesh.kernels.core.tensor import Tensor
from mesh.program import Floats, Ready
from mesh.tree import Span
from mesh.views.engine.plan import Plan
from mesh.views.pytorch.examples import FromDataset, TorchData, raw_bytes
from mesh.views.pytorch.module import UserModule
from mesh.views.pytorch.tensors import ModuleTensors
from mesh.views.spec.fingerprint import pytorch_fingerprint
from mesh.views.spec.job import Job
from mesh.views.training.gradients import Workspace
from mesh.views.training.schedule import BatchSchedule, Cursor

_SHUFFLED_AT_ONCE = 1 << 14
_shuffled_range = lru_cache(maxsize=4)(shuffled_range)


class TorchGradients:
    """Each shard starts from the state, with its own seed."""

    terms = queue_depth = 1
    _schedule: BatchSchedule

    def __init__(self, job: Job, user: UserModule, data: TorchData) -> None:
        self._job, self._user, self._data, self.epoch_examples = job, user, data, data.train.count
        first = np.arange(min(data.train.count, -(-job.batch // job.shards)))
        self._tensors = tensors = ModuleTensors(user.module, lambda: self._backward(first, 0, "a trial step"))
        self.workspace = Workspace(user.runtime.backend, tensors.layout)
        self._views = cache(lambda vector: (flat := user.runtime.view(vector), tensors.split(flat)))

    def reset(self, schedule: BatchSchedule) -> Floats:
        self._schedule = schedule
        return self._tensors.initial

    def prepare(self, state: Tensor) -> None:
        """Meet now, and not hours into a run, an epoch's short last batch and gradients that do not repeat.

        The test set's first examples are tried too.
        """
        flat, _ = self._views(self._reduce(0, (0, 1), state))
        expected = raw_bytes(flat)
        for step in ((self.epoch_examples - 1) // self._job.batch, 0):
            self._reduce(step, (0, 1), state)
        if raw_bytes(flat) != expected:
            raise BadValue(
                "the same step gives other gradients the second time. The model or the data set keeps state "
                "outside parameters and buffers, or draws from a generator of its own"
            )
        if test := self._data.test:
            with self._user.evaluating("the evaluation"):
                self._user.score(test.fetch(np.arange(min(test.count, 2))))

    def fingerprint(self) -> dict[str, str]:
        code, runtime, data = self._user.code, self._user.runtime, self._data
        # Reading every example may import more files, which stored runs do not list.
        settings, sources, content = runtime.fingerprint, code.digests(), ""
        if isinstance(data.train, FromDataset):
            runtime.seed(self._job.seed)
            with code.running("loading the data set"):
                content = data.train.content_digest()
        return pytorch_fingerprint(self._job, settings, sources, data.digest, self._tensors.digest, content)

    def compute(self, step: int, node: Span, state: Tensor, out: Floats, ready: Ready | None) -> None:
        self.workspace.backend.read(self._reduce(step, node, state), out)

    def total(self, step: int, state: Tensor) -> Tensor:
        return self._reduce(step, (0, self._schedule.shards), state)

    def plan_total(self, plan: Plan, cursor: Tensor, state: Tensor) -> None:
        """PyTorch launches its own kernels."""

    def check(self) -> None:
        self._tensors.check_constants()

    def assign(self, state: Tensor) -> None:
        """Copy the state's weights and statistics into the module."""
        self._tensors.assign(self._views(state)[1])

    def _reduce(self, step: int, node: Span, state: Tensor) -> Tensor:
        out: Tensor = self.workspace.vector(0)
        for (shard, _), target, addends in self.workspace.passes(node, lambda shards: shards == 1, out, 1):
            self._shard(step, self._schedule.divided_evenly(step, shard), state, target)
            for addend in reversed(addends):
                # The CPU adds quickest onto its first operand, and the operands' order changes no bits.
                self.workspace.addition(target, addend, target)()
        return out

    def _shard(self, step: int, cursor: Cursor, state: Tensor, out: Tensor) -> None:
        flat, views = self._views(out)
        if not cursor.examples:
            flat.zero_()
            return
        self.assign(state)
        what = f"step {step}, with {cursor.examples} examples,"
        loss = self._backward(self._indices(cursor), cursor.noise_key, what)
        with torch.no_grad():
            trained, moving = self._tensors.trained, self._tensors.moving
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
            torch._foreach_copy_(views, gradients + [t.float() * cursor.examples for t in moving])
            flat[-1] = loss

    def _indices(self, cursor: Cursor) -> Array:
        key, first, end = cursor.shuffle_key, cursor.start, cursor.start + cursor.examples
        size, count = _SHUFFLED_AT_ONCE, self.epoch_examples
        return np.concatenate(
            [
                _shuffled_range(key, at, min(at + size, count), count)[max(first - at, 0) : end - at]
                for at in range(first - first % size, end, size)
            ]
        )

    def _backward(self, indices: Array, seed: int, what: str) -> torch.Tensor:
        """Leave the gradients of the examples' summed loss in the parameters, and return that sum."""
        self._user.runtime.seed(seed)
        with self._user.code.running(what):
            self._user.module.zero_grad()
            total = self._user.score(self._data.train.fetch(indices))[0] * len(indices)
            torch.autograd.backward(total)
        return total
