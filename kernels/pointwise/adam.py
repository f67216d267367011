"""A step of PyTorch's Adam for one tensor, with the bits that its separate formulas give."""

import numpy as np

from mesh.kernels.core.jit import F32, F, Team, share
from mesh.kernels.core.manifest import kernel


@kernel(
    "blocks(blocks(count, 4))",
    reads={"gradient": "count"},
    writes=dict.fromkeys(("weight", "first", "second"), "count"),
)
def update(
    team: Team, weight: F32, gradient: F32, first: F32, second: F32, count: int,
    shrink: float, decay: float, take1: float, keep2: float, take2: float, eps: float,
    root: float, step: float,
) -> None:  # fmt: skip
    """`root` is that of the second moment's correction, and `step` is negative. `take1` is below a half."""
    own = share(team, count)
    weight, gradient, first, second = (
        weight + own.start,
        gradient + own.start,
        first + own.start,
        second + own.start,
    )
    for i in range(len(own)):
        g = gradient[i] + decay * weight[i] if decay != F(0) else gradient[i]
        mean, square = first[i] + take1 * (g - first[i]), second[i] * keep2 + (take2 * g) * g
        weight[i] = weight[i] * shrink + (step * mean) / (np.sqrt(square) / root + eps)
        first[i], second[i] = mean, square
