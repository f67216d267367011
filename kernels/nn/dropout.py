"""Dropout, keyed by the step's noise key, the layer's stream, the example's place and the element."""

import numpy as np

from mesh.kernels.basic.batches import NOISE, START
from mesh.kernels.common.counter import U, draw
from mesh.kernels.core.jit import F32, I64, F, Team, share
from mesh.kernels.core.manifest import kernel

#: An element is dropped if the top 24 bits of its draw are below the rate times this.
CHANCES = 1 << 24


@kernel(
    "blocks(examples * width)",
    reads={"x": "examples * width", "cursor": "4"},
    writes={"y": "examples * width"},
)
def drop(
    team: Team, x: F32, cursor: I64, y: F32, examples: int, width: int, stream: int, below: int, scale: float
) -> None:
    """What is kept is multiplied by `scale`. The same launch is its own derivative."""
    key, first = draw(U(cursor[NOISE]), U(stream)), cursor[START] * width
    for i in share(team, examples * width):
        kept = x[i] * scale
        y[i] = F(0) if np.int64(draw(key, U(first + i)) >> U(40)) < below else kept
