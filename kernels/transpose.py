"""Swap the last two axes of a stack of matrices, in memory."""

from mesh.kernels.jit import kernel
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Floats, Launch, blocks_for


def transpose(x: Tensor, y: Tensor) -> Launch:
    batches, rows, columns = x.shape
    assert x.is_dense and y.is_dense and y.size == x.size
    return Launch(_transpose, "transpose:transpose", (x, y, batches, rows, columns), (blocks_for(x.size),))


@kernel
def _transpose(x: Floats, y: Floats, batches: int, rows: int, columns: int) -> None:
    source, target = x.reshape(batches, rows, columns), y.reshape(batches, columns, rows)
    for batch in range(batches):
        for column in range(columns):
            for row in range(rows):
                target[batch, column, row] = source[batch, row, column]
