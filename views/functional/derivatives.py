"""Plan a model's value, gradients or forward-mode derivative for one batch of arrays from the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.basic.reductions import Reduce, reduce
from mesh.kernels.core.backend import Array, Backend, download
from mesh.kernels.core.jit import blocks
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.columns import Batch
from mesh.kernels.nn.cross_entropy import PARTIAL_ROWS, mean_of_rows
from mesh.program import Floats
from mesh.views.data.array_source import as_numbers
from mesh.views.data.inputs import check_ids, fit_shape
from mesh.views.engine.plan import Arena, Plan
from mesh.views.model.model import Model
from mesh.views.model.objective import Objective

Named = Mapping[str, Array]


class Mode(Enum):
    VALUE = auto()
    GRAD = auto()
    JVP = auto()


@dataclass(frozen=True)
class Derivatives:
    model: Model
    objective: Objective | None
    backend: Backend
    training: bool
    #: The noise key for dropout.
    noise: int

    def bind(
        self, mode: Mode, wrt: tuple[str, ...], examples: int
    ) -> Callable[[Named, Named], tuple[Floats, ...]]:
        """A function of the primals and the tangents, both by name."""
        model, objective, backend = self.model, self.objective, self.backend
        parameters = model.parameters
        plan, cursor = Plan(Arena(backend)), backend.upload(np.array([0, 0, examples, self.noise], np.int64))
        weights, weight_tangents = (backend.zeros((max(1, parameters.size),)) for _ in range(2))
        x, x_tangent = (backend.zeros((examples, *model.features.shape)) for _ in range(2))
        y = objective and backend.zeros((examples, objective.terms), objective.target_type)
        tape = model.tape(plan, weights, Batch(cursor, 1, examples), self.training, wrt)
        output = model.forward(tape, x)
        results, scale = [output.data], 1 / (examples * objective.terms) if objective else 1.0
        if objective and y:
            losses, gradient = objective.plan(tape, output.data, y)
            results = [plan.buffer()]
            plan.add(*mean_of_rows(losses, plan.buffer(blocks(losses.size, PARTIAL_ROWS)), results[0], scale))
        if mode is Mode.GRAD:
            found = {
                name: g if name == "x" else tape.by_shard(g) for name, g in tape.gradients(output, gradient)
            }
            results = [found[name] for name in wrt]
        if mode is Mode.JVP:
            given = {
                name: x_tangent if name == "x" else parameters.within(weight_tangents, name) for name in wrt
            }
            tangent = tape.tangent(output, given)
            results.append(plan.buffer() if objective else tangent)
            if objective:
                plan.add(reduce(Reduce.DOT, tangent, tangent.size, results[1], gradient, scale))
        results = list(map(plan.keep, results))
        run = plan.bind()

        def call(primals: Named, tangents: Named) -> tuple[Floats, ...]:
            self._fill(weights, x, primals, parameters.flatten(primals))
            if tangents:
                zeros = np.zeros(parameters.size, np.float32)
                self._fill(weight_tangents, x_tangent, tangents, parameters.flatten(tangents, zeros))
            if y:
                backend.write(y, self._targets(primals["y"], y))
            run()
            arrays = [download(backend, result) for result in results]
            if mode is not Mode.GRAD:
                return tuple(arrays)
            scaled = {name: array * np.float32(scale) for name, array in zip(wrt, arrays, strict=True)}
            return tuple(a if name == "x" else parameters.as_exported(name, a) for name, a in scaled.items())

        return call

    def _fill(self, weights: Tensor, x: Tensor, named: Named, flat: Floats) -> None:
        if flat.size:
            self.backend.write(weights, flat)
        if "x" in named:
            if named["x"].shape != x.shape:
                raise BadValue(f"the tangent of x has shape {named['x'].shape}, not {x.shape}")
            self.backend.write(x, fit_shape(as_numbers(named["x"], "x"), self.model.features, "x"))

    def _targets(self, given: Array, y: Tensor) -> Array:
        if given.size != y.size or given.shape[:1] != y.shape[:1]:
            raise BadValue(f"y has shape {given.shape}, but {y.shape[0]} examples of {y.shape[1]} are needed")
        targets = as_numbers(given, "y").reshape(y.shape)
        if y.dtype == np.int32:
            check_ids(targets, self.model.output_shape[-1], "y")
        return targets
