"""Sum along an axis in the order of a whole tensor: chunks of 8192 as rows, and then their results.

Both kernels keep that order, so a sum depends on neither the layout nor the other sums.
"""

from enum import IntEnum
from typing import Any, NamedTuple

from mesh.kernels.common.rows import CENTRED_PRODUCTS, CHUNK, PLAIN, SLOTS, SQUARES, sum_terms, term_of
from mesh.kernels.common.tilings import ROW_GROUPS, group_for_row
from mesh.kernels.core.jit import F32, Const, F, Team, blocks, share
from mesh.kernels.core.manifest import Launch, kernel

#: The slots that `columns` adds at once.
GROUP = 32
_TILE = 512


class Terms(IntEnum):
    """x; (x - centre) (x - centre); (x - centre) other. Each sum has one centre, which is 0 if absent."""

    PLAIN = PLAIN
    SQUARES = SQUARES
    PRODUCTS = CENTRED_PRODUCTS


class _Held(NamedTuple):
    """The slots that a thread holds. Those past a short column's end would only add zeros."""

    slots: int


def sum_parts(*arguments: Any) -> Launch:
    """Takes those of `columns`."""
    *_, length, inner = arguments
    if inner == 1:
        return rows(*arguments[:-1], tuning=group_for_row(length))
    return columns(*arguments, tuning=_Held(4 if length <= 4 else GROUP))


_CHUNKS, _GROUPS = f"blocks(length, {CHUNK})", f"blocks(length if length < {SLOTS} else {SLOTS}, {GROUP})"


@kernel(
    f"blocks(outer * {_CHUNKS}, 256 // crowd)",
    reads={"x": "outer * length", "other": "outer * length", "centre": "outer"},
    writes={"out": f"outer * {_CHUNKS}"},
    optional=("other", "centre"),
    constants={"terms": list(Terms)},
    tunings=ROW_GROUPS,
)
def rows(
    team: Team, terms: Const, x: F32, other: F32, centre: F32, out: F32, outer: int, length: int
) -> None:
    """`out` is (outer, chunks)."""
    chunks = blocks(length, CHUNK)
    for item in share(team, outer * chunks):
        row, start = item // chunks, item % chunks * CHUNK
        at, middle = row * length + start, centre[row] if centre else F(0)
        out[item] = sum_terms(terms, x + at, other + at, middle, min(CHUNK, length - start), team.scratch)


@kernel(
    f"blocks(outer * {_CHUNKS} * {_GROUPS} * inner, 128)",
    block="128",
    reads={"x": "outer * length * inner", "other": "outer * length * inner", "centre": "outer * inner"},
    writes={"out": f"outer * {_CHUNKS} * {_GROUPS} * inner"},
    optional=("other", "centre"),
    constants={"terms": list(Terms)},
    tunings=(_Held(4), _Held(GROUP)),
)
def columns(
    team: Team, terms: Const, x: F32, other: F32, centre: F32, out: F32, outer: int, length: int, inner: int
) -> None:
    """`out` is (outer, chunks, groups, inner). Another launch over the groups ends each chunk's tree."""
    chunks, groups, tiles = blocks(length, CHUNK), blocks(min(length, SLOTS), GROUP), blocks(inner, _TILE)
    middles = team.scratch + GROUP * _TILE
    for item in share(team, outer * chunks * groups * tiles):
        part, left = item // tiles, item % tiles * _TILE
        line, start, width = (
            part // groups // chunks,
            part // groups % chunks * CHUNK,
            min(_TILE, inner - left),
        )
        first, end = start + part % groups * GROUP, min(start + CHUNK, length)
        count = max(1, min(GROUP, end - first))
        for j in range(width):
            middles[j] = centre[line * inner + left + j] if centre else F(0)
        for slot in range(count):
            sums = team.scratch + slot * _TILE
            for j in range(width):
                sums[j] = F(0)
            for row in range(first + slot, end, SLOTS):
                at = (line * length + row) * inner + left
                for j in range(width):
                    sums[j] += term_of(terms, x + at, other + at, middles[j], j)
        gap = 1
        while gap < count:
            for slot in range(0, count - gap, 2 * gap):
                sums, more = team.scratch + slot * _TILE, team.scratch + (slot + gap) * _TILE
                for j in range(width):
                    sums[j] += more[j]
            gap *= 2
        for j in range(width):
            out[part * inner + left + j] = team.scratch[j]
