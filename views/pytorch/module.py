"""Build a job's torch.nn.Module, and run it with its loss."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from mesh.errors import BadValue
from mesh.kernels.common.counter import derive_key
from mesh.kernels.core.backend import Array
from mesh.program import Floats
from mesh.views.engine.parameters import INIT_STREAM
from mesh.views.inference.scores import Score, mean_scores
from mesh.views.model.model import frozen_names
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.examples import Batch, Loader, as_inputs, each_tensor
from mesh.views.pytorch.runtime import Runtime
from mesh.views.spec.features import Features
from mesh.views.spec.job import ModelSpec, names_function

_log = logging.getLogger("mesh")
# The examples that are run at once outside training.
_INFERENCE_ROWS = 256
_BY_ELEMENT: dict[str, Callable[..., torch.Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "bce": functional.binary_cross_entropy,
    "bce_with_logits": functional.binary_cross_entropy_with_logits,
}


class UserModule:
    def __init__(self, spec: ModelSpec, seed: int, code: Code, runtime: Runtime) -> None:
        self.code, self.runtime, self._loss_name = code, runtime, spec.loss
        self._own_loss = code.function(spec.loss) if names_function(spec.loss) else None
        build = code.function(spec.torch)
        runtime.seed(derive_key(seed, INIT_STREAM))
        with code.running(spec.torch):
            module = build()
            if not isinstance(module, torch.nn.Module):
                raise BadValue(f"{spec.torch} must return a torch.nn.Module, not {type(module).__name__}")
            self.module = module.to(runtime.device)
        # Parts that were put into evaluation mode stay there, unless the whole is.
        if not module.training:
            module.train()
        parameters = dict(module.named_parameters(remove_duplicate=False))
        for name in frozen_names(spec.freeze, list(parameters)):
            parameters[name].requires_grad_(False)

    def adopt(self, weights: Mapping[str, Array], strict: bool) -> None:
        with self.code.running("loading the weights"):
            named = {name: torch.tensor(value) for name, value in weights.items()}
            missing, unknown = self.module.load_state_dict(named, strict)
        if len(unknown) == len(named):
            raise BadValue(f"model.weights has none of the model's names, only {sorted(named)[:8]}")
        for name in missing:
            _log.warning("model.weights has no %r, so it starts afresh", name)

    def export(self) -> dict[str, Array]:
        """A copy of the `state_dict`. NumPy has no bfloat16, so narrow floats become float32."""
        tensors = {k: v.cpu() for k, v in self.module.state_dict().items() if isinstance(v, torch.Tensor)}
        narrow = {k: v.float() for k, v in tensors.items() if v.is_floating_point() and v.itemsize < 4}
        return {name: value.numpy().copy() for name, value in (tensors | narrow).items()}

    def score(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The mean loss, and for cross_entropy, whether each guess was right."""
        x, y = each_tensor(batch, lambda tensor: tensor.to(self.runtime.device))
        outputs = self._forward(x)
        if self._own_loss:
            loss = self._own_loss(outputs, y)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise BadValue(
                    f"{self._loss_name} must return one number as a tensor: the examples' mean loss"
                )
            return loss.reshape(()), None
        if not isinstance(outputs, torch.Tensor) or not isinstance(y, torch.Tensor):
            raise BadValue(f"{self._loss_name} needs a tensor as output and as target; or name your own loss")
        is_classes = self._loss_name == "cross_entropy"
        if is_classes and outputs.dim() == y.dim() == 2 and not y.is_floating_point():
            y = y[:, -1]
        if (outputs.shape[:-1] != y.shape) if is_classes else (outputs.numel() != y.numel()):
            raise BadValue(
                f"the model gives shape {tuple(outputs.shape)}, but the targets have {tuple(y.shape)}"
            )
        if not is_classes:
            return _BY_ELEMENT[self._loss_name](outputs, y.to(outputs.dtype).reshape(outputs.shape)), None
        logits, labels = outputs.flatten(0, -2), y.flatten().long()
        hits = None if torch.is_grad_enabled() else logits.argmax(1) == labels
        return functional.cross_entropy(logits, labels), hits

    def predict(self, inputs: Array, features: Features) -> Floats:
        if features.inputs == "compound":
            raise BadValue(
                "this model takes several inputs; load its weights with load_state_dict to predict"
            )
        chunks = []
        with self.evaluating("predicting"):
            for start in range(0, len(inputs), _INFERENCE_ROWS):
                x = as_inputs(inputs[start : start + _INFERENCE_ROWS], features).to(self.runtime.device)
                if not isinstance(outputs := self._forward(x), torch.Tensor):
                    raise BadValue("this model's output is no tensor; load its weights with load_state_dict")
                chunks.append(outputs.float().reshape(len(x), -1).cpu().numpy())
        return np.concatenate(chunks)

    def evaluate(self, test: Loader) -> dict[str, float]:
        scores = []
        with self.evaluating("the evaluation"):
            for start in range(0, test.count, _INFERENCE_ROWS):
                indices = np.arange(start, min(start + _INFERENCE_ROWS, test.count))
                loss, hits = self.score(test.fetch(indices))
                right, guesses = (0, 0) if hits is None else (int(hits.sum()), hits.numel())
                scores.append(Score(float(loss) * len(indices), right, guesses))
        return mean_scores(scores, test.count)

    @contextmanager
    def evaluating(self, what: str) -> Iterator[None]:
        modes = {part: part.training for part in self.module.modules()}
        self.runtime.seed(0)
        try:
            with self.code.running(what), torch.no_grad():
                self.module.eval()
                yield
        finally:
            for part, mode in modes.items():
                part.training = mode

    def _forward(self, x: Any) -> Any:
        return self.module(**x) if isinstance(x, dict) else self.module(*x if isinstance(x, list) else [x])
