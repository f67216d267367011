"""Tables that tell a CPU tile where the taps of windows lie, so that windows need not be written out."""

from typing import NamedTuple

import numpy as np

from mesh.kernels.common.tile import LANES, copy_lanes
from mesh.kernels.core.jit import F32, I64, F, Team, distance, inline, pointer_to
from mesh.kernels.linalg.panels import DEPTH_BLOCK, PACKED_FLOATS

#: The room of each table, and how many of them `taps` has.
TABLE, MOST_TAPS = DEPTH_BLOCK + 8, 32
#: The most places at a time. The phases of a transpose then take turns, while their lines are in the cache.
GROUP = 480
# The room for each place's share of the strips.
_STRIP_FLOATS = 176


class Geometry(NamedTuple):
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
    #: The offsets of a tap's terms.
    terms: I64
    b_terms: I64
    c_rows: I64
    #: Of each place, its first tap's offset, row and column.
    corners: I64
    tops: I64
    lefts: I64
    taps: I64
    strips: F32


@inline
def workspace(team: Team) -> Workspace:
    zeros = team.scratch + PACKED_FLOATS
    t, n = pointer_to(np.int64, zeros + 2 * TABLE), TABLE
    for i in range(TABLE):
        zeros[i], t[i] = F(0), i
    strips = pointer_to(np.float32, t + (6 + MOST_TAPS) * n)
    return Workspace(
        team.scratch, zeros, t, t + n, t + 2 * n, t + 3 * n, t + 4 * n, t + 5 * n, t + 6 * n, strips
    )


@inline
def locate(geom: Geometry, first: int, most: int) -> tuple[int, int, int, int]:
    """A place's image, row and column, and how many places from there on share its row."""
    line, column = divmod(first, geom.places_across)
    return line // geom.places_down, line % geom.places_down, column, min(geom.places_across - column, most)


@inline
def prepare_taps(
    space: Workspace, geom: Geometry, x: F32, taps: int, first: int, count: int
) -> tuple[int, int]:
    """Prepare `tap_offsets` for up to GROUP places. Return the taps that it knows, and the terms in each."""
    if _is_thin(geom):
        _copy_strips(space, geom, x, first, count)
        return 1, taps * geom.channels
    done = 0
    while done < count:
        image, row, column, run = locate(geom, first + done, count - done)
        top = geom.top + row * geom.step
        for i in range(run):
            space.tops[done + i] = top
            space.lefts[done + i] = left = geom.left + (column + i) * geom.step
            space.corners[done + i] = ((image * geom.height + top) * geom.width + left) * geom.channels
        done += run
    return taps, geom.channels


@inline
def tap_offsets(
    space: Workspace, geom: Geometry, x: F32, tap: int, channel: int, count: int, out: I64
) -> None:
    """For each place, the offset from `x` of one channel of one tap, or else of the zeros."""
    if _is_thin(geom):
        for i in range(count):
            out[i] = space.corners[i]
        return
    down, along = tap // geom.taps_across * geom.direction, tap % geom.taps_across * geom.direction
    shift, outside = (down * geom.width + along) * geom.channels + channel, distance(x, space.zeros)
    for i in range(count):
        row, column, offset = space.tops[i] + down, space.lefts[i] + along, space.corners[i] + shift
        is_inside = (np.uint64(row) < np.uint64(geom.height)) & (np.uint64(column) < np.uint64(geom.width))
        out[i] = offset if is_inside else outside


@inline
def _is_thin(geom: Geometry) -> bool:
    """Whether a table for each tap would cost more than a copy of the pixels."""
    size = geom.taps_across
    return (
        geom.direction == 1
        and geom.channels <= 4
        and size * (size + geom.step) * geom.channels <= _STRIP_FLOATS
    )


@inline
def _copy_strips(space: Workspace, geom: Geometry, x: F32, first: int, count: int) -> None:
    """Copy what each row of taps passes over, zeros and all, so that a window is one tap of many terms."""
    size, channels, line = geom.taps_across, geom.channels, geom.width * geom.channels
    pitch, done, used = GROUP * (size + geom.step) * channels + LANES, 0, 0
    for down in range(size):
        for j in range(size * channels):
            space.terms[down * size * channels + j] = down * pitch + j
    while done < count:
        image, row, column, run = locate(geom, first + done, count - done)
        left, length = (geom.left + column * geom.step) * channels, ((run - 1) * geom.step + size) * channels
        for down in range(size):
            y, target = geom.top + row * geom.step + down, space.strips + down * pitch + used
            source, inside = x + (image * geom.height + y) * line + left, line * (0 <= y < geom.height)
            for j in range(0, length, LANES):
                copy_lanes(source + j, target + j, -left - j, inside - left - j)
        for i in range(run):
            space.corners[done + i] = distance(x, space.strips) + used + i * geom.step * channels
        done, used = done + run, used + length
