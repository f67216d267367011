"""Sum down the columns of each shard's real rows, and scale and shift columns.

The rows are cut into pieces. A piece's sum starts from zero and takes its rows in order.
"""

from enum import IntEnum
from typing import NamedTuple

from mesh.kernels.basic.batches import real_examples
from mesh.kernels.common.tile import LANES, sum_lanes
from mesh.kernels.core.jit import F32, I64, Const, F, Team, blocks, fma, inline, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.linalg.matmul import MAX_PIECES

_SHORTEST_PIECE = 64


class Term(IntEnum):
    PLAIN = 0
    #: x other, by fma.
    PRODUCT = 1
    #: d d by fma, where d = x - other (1 / rows), and `other` holds each shard's plain sums.
    SPREAD = 2


class Batch(NamedTuple):
    """Shards of `examples` examples each, of which the cursor says how many are real."""

    cursor: Tensor
    shards: int
    examples: int


def column_pieces(rows: int) -> int:
    """Into how many pieces a shard's rows are cut. This is part of the numerics."""
    return blocks(rows, max(_SHORTEST_PIECE, blocks(rows, MAX_PIECES)))


def column_sums(term: Term, batch: Batch, x: Tensor, other: Tensor | None, out: Tensor) -> Launch:
    """`out` has shape (shards, pieces, width)."""
    shards, pieces, width = out.shape
    each = x.size // (shards * batch.examples * width)
    assert (other is None) == (term is Term.PLAIN)
    return _column_sums(term, x, other, batch.cursor, out, shards, batch.examples, each, pieces, width)


def resume_column_sums(x: Tensor, start: int, rows: int, out: Tensor) -> Launch:
    """Go on with the plain sums, as (pieces, width), of a shard's `rows`. `x` has some from `start` on.

    Its padding must be zeros.
    """
    return _resume_sums(x, out, *out.shape, blocks(rows, out.shape[0]), start, x.shape[0])


def affine(x: Tensor, scale: Tensor | None, shift: Tensor | None, y: Tensor) -> Launch:
    """y = x scale + shift, unfused, by column."""
    vector = scale or shift
    assert vector
    return _affine(x, scale, shift, y, x.size // vector.size, vector.size)


@inline
def scale_and_shift(x: F32, scale: F32, shift: F32, y: F32, width: int) -> None:
    if scale and shift:
        for j in range(width):
            y[j] = x[j] * scale[j] + shift[j]
    elif scale:
        for j in range(width):
            y[j] = x[j] * scale[j]
    else:
        for j in range(width):
            y[j] = x[j] + shift[j]


@kernel(
    "blocks(shards * pieces * width, 64)",
    block="64",
    reads={
        "x": "shards * examples * each * width",
        "other": f"shards * width * (1 if term == {Term.SPREAD} else examples * each)",
        "cursor": "4",
    },
    writes={"out": "shards * pieces * width"},
    optional=("other",),
    constants={"term": list(Term)},
)
def _column_sums(
    team: Team, term: Const, x: F32, other: F32, cursor: I64, out: F32,
    shards: int, examples: int, each: int, pieces: int, width: int,
) -> None:  # fmt: skip
    rows = examples * each
    length = blocks(rows, pieces)
    for item in share(team, shards * pieces):
        shard, first, sums = item // pieces, item % pieces * length, out + item * width
        real = real_examples(cursor, shard, examples) * each
        inverse = F(1) / F(max(real, 1))
        end = min(first + length, real)
        # A narrow row's sums would wait for their own stores, so they stay in registers.
        done = width - width % LANES if term == Term.PLAIN and width <= 64 else 0
        for j in range(0, done, LANES):
            sum_lanes(x + (shard * rows + first) * width + j, width, end - first, sums + j)
        for j in range(done, width):
            sums[j] = F(0)
        for row in range(first, end if done < width else first):
            at = (shard * rows + row) * width
            for j in range(done, width):
                if term == Term.PLAIN:
                    sums[j] += x[at + j]
                elif term == Term.PRODUCT:
                    sums[j] = fma(x[at + j], other[at + j], sums[j])
                else:
                    distance = x[at + j] - other[shard * width + j] * inverse
                    sums[j] = fma(distance, distance, sums[j])


@kernel("blocks(pieces * width)", reads={"x": "count * width"}, writes={"out": "pieces * width"})
def _resume_sums(
    team: Team, x: F32, out: F32, pieces: int, width: int, length: int, start: int, count: int
) -> None:
    columns = share(team, width)
    for row in range(count):
        sums, terms = out + (start + row) // length * width + columns.start, x + row * width + columns.start
        for j in range(0 if (start + row) % length else len(columns)):
            sums[j] = F(0)
        for j in range(len(columns)):
            sums[j] += terms[j]


@kernel(
    "blocks(rows * width)",
    reads={"x": "rows * width", "scale": "width", "shift": "width"},
    writes={"y": "rows * width"},
    optional=("scale", "shift"),
)
def _affine(team: Team, x: F32, scale: F32, shift: F32, y: F32, rows: int, width: int) -> None:
    for row in share(team, rows):
        scale_and_shift(x + row * width, scale, shift, y + row * width, width)
