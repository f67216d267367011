"""Causal softmax over a stack of blocks of scores, each with the last `queries` rows of a square matrix.

Row r of the square sees columns 0 to r, and the rest become zeros.
"""

from mesh.kernels.common.elementary import exp
from mesh.kernels.common.rows import PRODUCTS, row_extreme, row_sum, sum_terms
from mesh.kernels.common.tilings import ROW_GROUPS
from mesh.kernels.core.jit import F32, I64, F, Team, share
from mesh.kernels.core.manifest import kernel

_GRID, _WHOLE = "blocks(rows, 256 // crowd)", "rows * width"


@kernel(
    _GRID, reads={"x": _WHOLE, "place": "1"}, writes={"p": _WHOLE}, optional=("place",), tunings=ROW_GROUPS
)
def causal(team: Team, x: F32, place: I64, p: F32, rows: int, queries: int, width: int, scale: float) -> None:
    """e = exp((x - max) scale); p = e (1 / sum e). With a `place`, each block is that row of its square."""
    for row in share(team, rows):
        source, e = x + row * width, p + row * width
        seen = min(place[0] + 1, width) if place else width - queries + row % queries + 1
        top = row_extreme(source, seen, True)
        # Whole vectors are quicker than a scalar tail.
        for j in range(min(width, (seen + 15) & -16)):
            e[j] = exp((source[j] - top) * scale)
        inverse = F(1) / row_sum(e, seen, team.scratch)
        for j in range(width):
            value = e[j] * inverse
            e[j] = value if j < seen else F(0)


@kernel(_GRID, reads={"g": _WHOLE, "p": _WHOLE}, writes={"out": _WHOLE}, tunings=ROW_GROUPS)
def derivative(
    team: Team, g: F32, p: F32, out: F32, rows: int, queries: int, width: int, scale: float
) -> None:
    """out = (p (g - sum g p)) scale, forward or backward."""
    for row in share(team, rows):
        at, seen = row * width, width - queries + row % queries + 1
        dot = sum_terms(PRODUCTS, g + at, p + at, F(0), seen, team.scratch)
        for j in range(width):
            value = (p[at + j] * (g[at + j] - dot)) * scale
            out[at + j] = value if j < seen else F(0)
