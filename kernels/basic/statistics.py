"""Reduce a whole tensor: chunks of 8192 elements first, then their results in the same way."""

import math
from collections.abc import Callable, Sequence

from mesh.kernels.basic.reductions import Reduce, reduce
from mesh.kernels.common.rows import CHUNK
from mesh.kernels.core.backend import Backend, download
from mesh.kernels.core.jit import blocks
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Tensor


def reduce_whole(
    kind: Reduce,
    x: Tensor,
    out: Tensor,
    buffer: Callable[[int], Tensor],
    centre: Tensor | None = None,
    scale: float = 1.0,
) -> list[Launch]:
    if x.size <= CHUNK:
        return [reduce(kind, x, CHUNK, out, centre, scale)]
    partials = buffer(blocks(x.size, CHUNK))
    rest = reduce_whole(Reduce.SUM if kind is Reduce.SQUARED else kind, partials, out, buffer, scale=scale)
    return [reduce(kind, x, CHUNK, partials, centre), *rest]


def statistics(backend: Backend, tensors: Sequence[Tensor]) -> list[dict[str, float]]:
    """The standard deviation is the population's, from a second pass around the mean."""
    results, launches = backend.zeros((len(tensors), 5, 1)), []

    def buffer(size: int) -> Tensor:
        return backend.zeros((size,))

    for index, x in enumerate(tensors):
        least, most, mean, variance, squares = (results[index][i] for i in range(5))
        launches += reduce_whole(Reduce.MIN, x, least, buffer) + reduce_whole(Reduce.MAX, x, most, buffer)
        launches += reduce_whole(Reduce.SUM, x, mean, buffer, scale=1 / x.size)
        launches += reduce_whole(Reduce.SQUARED, x, variance, buffer, mean, 1 / x.size)
        launches += reduce_whole(Reduce.SQUARED, x, squares, buffer)
    run = backend.bind(launches)
    run()
    return [
        {"min": least, "max": most, "mean": mean, "std": math.sqrt(variance), "norm": math.sqrt(squares)}
        for least, most, mean, variance, squares in download(backend, results)[..., 0].tolist()
    ]
