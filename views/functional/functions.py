"""A model as a function of named parameters, with grad, jvp and vmap."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mesh.errors import BadValue
from mesh.kernels.common.counter import derive_key, draw_once
from mesh.kernels.core.backend import Array
from mesh.kernels.devices import open_backend
from mesh.program import Floats
from mesh.schema import choose, parse
from mesh.views.engine.layout import Key, Layout
from mesh.views.engine.parameters import NOISE_STREAM
from mesh.views.functional.derivatives import Derivatives, Mode
from mesh.views.model.model import Model
from mesh.views.model.objective import Objective
from mesh.views.spec.features import Features
from mesh.views.spec.job import PRECISIONS, ModelSpec

Wrt = Iterable[Key] | str


class Function:
    """Takes arrays in its layout's order, and returns an array or a tuple of them."""

    def __init__(self, layout: Layout, call: Callable[[Sequence[Array]], Any]) -> None:
        self.layout, self._call = layout, call

    def __call__(self, *arguments: ArrayLike) -> Any:
        if len(arguments) != self.layout.count:
            raise BadValue(f"the function takes {self.layout.count} arguments, not {len(arguments)}")
        return self._call([np.asarray(argument) for argument in arguments])

    def initial(self) -> dict[str, Floats]:
        """The initial weights by name, in the layout's order and in PyTorch's shapes."""
        raise BadValue("only a function that `define` returned has initial weights")

    def grad(self, wrt: Wrt | None = None) -> "Function":
        """Returns the mean loss's gradient for each of `wrt`: by default, each parameter that trains."""
        raise BadValue("grad needs a function that `define` returned; apply vmap after it")

    def jvp(self, wrt: Wrt) -> "Function":
        """Takes the primals and a tangent for each of `wrt`. Returns the result and its derivative."""
        raise BadValue("jvp needs a function that `define` returned; apply vmap after it")

    def vmap(self, axes: Sequence[int | None] | Mapping[Key, int | None]) -> "Function":
        """Maps over the given axis of each argument, and stacks the results along their first."""
        along = self.layout.axes(axes) if isinstance(axes, Mapping) else tuple(axes)
        if len(along) != self.layout.count or all(axis is None for axis in along):
            raise BadValue(f"vmap takes {self.layout.count} axes, of which one at least is not None")

        def mapped(arguments: Sequence[Array]) -> Any:
            moved = {}
            for index, axis in enumerate(along):
                if axis is not None and not -arguments[index].ndim <= axis < arguments[index].ndim:
                    raise BadValue(
                        f"{self.layout.label(index)} of shape {arguments[index].shape} has no axis {axis}"
                    )
                if axis is not None:
                    moved[index] = np.moveaxis(arguments[index], axis, 0)
            lengths = {self.layout.label(index): len(array) for index, array in moved.items()}
            if len(set(lengths.values())) > 1 or 0 in lengths.values():
                raise BadValue(f"the mapped axes must have one length above 0, not {lengths}")
            results = [
                self._call(
                    [np.asarray(moved[i][item]) if i in moved else whole for i, whole in enumerate(arguments)]
                )
                for item in range(max(lengths.values()))
            ]
            is_tuple = isinstance(results[0], tuple)
            return tuple(map(np.stack, zip(*results, strict=True))) if is_tuple else np.stack(results)

        return Function(self.layout, mapped)


def define(
    layers: Sequence[Mapping[str, Any]],
    shape: Sequence[int],
    *,
    loss: str | None = None,
    vocabulary: int = 0,
    training: bool = False,
    seed: int = 0,
    device: str = "cpu",
    precision: str = "fp32",
) -> Function:
    """The function of a job file's layers, for examples of one shape.

    It takes the weights, then a batch x, and returns the outputs. With a loss it also takes targets y, and
    returns the mean loss. With `training`, dropout and batch norm act as in a run's first step.
    """
    spec = parse(ModelSpec, {"loss": loss or "mse", "layers": [dict(layer) for layer in layers]}, "model")
    features = parse(Features, {"shape": list(shape), "vocabulary": vocabulary})
    model = Model(spec, features, precision=choose(precision, PRECISIONS, "precision"))
    seed = parse(int, seed, "seed")
    noise = draw_once(derive_key(seed, NOISE_STREAM), 0) >> 1
    objective = Objective(spec.loss, model) if loss else None
    return _Defined(Derivatives(model, objective, open_backend(device), training, noise), seed)


class _Defined(Function):
    def __init__(self, derivatives: Derivatives, seed: int) -> None:
        self._model, self._seed, self._has_loss = derivatives.model, seed, derivatives.objective is not None
        self._names = *(p.name for p in self._model.parameters.all), "x", *["y"] * self._has_loss
        self._bind = lru_cache(maxsize=8)(derivatives.bind)
        super().__init__(Layout(self._names), lambda arguments: self._run(Mode.VALUE, (), arguments)[0])

    def initial(self) -> dict[str, Floats]:
        return self._model.parameters.export(self._model.parameters.initial(self._seed))

    def grad(self, wrt: Wrt | None = None) -> Function:
        if not self._has_loss:
            raise BadValue("grad needs a scalar result: give `define` a loss")
        trained = [name for name in self._names if name in self._model.parameters.trained]
        names = self._differentiable(trained if wrt is None else wrt)
        return Function(self.layout, lambda arguments: self._run(Mode.GRAD, names, arguments))

    def jvp(self, wrt: Wrt) -> Function:
        names = self._differentiable(wrt)
        return Function(self.layout.jvp(names), lambda arguments: self._run(Mode.JVP, names, arguments))

    def _differentiable(self, wrt: Wrt) -> tuple[str, ...]:
        names = tuple(self._names[index] for index in self.layout.distinct(wrt))
        for name in names:
            if name not in self._model.parameters.trained and (
                name != "x" or self._model.features.vocabulary
            ):
                raise BadValue(f"{name!r} has no derivative: it holds targets, token ids or a statistic")
        if not names:
            raise BadValue("wrt is empty")
        return names

    def _run(self, mode: Mode, wrt: tuple[str, ...], arguments: Sequence[Array]) -> tuple[Floats, ...]:
        primals, tangents = dict(zip(self._names, arguments, strict=False)), arguments[len(self._names) :]
        if primals["x"].shape[1:] != self._model.features.shape or not len(primals["x"]):
            raise BadValue(
                f"x has shape {primals['x'].shape}, but a batch of {self._model.features.shape} is needed"
            )
        return self._bind(mode, wrt, len(primals["x"]))(primals, dict(zip(wrt, tangents, strict=False)))
