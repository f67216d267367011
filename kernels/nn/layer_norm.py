"""Layer normalisation. Sums have the order of rows.py, and a mean is a sum times 1 / width."""

import numpy as np

from mesh.kernels.common.rows import PRODUCTS, SQUARES, row_sum, sum_terms
from mesh.kernels.common.tilings import ROW_GROUPS
from mesh.kernels.core.jit import F32, F, Team, share
from mesh.kernels.core.manifest import kernel
from mesh.kernels.nn.columns import scale_and_shift

_GRID, _WHOLE = "blocks(rows, 256 // crowd)", "rows * width"


@kernel(
    _GRID,
    reads={"x": _WHOLE, "scale": "width", "shift": "width"},
    writes={"standard": _WHOLE, "inverse": "rows", "y": _WHOLE},
    tunings=ROW_GROUPS,
)
def normalize(
    team: Team, x: F32, scale: F32, shift: F32, standard: F32, inverse: F32, y: F32,
    rows: int, width: int, eps: float,
) -> None:  # fmt: skip
    """inverse = 1 / sqrt(variance + eps); standard = (x - mean) inverse; y = standard scale + shift."""
    part = F(1) / F(width)
    for row in share(team, rows):
        source, target = x + row * width, standard + row * width
        mean = row_sum(source, width, team.scratch) * part
        factor = F(1) / np.sqrt(sum_terms(SQUARES, source, source, mean, width, team.scratch) * part + eps)
        inverse[row] = factor
        for j in range(width):
            target[j] = (source[j] - mean) * factor
        scale_and_shift(target, scale, shift, y + row * width, width)


@kernel(
    _GRID,
    reads={"g": _WHOLE, "scale": "width", "standard": _WHOLE, "inverse": "rows"},
    writes={"out": _WHOLE},
    optional=("scale",),
    tunings=ROW_GROUPS,
)
def derivative(
    team: Team, g: F32, scale: F32, standard: F32, inverse: F32, out: F32, rows: int, width: int
) -> None:
    """With h = g scale: out = ((h - mean(h)) - standard mean(h standard)) inverse."""
    part = F(1) / F(width)
    for row in share(team, rows):
        source, shape, h = g + row * width, standard + row * width, out + row * width
        if scale:
            for j in range(width):
                h[j] = source[j] * scale[j]
        else:
            for j in range(width):
                h[j] = source[j]
        mean, factor = row_sum(h, width, team.scratch) * part, inverse[row]
        dot = sum_terms(PRODUCTS, h, shape, F(0), width, team.scratch) * part
        for j in range(width):
            h[j] = ((h[j] - mean) - shape[j] * dot) * factor
