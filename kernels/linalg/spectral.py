"""The parts of spectral normalisation that are not matrix products."""

import numpy as np

from mesh.kernels.common.rows import SQUARES, sum_terms
from mesh.kernels.core.jit import F32, F, Team, share
from mesh.kernels.core.manifest import kernel


@kernel("1", reads={"x": "size"}, writes={"unit": "size", "norm": "1"})
def to_unit(team: Team, x: F32, unit: F32, norm: F32, size: int) -> None:
    """norm = max(sqrt(sum x x), 1e-12); unit = x / norm."""
    if team.part == 0:
        length = np.sqrt(sum_terms(SQUARES, x, x, F(0), size, team.scratch))
        norm[0] = length = F(1e-12) if length < F(1e-12) else length
        for j in range(size):
            unit[j] = x[j] / length


@kernel(
    "blocks(groups * size)",
    reads={"x": "groups * size", "sigma": "1", "dots": "groups", "direction": "size"},
    writes={"y": "groups * size"},
    optional=("dots", "direction"),
)
def rescale(
    team: Team, x: F32, sigma: F32, dots: F32, direction: F32, y: F32, groups: int, size: int, gain: float
) -> None:
    """y = (x - (dot / sigma) direction) (gain / sigma). The weights themselves have no dot."""
    factor = gain / sigma[0]
    for group in range(groups):
        source, target = x + group * size, y + group * size
        if dots:
            along = dots[group] / sigma[0]
            for j in share(team, size):
                target[j] = (source[j] - along * direction[j]) * factor
        else:
            for j in share(team, size):
                target[j] = source[j] * factor
