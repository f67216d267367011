"""Build a job's torch.nn.Module, and run it outside training."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from mesh.errors import BadValue
from mesh.kernels.common.counter import derive_key
from mesh.kernels.core.backend import Array
from mesh.program import Floats
from mesh.views.engine.parameters import INIT_STREAM, names_under
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.job.examples import as_inputs
from mesh.views.pytorch.losses import evaluating
from mesh.views.pytorch.nested import named_tensors, to_device
from mesh.views.pytorch.runtime import Runtime
from mesh.views.pytorch.tensors import modules_of
from mesh.views.pytorch.weights import to_array
from mesh.views.spec.features import Features, flat_outputs
from mesh.views.spec.job import ModelSpec, names_function

T = TypeVar("T")

#: The examples that are run at once outside training.
INFERENCE_ROWS = 256
LOSS_PREFIX = "loss."


class UserModule:
    def __init__(
        self, spec: ModelSpec, seed: int, code: Code, runtime: Runtime, corrects: bool = True
    ) -> None:
        """Without `corrects`, the state has the tensors that it had in the first release."""
        self.code, self.runtime, self._needs_gradients = code, runtime, False
        runtime.seed(derive_key(seed, INIT_STREAM))
        self.own_loss = code.function(spec.loss) if names_function(spec.loss) else None
        build = code.function(spec.torch)
        runtime.seed(derive_key(seed, INIT_STREAM))
        with code.running(spec.torch):
            module = build()
            if not isinstance(module, nn.Module):
                raise BadValue(f"{spec.torch} must return a torch.nn.Module, not {type(module).__name__}")
            self.module = module.to(runtime.device)
        #: What is saved, by the start of its names.
        self.models = {"": module}
        #: What the first release got wrong about this job, in words.
        self.corrections: list[str] = []
        self.modules = modules_of(self.models)
        if isinstance(self.own_loss, nn.Module):
            self.modules |= modules_of({LOSS_PREFIX: self.own_loss.to(runtime.device)})
            if corrects and any(parameter.requires_grad for parameter in self.own_loss.parameters()):
                self.models[LOSS_PREFIX] = self.own_loss
                self.corrections.append("the loss's own parameters did not train")
        # Parts that were put into evaluation mode stay there, unless the whole is.
        if not module.training:
            module.train()
        self._freeze(spec.freeze, corrects)

    def named(self, tensors: Callable[[nn.Module], Iterable[tuple[str, Any]]]) -> dict[str, torch.Tensor]:
        """The models' tensors of one kind, such as `nn.Module.named_parameters`. A tied one is there once."""
        found = {prefix + name: t for prefix, model in self.models.items() for name, t in tensors(model)}
        first = {id(tensor): name for name, tensor in reversed(found.items())}
        return {name: tensor for name, tensor in found.items() if first[id(tensor)] == name}

    def home_of(self, name: str) -> tuple[nn.Module, str]:
        prefix = max((prefix for prefix in self.models if name.startswith(prefix)), key=len)
        owner, _, own_name = name.removeprefix(prefix).rpartition(".")
        return self.models[prefix].get_submodule(owner), own_name

    def export(self) -> dict[str, Array]:
        """A copy of the `state_dict`, in which narrow floats have become float32."""
        return {
            prefix + name: to_array(
                value.float() if value.is_floating_point() and value.itemsize < 4 else value
            )
            for prefix, model in self.models.items()
            for name, value in model.state_dict().items()
            if isinstance(value, torch.Tensor)
        }

    def forward(self, x: Any) -> Any:
        return (
            self.module(**x)
            if isinstance(x, Mapping)
            else self.module(*x if type(x) in (list, tuple) else [x])
        )

    def predict(self, inputs: Array, features: Features) -> Floats:
        if features.inputs == "compound":
            raise BadValue(
                "this model takes several inputs; give `mesh predict DIR` an .npz file that has them all"
            )
        starts = range(0, len(inputs), INFERENCE_ROWS)
        batches = (as_inputs(inputs[start : start + INFERENCE_ROWS], features) for start in starts)
        return flat_outputs(self.outputs(batches), features)

    def outputs(self, batches: Iterable[Any]) -> dict[str, Floats]:
        """Each of the model's outputs that has a row for every example, by name."""

        def run(x: Any) -> dict[str, Floats]:
            rows = next((len(tensor) for _, tensor in named_tensors(x) if tensor.dim()), None)
            outputs = self.forward(to_device(x, self.runtime.device))
            if isinstance(outputs, torch.Tensor):
                return {"outputs": to_array(outputs.float().reshape(rows or len(outputs), -1))}
            found = {
                name: to_array(t.float()) for name, t in named_tensors(outputs) if t.shape[:1] == (rows,)
            }
            if not found:
                raise BadValue("none of this model's outputs is a tensor with a row for each example")
            return found

        chunks = self.infer("predicting", run, batches)
        if odd := next((name for name in chunks[0] if len({c[name].shape[1:] for c in chunks}) > 1), None):
            raise BadValue(f"the shape of {odd} differs between batches; pad all examples to one length")
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def infer(self, what: str, run: Callable[[Any], T], batches: Iterable[Any]) -> list[T]:
        """In evaluation mode, and without gradients unless the model turns out to take some itself."""

        def attempt(batch: Any) -> T:
            try:
                with torch.set_grad_enabled(self._needs_gradients):
                    return run(batch)
            except RuntimeError as error:
                if self._needs_gradients or "does not require grad" not in str(error):
                    raise
            self._needs_gradients = True
            return attempt(batch)

        self.runtime.seed(0)
        with self.code.running(what), evaluating(self.module):
            return [attempt(batch) for batch in batches]

    def _freeze(self, entries: tuple[str, ...], corrects: bool) -> None:
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        buffers = [name for name, _ in self.module.named_buffers(remove_duplicate=False)]
        for name in sorted(names_under(entries, [*parameters, *buffers], "model.freeze")):
            owner, _, own_name = name.rpartition(".")
            if name in parameters:
                parameters[name].requires_grad_(False)
            elif (
                corrects
                and own_name == "running_mean"
                and (norm := self.module.get_submodule(owner)).training
            ):
                norm.eval()
                self.corrections.append("the statistics of frozen norms went on changing")
