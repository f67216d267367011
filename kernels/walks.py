"""Tables that tell a CPU tile where the taps of windows lie, so that no window is ever copied."""

from typing import NamedTuple

import numpy as np

from mesh.kernels.jit import F32, I64, F, Team, distance, inline, pointer_to
from mesh.kernels.panels import DEPTH_BLOCK, PACKED_FLOATS

#: The room of each table, and how many of them `taps` has.
TABLE, MOST_TAPS = DEPTH_BLOCK + 8, 32


class Walk(NamedTuple):
    """How windows move over images. Place (i, j) has its first tap at (top + i step, left + j step)."""

    height: int
    width: int
    channels: int
    places_down: int
    places_across: int
    step: int
    top: int
    left: int
    taps_across: int
    #: 1, or -1 where later taps lie on earlier pixels.
    direction: int


class Workspace(NamedTuple):
    packed: F32
    #: What taps outside the image read.
    zeros: F32
    #: 0, 1, 2 and so on.
    counting: I64
    b_terms: I64
    c_rows: I64
    #: Of each located place, its first tap's offset, row and column.
    corners: I64
    tops: I64
    lefts: I64
    taps: I64


@inline
def workspace(team: Team) -> Workspace:
    zeros = team.scratch + PACKED_FLOATS
    t, n = pointer_to(np.int64, zeros + 2 * TABLE), TABLE
    for i in range(TABLE):
        zeros[i], t[i] = F(0), i
    return Workspace(team.scratch, zeros, t, t + n, t + 2 * n, t + 3 * n, t + 4 * n, t + 5 * n, t + 6 * n)


@inline
def locate(space: Workspace, walk: Walk, first: int, count: int) -> None:
    """Note where the windows of `count` places begin."""
    line, column, done = first // walk.places_across, first % walk.places_across, 0
    image, row = line // walk.places_down, line % walk.places_down
    while done < count:
        top, run = walk.top + row * walk.step, min(walk.places_across - column, count - done)
        for i in range(run):
            space.tops[done + i] = top
            space.lefts[done + i] = left = walk.left + (column + i) * walk.step
            space.corners[done + i] = ((image * walk.height + top) * walk.width + left) * walk.channels
        image, row = (image + 1, 0) if row + 1 == walk.places_down else (image, row + 1)
        column, done = 0, done + run


@inline
def aim(space: Workspace, walk: Walk, x: F32, tap: int, channel: int, count: int, out: I64) -> None:
    """For each located place, the offset from `x` of one channel of one tap, or else of the zeros."""
    down, along = tap // walk.taps_across * walk.direction, tap % walk.taps_across * walk.direction
    shift, outside = (down * walk.width + along) * walk.channels + channel, distance(x, space.zeros)
    for i in range(count):
        row, column, offset = space.tops[i] + down, space.lefts[i] + along, space.corners[i] + shift
        is_inside = (np.uint64(row) < np.uint64(walk.height)) & (np.uint64(column) < np.uint64(walk.width))
        out[i] = offset if is_inside else outside
