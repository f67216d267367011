"""A model's parameters, as one ordered and named layout over one flat buffer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.counter import derive_key, uniform
from mesh.kernels.tensor import Shape
from mesh.program import Floats

# The first place in a key says what it is for.
INIT_STREAM, SHUFFLE_STREAM = range(2)


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Shape
    #: Initial values are uniform in [-bound, bound).
    bound: float = 0.0
    #: The order of axes in which PyTorch keeps it, where ours differs.
    torch_axes: Shape | None = None


class Layout:
    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = tuple(parameters)
        self._places: dict[str, tuple[int, Shape]] = {}
        self.size = 0
        for parameter in self.parameters:
            self._places[parameter.name] = self.size, parameter.shape
            self.size += math.prod(parameter.shape)

    def place(self, name: str) -> tuple[int, Shape]:
        return self._places[name]

    def initial(self, seed: int) -> Floats:
        flat = np.zeros(self.size, np.float32)
        for index, parameter in enumerate(self.parameters):
            if parameter.bound:
                values = self._view(flat, parameter)
                key = derive_key(seed, INIT_STREAM, index)
                values[...] = uniform(key, values.size, parameter.bound).reshape(values.shape)
        return flat

    def export(self, flat: Floats) -> dict[str, Floats]:
        """The parameters by name, in PyTorch's shapes."""
        return {parameter.name: self._view(flat, parameter).copy() for parameter in self.parameters}

    def flatten(self, named: dict[str, Floats]) -> Floats:
        """The inverse of `export`."""
        flat = np.zeros(self.size, np.float32)
        for parameter in self.parameters:
            values, given = self._view(flat, parameter), named.get(parameter.name)
            if given is None or given.shape != values.shape:
                found = "it is missing" if given is None else f"found {given.shape}"
                raise BadValue(f"the weights need {parameter.name!r} of shape {values.shape}; {found}")
            values[...] = given
        return flat

    def _view(self, flat: Floats, parameter: Parameter) -> Floats:
        offset, shape = self._places[parameter.name]
        values = flat[offset : offset + math.prod(shape)].reshape(shape)
        return values.transpose(parameter.torch_axes) if parameter.torch_axes else values
