"""Put a data set where a backend's kernels can gather from it."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array, Backend
from mesh.kernels.core.tensor import Tensor
from mesh.views.data.arrays import usable_memory
from mesh.views.data.datasets import Examples
from mesh.views.data.text import Stream
from mesh.views.model.model import Model


@dataclass(frozen=True)
class ResidentData:
    """Inputs and targets with a row for each example, and the targets on the host too."""

    x: Tensor
    y: Tensor
    targets: Array

    @property
    def count(self) -> int:
        return self.x.shape[0]


def place(
    backend: Backend, examples: Examples | Stream, model: Model, each_once: bool = False
) -> ResidentData:
    """With `each_once`, a stream's examples lie just so far apart that no token is a target twice."""
    if isinstance(examples, Examples):
        return ResidentData(_resident(backend, examples.x), _resident(backend, examples.y), examples.y)
    (context,), tokens = model.features.shape, _resident(backend, examples.tokens)
    predicted = context if len(model.output_shape) == 2 else 1
    stride, first = predicted if each_once else 1, context + 1 - predicted
    targets = sliding_window_view(examples.tokens[first:], predicted)[::stride]
    x, y = (
        Tensor(tokens.memory, tokens.dtype, (len(targets), width), (stride, 1), offset)
        for width, offset in ((context, 0), (predicted, first))
    )
    return ResidentData(x, y, targets)


def _resident(backend: Backend, array: Array) -> Tensor:
    """Data that would crowd a GPU's memory stays in the host's, and is read from there."""
    if array.nbytes <= backend.capacity // 2 or backend.name == "cpu":
        return backend.upload(array)
    if array.nbytes > usable_memory() * 3 // 4:
        raise BadValue(
            f"the data set's {array.nbytes:,} bytes fit neither in the GPU nor in the host's memory, from "
            "which a GPU would read them. A CPU peer, or a model.torch on any device, maps them from the disk"
        )
    return backend.share(np.array(array))
