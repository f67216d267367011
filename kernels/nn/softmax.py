"""Causal softmax over stacks of square matrices: row r sees columns 0 to r, and the rest become zeros.

The kernels for blocks take only the last `queries` rows of each square.
"""

from mesh.kernels.common.elementary import exp
from mesh.kernels.common.rows import PRODUCTS, row_extreme, row_sum, sum_terms
from mesh.kernels.common.tilings import ROW_GROUPS, group_for_row
from mesh.kernels.core.jit import F32, I64, F, Team, inline, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor

_GRID, _WHOLE = "blocks(rows, 256 // crowd)", "rows * width"
_DERIVATIVE = kernel(_GRID, reads={"g": _WHOLE, "p": _WHOLE}, writes={"out": _WHOLE}, tunings=ROW_GROUPS)


def causal_softmax(x: Tensor, p: Tensor, scale: float, place: Tensor | None = None) -> Launch:
    """With a `place`, each block is that one row of its square."""
    *_, queries, width = x.shape
    rows, group = x.size // width, group_for_row(width)
    if queries == width:
        return _causal(x, p, rows, width, scale, tuning=group)
    return _causal_block(x, place, p, rows, queries, width, scale, tuning=group)


def softmax_derivative(g: Tensor, p: Tensor, out: Tensor, scale: float) -> Launch:
    *_, queries, width = p.shape
    rows, group = p.size // width, group_for_row(width)
    if queries == width:
        return _derivative(g, p, out, rows, width, scale, tuning=group)
    return _derivative_block(g, p, out, rows, queries, width, scale, tuning=group)


@inline
def _soften(x: F32, e: F32, seen: int, width: int, scale: float, scratch: F32) -> None:
    """e = exp((x - max) scale); p = e (1 / sum e)."""
    top = row_extreme(x, seen, True)
    # Whole vectors are quicker than a scalar tail.
    for j in range(min(width, (seen + 15) & -16)):
        e[j] = exp((x[j] - top) * scale)
    inverse = F(1) / row_sum(e, seen, scratch)
    for j in range(width):
        value = e[j] * inverse
        e[j] = value if j < seen else F(0)


@inline
def _derive(team: Team, g: F32, p: F32, out: F32, rows: int, queries: int, width: int, scale: float) -> None:
    """out = (p (g - sum g p)) scale, forward or backward."""
    for row in share(team, rows):
        at, seen = row * width, width - queries + row % queries + 1
        dot = sum_terms(PRODUCTS, g + at, p + at, F(0), seen, team.scratch)
        for j in range(width):
            value = (p[at + j] * (g[at + j] - dot)) * scale
            out[at + j] = value if j < seen else F(0)


@kernel(_GRID, reads={"x": _WHOLE}, writes={"p": _WHOLE}, tunings=ROW_GROUPS)
def _causal(team: Team, x: F32, p: F32, rows: int, width: int, scale: float) -> None:
    for row in share(team, rows):
        _soften(x + row * width, p + row * width, row % width + 1, width, scale, team.scratch)


@kernel(
    _GRID, reads={"x": _WHOLE, "place": "1"}, writes={"p": _WHOLE}, optional=("place",), tunings=ROW_GROUPS
)
def _causal_block(
    team: Team, x: F32, place: I64, p: F32, rows: int, queries: int, width: int, scale: float
) -> None:
    for row in share(team, rows):
        seen = min(place[0] + 1, width) if place else width - queries + row % queries + 1
        _soften(x + row * width, p + row * width, seen, width, scale, team.scratch)


@_DERIVATIVE
def _derivative(team: Team, g: F32, p: F32, out: F32, rows: int, width: int, scale: float) -> None:
    _derive(team, g, p, out, rows, width, width, scale)


@_DERIVATIVE
def _derivative_block(
    team: Team, g: F32, p: F32, out: F32, rows: int, queries: int, width: int, scale: float
) -> None:
    _derive(team, g, p, out, rows, queries, width, scale)
