"""The gradient source of the built-in optimisers: PyTorch computes each shard, and our kernels add them."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch

from mesh.kernels.core.backend import Backend
from mesh.kernels.core.tensor import Tensor
from mesh.program import Floats, Ready
from mesh.tree import Span
from mesh.views.carrier.reduction import Outflow
from mesh.views.engine.plan import Plan
from mesh.views.pytorch.job.loaded import LoadedJob
from mesh.views.pytorch.job.tensors import ModuleTensors
from mesh.views.pytorch.losses import ShardLoss
from mesh.views.pytorch.overlap import Habits, LastPass
from mesh.views.pytorch.tensors import copy_all
from mesh.views.training.gradients import Workspace
from mesh.views.training.schedule import BatchSchedule, Cursor


class TorchGradients:
    """Each shard starts from the state, with its own seed."""

    terms = queue_depth = 1

    def __init__(self, loaded: LoadedJob, backend: Backend) -> None:
        self._loaded, self._feed, self.epoch_examples = loaded, loaded.feed, loaded.data.train.count
        first = np.arange(min(self.epoch_examples, self._feed.schedule.rows))

        def try_training() -> None:
            with loaded.code.running("a trial step"):
                self._forward(self._feed.fetch(first, 0), len(first)).backward()

        self._tensors = tensors = ModuleTensors(
            loaded.user, loaded.job.optimizer.no_decay, loaded.written, try_training
        )
        self.workspace = Workspace(backend, tensors.layout, is_weighted=True)
        self._views = cache(lambda vector: (flat := _view(vector, backend), tensors.split(flat)))
        self._habits = Habits(tensors.trained)

    def reset(self, schedule: BatchSchedule) -> Floats:
        had_one_shard = self._feed.schedule.shards == 1
        self._feed.reset(schedule.shards, schedule.first_step)
        if had_one_shard and schedule.shards > 1:
            self._loaded.require_additive()
        return self._tensors.initial

    def prepare(self, state: Tensor) -> None:
        """The job was tried when it was loaded."""

    def fingerprint(self) -> dict[str, str]:
        return self._loaded.fingerprint(self._tensors.digest)

    def compute(self, step: int, node: Span, state: Tensor, out: Floats, ready: Ready | None) -> None:
        self.workspace.backend.read(self._reduce(step, node, state, self.workspace.vector(0), 1), out)

    def compute_on_device(
        self, step: int, node: Span, state: Tensor, out: Tensor, outflow: Outflow | None
    ) -> None:
        self._reduce(step, node, state, out, 0, LastPass(self._habits, outflow) if outflow else None)

    def total(self, step: int, state: Tensor) -> Tensor:
        return self._reduce(step, (0, self._feed.schedule.shards), state, self.workspace.vector(0), 1)

    def plan_total(self, plan: Plan, cursor: Tensor, state: Tensor) -> None:
        """PyTorch launches its own kernels."""

    def batch_weight(self, cursor: Cursor) -> None:
        """It travels with the gradients."""

    def check(self) -> None:
        self._tensors.check_constants()

    def assign(self, state: Tensor, with_weights: bool = True) -> None:
        """Copy the state's statistics, and its weights, into the module."""
        self._tensors.assign(self._views(state)[1], with_weights)

    def _reduce(
        self, step: int, node: Span, state: Tensor, out: Tensor, spare: int, last: LastPass | None = None
    ) -> Tensor:
        """It uses the workspace's vectors from `spare` on. `last` runs the last shard's backward pass."""
        with self._loaded.code.running(f"step {step}"):
            for (shard, _), target, addends in self.workspace.passes(
                node, lambda shards: shards == 1, out, spare
            ):
                self.assign(state, with_weights=shard == node[0])
                own = self.workspace.vector(-1) if addends else target
                if last and shard == node[1] - 1:
                    last.sums += [self._views(vector)[0] for vector in (*addends, own)]
                    self._shard(step, shard, own, last)
                    last.finish()
                    break
                self._shard(step, shard, own)
                # The CPU adds quickest onto its first operand, and the operands' order changes no bits.
                for addend in reversed(addends[1:]):
                    self.workspace.addition(own, addend, own)()
                if addends:
                    self.workspace.addition(target, own, target)()
        return out

    def _shard(self, step: int, shard: int, out: Tensor, last: LastPass | None = None) -> None:
        (flat, views), (batch, examples) = self._views(out), self._feed.take(step, shard)
        if not examples:
            flat.zero_()
            return
        loss, trained = self._forward(batch, examples), self._tensors.trained

        def place(which: slice, counts: bool = True) -> None:
            gradients = [
                p.grad.to_dense() if counts and p.grad is not None else torch.zeros_like(p)
                for p in trained[which]
            ]
            copy_all(views[: len(trained)][which], gradients)

        total, count = last.backward(loss, 1.0, place) if last else loss.backward()
        for which in last.rest if last else [slice(None)]:
            place(which, bool(count))
        copy_all(
            views[len(trained) :], [tensor.detach().float() * examples for tensor in self._tensors.moving]
        )
        flat[-2:] = torch.tensor([total, count])

    def _forward(self, batch: object, examples: int) -> ShardLoss:
        for parameter in self._loaded.parameters.values():
            parameter.grad = None
        return ShardLoss.of(self._loaded.loss(batch), examples)


def _view(vector: Tensor, backend: Backend) -> torch.Tensor:
    """A backend's vector of floats, as PyTorch's. The caller keeps it alive."""
    interface = {"shape": vector.shape, "typestr": "<f4", "data": (vector.address, False), "version": 3}
    if backend.name == "cuda":
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface)))
