"""A model's parameters, as one ordered and named layout over one flat buffer."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.basic.statistics import statistics
from mesh.kernels.common.counter import derive_key, uniform
from mesh.kernels.core.backend import Array, Backend
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.program import Floats
from mesh.schema import suggest
from mesh.views.engine.layout import Layout

_log = logging.getLogger("mesh")

# The first place in a key says what it is for.
INIT_STREAM, SHUFFLE_STREAM, NOISE_STREAM = range(3)


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Shape
    #: Initial values are uniform in [-bound, bound), or without a bound, all `fill`.
    bound: float = 0.0
    fill: float = 0.0
    #: The order of axes in which PyTorch keeps it, where ours differs.
    torch_axes: Shape | None = None
    #: A statistic has no gradient. Shards propose its next value, and it takes their mean by examples.
    is_statistic: bool = False
    #: False for a statistic that training leaves as it is.
    changes: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def torch_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.torch_axes) if self.torch_axes else self.shape


class Parameters(Layout):
    """The buffer holds the trained ones, then the tracked statistics, then the rest. The first two travel."""

    def __init__(
        self, parameters: Iterable[Parameter], frozen: Collection[str] = (), undecayed: Collection[str] = ()
    ) -> None:
        """Trained ones that are exempt from weight decay come after the others."""
        self.all = tuple(parameters)
        super().__init__(parameter.name for parameter in self.all)
        moving = [p for p in self.all if p.changes and p.name not in frozen]
        self.trained = {p.name for p in moving if not p.is_statistic}
        self.tracked = {p.name for p in moving if p.is_statistic}
        self.trained_size = sum(p.size for p in moving if not p.is_statistic)
        self.decayed_size = sum(p.size for p in moving if not (p.is_statistic or p.name in undecayed))
        self.tracked_size = sum(p.size for p in moving if p.is_statistic)
        self._offsets: dict[str, int] = {}
        self.size = 0
        for parameter in sorted(
            self.all,
            key=lambda p: (p.name not in self.trained, p.name not in self.tracked, p.name in undecayed),
        ):
            self._offsets[parameter.name] = self.size
            self.size += parameter.size

    def within(self, flat: Tensor, name: str) -> Tensor:
        parameter = self.all[self.index(name)]
        return flat.narrow(0, self._offsets[name], parameter.size).reshape(*parameter.shape)

    def initial(self, seed: int) -> Floats:
        flat = np.zeros(self.size, np.float32)
        for index, parameter in enumerate(self.all):
            values = self._view(flat, parameter)
            if parameter.bound:
                key = derive_key(seed, INIT_STREAM, index)
                values[...] = uniform(key, values.size, parameter.bound).reshape(values.shape)
            else:
                values[...] = parameter.fill
        return flat

    def export(self, flat: Floats) -> dict[str, Floats]:
        """The parameters by name, in PyTorch's shapes."""
        return {parameter.name: self._view(flat, parameter).copy() for parameter in self.all}

    def statistics(self, backend: Backend, flat: Tensor) -> dict[str, dict[str, float]]:
        names = [parameter.name for parameter in self.all]
        return dict(zip(names, statistics(backend, [self.within(flat, name) for name in names]), strict=True))

    def as_exported(self, name: str, values: Floats) -> Floats:
        """One parameter's flat values, in PyTorch's shape."""
        parameter = self.all[self.index(name)]
        return values.reshape(parameter.shape).transpose(parameter.torch_axes or range(len(parameter.shape)))

    def flatten(self, named: Mapping[str, Array], base: Floats | None = None) -> Floats:
        """The inverse of `export`. With a `base`, parameters that are missing keep their values there."""
        flat = np.zeros(self.size, np.float32) if base is None else base.copy()
        for parameter in self.all:
            values, given = self._view(flat, parameter), named.get(parameter.name)
            if given is None and base is not None:
                continue
            if given is None or given.shape != values.shape:
                found = "it is missing" if given is None else f"found {given.shape}"
                raise BadValue(f"the weights need {parameter.name!r} of shape {values.shape}; {found}")
            values[...] = given
        return flat

    def usable(self, named: Mapping[str, Floats]) -> dict[str, Floats]:
        """Those of another model's weights that belong to a parameter here."""
        found = {p.name: named[p.name] for p in self.all if p.name in named}
        if not found:
            raise BadValue(f"model.weights has none of the model's names, only {sorted(named)[:8]}")
        for parameter in self.all:
            if (given := found.get(parameter.name)) is None:
                _log.warning("model.weights has no %r, so it starts afresh", parameter.name)
            elif given.shape != parameter.torch_shape:
                raise BadValue(
                    f"model.weights has {parameter.name!r} as {given.shape}, but the model needs "
                    f"{parameter.torch_shape}; to train that layer afresh, give it another name"
                )
            elif not np.isfinite(given).all():
                raise BadValue(f"model.weights has values that are not finite in {parameter.name!r}")
        return found

    def _view(self, flat: Floats, parameter: Parameter) -> Floats:
        offset = self._offsets[parameter.name]
        return self.as_exported(parameter.name, flat[offset : offset + parameter.size])


def names_under(entries: Iterable[str], names: Sequence[str], key: str) -> set[str]:
    """Each entry of the job's `key` is the name of a parameter, a layer or a repeat."""
    found = set()
    for entry in entries:
        if not (matches := [name for name in names if f"{name}.".startswith(f"{entry}.")]):
            raise BadValue(f"{key}: unknown parameter or layer {entry[:60]!r}; {suggest(entry, names)}")
        found.update(matches)
    return found


def undecayed_names(entries: Collection[str], axes: Mapping[str, int]) -> set[str]:
    """`axes` has each parameter's number of them. The entry "vectors" stands for all with fewer than two."""
    named = names_under((entry for entry in entries if entry != "vectors"), list(axes), "optimizer.no_decay")
    return named | {name for name, count in axes.items() if count < 2 and "vectors" in entries}
