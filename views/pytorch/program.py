"""The program for `model.torch`: PyTorch computes each shard's gradients, and our kernels do the rest."""

import math
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch

from mesh.errors import BadValue
from mesh.kernels import NUMERICS_VERSION
from mesh.kernels.common.counter import draw_once, shuffled_range
from mesh.kernels.core.backend import Array, Backend
from mesh.kernels.core.tensor import Tensor
from mesh.program import Floats, Ready
from mesh.tree import Span, children, share
from mesh.views.data.datasets import load_data
from mesh.views.inference.saved import read_weights
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.examples import FromDataset, FromFiles, Source, raw_bytes
from mesh.views.pytorch.module import INFERENCE_ROWS, UserModule
from mesh.views.pytorch.runtime import Runtime
from mesh.views.pytorch.tensors import ModuleTensors
from mesh.views.spec.card import CARD_VERSION, Card
from mesh.views.spec.features import Features
from mesh.views.spec.fingerprint import EXAMPLES_KEY
from mesh.views.spec.job import Job, names_function
from mesh.views.training.trainer import Trainer

_SHUFFLED_AT_ONCE = 1 << 14
_shuffled_range = lru_cache(maxsize=4)(shuffled_range)


class TorchProgram(Trainer):
    """A batch is divided evenly among as few shards as hold it. Each has the state and its own seed."""

    def __init__(self, job: Job, folder: Path, backend: Backend, threads: int) -> None:
        self._code, self._runtime = code, runtime = Code(folder), Runtime(backend, threads)
        self._user = user = UserModule(job.model, job.seed, code, runtime)
        if job.model.weights:
            user.adopt(read_weights(folder / Path(job.model.weights).expanduser()), strict=False)
        features, self._train, self._test, fingerprint = self._open_data(job, folder)
        self.serving = self
        self.card = Card(CARD_VERSION, NUMERICS_VERSION, job.model, features)
        first = np.arange(min(self._train.count, -(-job.batch // job.shards)))
        self._tensors = tensors = ModuleTensors(user.module, lambda: self._backward(first, 0, "a trial step"))
        super().__init__(job, backend, tensors.layout, self._train.count, terms=1)
        self._views = cache(lambda vector: (flat := runtime.view(vector), tensors.split(flat)))
        self.reset(job.shards, 0)
        self._rehearse()
        self.fingerprint = (
            self._job_facts("a PyTorch model") | runtime.fingerprint | {"model.torch": job.model.torch}
        )
        self.fingerprint |= code.fingerprint() | {
            "data": fingerprint,
            "the initial weights": tensors.fingerprint,
        }
        if isinstance(self._train, FromDataset):
            runtime.seed(job.seed)
            with code.running("loading the data set"):
                self.fingerprint[EXAMPLES_KEY] = self._train.content()
        if job.model.freeze:
            self.fingerprint["model.freeze"] = str(sorted(job.model.freeze))

    def compute(self, step: int, node: Span, out: Floats, ready: Ready | None = None) -> None:
        self.backend.read(self._gradients(step, node, 0), out)

    def save(self) -> memoryview:
        self._tensors.check_constants()
        return super().save()

    def predict(self, inputs: Floats) -> Floats:
        self._take_state()
        return self._user.predict(inputs, self.card.features)

    def evaluate(self) -> dict[str, float]:
        if not self._test:
            return {}
        self._take_state()
        count, losses, right, guesses = self._test.count, [], 0, 0
        with self._user.evaluating("the evaluation"):
            for start in range(0, count, INFERENCE_ROWS):
                indices = np.arange(start, min(start + INFERENCE_ROWS, count))
                loss, hits = self._user.score(self._test.fetch(indices))
                losses.append(float(loss) * len(indices))
                if hits is not None:
                    right, guesses = right + int(hits.sum()), guesses + hits.numel()
        return {"test_loss": math.fsum(losses) / count} | (
            {"test_accuracy": right / guesses} if guesses else {}
        )

    def weights(self) -> dict[str, Floats]:
        self._take_state()
        return self._user.export()

    def _open_data(self, job: Job, folder: Path) -> tuple[Features, Source, Source | None, str]:
        if not names_function(job.data.train):
            data = load_data(job.data, folder, job.is_classifier)
            test = FromFiles(data.test, data.features, each_once=True) if data.test else None
            return data.features, FromFiles(data.train, data.features, False), test, data.fingerprint()

        def dataset(reference: str, key: str) -> FromDataset:
            make = self._code.function(reference)
            self._runtime.seed(job.seed)
            return FromDataset(make(), key)

        with self._code.running("loading the data set"):
            held_out = dataset(job.data.test, "data.test") if job.data.test else None
            train = dataset(job.data.train, "data.train")
            return train.features(job.is_classifier), train, held_out, train.fingerprint()

    def _rehearse(self) -> None:
        """Meet now, and not hours into a run, an epoch's short last batch and gradients that do not repeat.

        The test set's first examples are tried too.
        """
        first, (flat, _) = (0, 1), self._views(self._gradients(0, (0, 1), 0))
        expected = raw_bytes(flat)
        self._gradients((self._examples - 1) // self.job.batch, first, 0)
        self._gradients(0, first, 0)
        if raw_bytes(flat) != expected:
            raise BadValue(
                "the same step gives other gradients the second time. The model or the data set keeps state "
                "outside parameters and buffers, or draws from a generator of its own"
            )
        if self._test:
            with self._user.evaluating("the evaluation"):
                self._user.score(self._test.fetch(np.arange(min(self._test.count, 2))))

    def _initial(self) -> Floats:
        return self._tensors.initial

    def _total(self, step: int) -> Tensor:
        return self._gradients(step, (0, self._shards), 0)

    def _take_state(self) -> None:
        self._tensors.assign(self._views(self._states[self._current])[1])

    def _gradients(self, step: int, node: Span, spare: int) -> Tensor:
        """Leave a subtree's gradients in vector number `spare`, using those after it too."""
        out: Tensor = self._vector(spare)
        if node[1] - node[0] == 1:
            self._shard_gradients(step, node[0], *self._views(out))
        else:
            left, right = children(node)
            self._gradients(step, left, spare)
            self._addition(out, self._gradients(step, right, spare + 1), out)()
        return out

    def _shard_gradients(self, step: int, shard: int, flat: torch.Tensor, views: list[torch.Tensor]) -> None:
        key, start, count, noise = self._batch(step)
        filled = -(-count // self._rows)
        if shard >= filled:
            flat.zero_()
            return
        first, end = share(count, filled, shard)
        self._take_state()
        indices = self._indices(key, start + first, start + end)
        loss = self._backward(indices, draw_once(noise, shard), f"step {step}, with {end - first} examples,")
        with torch.no_grad():
            trained = self._tensors.trained
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
            torch._foreach_copy_(views, gradients + [t.float() * len(indices) for t in self._tensors.moving])
            flat[-1] = loss

    def _indices(self, key: int, first: int, end: int) -> Array:
        size, count = _SHUFFLED_AT_ONCE, self._examples
        return np.concatenate(
            [
                _shuffled_range(key, at, min(at + size, count), count)[max(first - at, 0) : end - at]
                for at in range(first - first % size, end, size)
            ]
        )

    def _backward(self, indices: Array, seed: int, what: str) -> torch.Tensor:
        """Leave the gradients of the examples' summed loss in the parameters, and return that sum."""
        self._runtime.seed(seed)
        with self._code.running(what):
            self._user.module.zero_grad()
            total = self._user.score(self._train.fetch(indices))[0] * len(indices)
            torch.autograd.backward(total)
        return total
