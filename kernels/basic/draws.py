"""Random draws for whole tensors. Element i gets the top 24 bits of draw i of the key."""

import numpy as np

from mesh.kernels.common.counter import U, draw
from mesh.kernels.core.jit import F32, F, Team, is_same, share
from mesh.kernels.core.manifest import kernel


@kernel("blocks(size)", writes={"out": "size"})
def uniform(team: Team, out: F32, size: int, key: int) -> None:
    """Multiples of 2^-24, from 0 up to and without 1."""
    for i in share(team, size):
        out[i] = F(np.int32(draw(U(key), U(i)) >> U(40))) * F(2.0**-24)


@kernel(
    "blocks(rows * blocks(width, 4))",
    reads={"x": "rows * width"},
    writes={"y": "rows * width"},
    in_place=True,
)
def dropout(
    team: Team, x: F32, y: F32, rows: int, width: int, pitch: int, key: int, below: int, scale: float
) -> None:
    """0 where the draw is `below`, and else x scale. The rows are the starts of rows of length `pitch`."""
    lines, along = (range(1), share(team, width)) if rows == 1 else (share(team, rows), range(width))
    for row in lines:
        source, target, first = x + row * width, y + row * width, row * pitch
        if is_same(x, y):
            for j in along:
                kept = target[j] * scale
                target[j] = F(0) if np.int64(draw(U(key), U(first + j)) >> U(40)) < below else kept
        else:
            for j in along:
                kept = source[j] * scale
                target[j] = F(0) if np.int64(draw(U(key), U(first + j)) >> U(40)) < below else kept
