"""Each row's loss, and its gradient. Padding rows get zeros. Sums follow fold.py's order for a row."""

import numpy as np

from mesh.kernels.batches import VALID
from mesh.kernels.elementary import exp, log
from mesh.kernels.fold import SLOTS, row_sum
from mesh.kernels.jit import F, kernel
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Array, Floats, Launch, Longs


def cross_entropy(logits: Tensor, labels: Tensor, cursor: Tensor, losses: Tensor, gradient: Tensor) -> Launch:
    """With e = exp(logit - max), loss = (max - correct logit) + log(sum e).

    gradient = e (1 / sum e) - one-hot.
    """
    rows, width = logits.shape
    assert labels.size == losses.size == rows and gradient.size == logits.size
    arguments = (logits, labels, cursor, losses, gradient, rows, width)
    return Launch(_cross_entropy, "losses:cross_entropy", arguments, (rows,))


def squared_error(
    outputs: Tensor, targets: Tensor, cursor: Tensor, losses: Tensor, gradient: Tensor
) -> Launch:
    """With e = output - target: loss = sum e e; gradient = 2 e."""
    rows, width = outputs.shape
    assert losses.size == rows and gradient.size == targets.size == outputs.size
    arguments = (outputs, targets, cursor, losses, gradient, rows, width)
    return Launch(_squared_error, "losses:squared_error", arguments, (rows,))


@kernel
def _cross_entropy(
    logits: Floats, labels: Array, cursor: Longs, losses: Floats, gradient: Floats, rows: int, width: int
) -> None:
    slots = np.empty(SLOTS, np.float32)
    for row in range(rows):
        x, out = logits[row * width : (row + 1) * width], gradient[row * width : (row + 1) * width]
        if row >= cursor[VALID]:
            losses[row] = 0
            out[:] = 0
            continue
        top = x[0]
        for j in range(width):
            top = x[j] if x[j] > top else top
        margin = top - x[labels[row]]
        for j in range(width):
            out[j] = exp(x[j] - top)
        total = row_sum(out, slots)
        losses[row] = margin + log(total)
        inverse = F(1) / total
        for j in range(width):
            out[j] *= inverse
        out[labels[row]] -= F(1)


@kernel
def _squared_error(
    outputs: Floats, targets: Floats, cursor: Longs, losses: Floats, gradient: Floats, rows: int, width: int
) -> None:
    slots = np.empty(SLOTS, np.float32)
    for row in range(rows):
        x, y, out = outputs[row * width :], targets[row * width :], gradient[row * width : (row + 1) * width]
        if row >= cursor[VALID]:
            losses[row] = 0
            out[:] = 0
            continue
        for j in range(width):
            out[j] = (x[j] - y[j]) * (x[j] - y[j])
        losses[row] = row_sum(out, slots)
        for j in range(width):
            out[j] = F(2) * (x[j] - y[j])
