"""Reduce each chunk of a vector to one float, in the order that rows.py gives a row."""

from enum import IntEnum

from mesh.kernels.common.rows import PLAIN, PRODUCTS, SQUARES, row_extreme, sum_terms
from mesh.kernels.core.jit import F32, Const, F, Team, blocks, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor


class Reduce(IntEnum):
    SUM = PLAIN
    #: Of the distances from other[0], or from zero.
    SQUARED = SQUARES
    #: With `other`, which is as long as a chunk.
    DOT = PRODUCTS
    MIN = 3
    MAX = 4


def reduce(
    kind: Reduce, x: Tensor, chunk: int, out: Tensor, other: Tensor | None = None, scale: float = 1.0
) -> Launch:
    """Each result is then multiplied by `scale`. The last chunk may be short."""
    assert other or kind is not Reduce.DOT
    return _reduce(kind, x, other, out, x.size, chunk, scale)


@kernel(
    "blocks(size, chunk)",
    reads={"x": "size", "other": f"chunk if kind == {Reduce.DOT} else 1"},
    writes={"out": "blocks(size, chunk)"},
    optional=("other",),
    constants={"kind": list(Reduce)},
)
def _reduce(
    team: Team, kind: Const, x: F32, other: F32, out: F32, size: int, chunk: int, scale: float
) -> None:
    for item in share(team, blocks(size, chunk)):
        row, length = x + item * chunk, min(chunk, size - item * chunk)
        if kind >= Reduce.MIN:
            result = row_extreme(row, length, kind == Reduce.MAX)
        else:
            result = sum_terms(kind, row, other, other[0] if other else F(0), length, team.scratch)
        out[item] = result * scale
