"""Functions of one element, and their gradients."""

from mesh.kernels.jit import F, kernel
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Floats, Launch, blocks_for


def relu(x: Tensor, y: Tensor) -> Launch:
    """y = 0 where x <= 0, else x; so a NaN stays one."""
    assert x.size == y.size
    return Launch(_relu, "activations:relu", (x, y, x.size), (blocks_for(x.size),))


def relu_backward(y: Tensor, dy: Tensor, dx: Tensor) -> Launch:
    assert y.size == dy.size == dx.size
    return Launch(_relu_backward, "activations:relu_backward", (y, dy, dx, y.size), (blocks_for(y.size),))


@kernel
def _relu(x: Floats, y: Floats, size: int) -> None:
    for i in range(size):
        y[i] = F(0) if x[i] <= 0 else x[i]


@kernel
def _relu_backward(y: Floats, dy: Floats, dx: Floats, size: int) -> None:
    for i in range(size):
        gradient = dy[i]
        dx[i] = F(0) if y[i] <= 0 else gradient
