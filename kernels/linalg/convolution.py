"""A convolution, its transpose and its weight gradient: matrix products whose left factor is never stored.

That factor has a row for each place of a window, and a term for each tap, row by row, and each tap's
channels. Taps outside the image are zeros, and count. The chains are those of matmul.py.
"""

from typing import NamedTuple

import numpy as np

from mesh.kernels import OutOfMemory
from mesh.kernels.common.tile import multiply_tile
from mesh.kernels.common.tilings import CORRELATIONS, SLIDES, choose_correlation, choose_slide
from mesh.kernels.core.jit import F32, I64, Const, Team, blocks, inline, pointer_to, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.linalg.im2col import (
    GROUP,
    MOST_TAPS,
    TABLE,
    Geometry,
    Workspace,
    locate,
    prepare_taps,
    tap_offsets,
    workspace,
)
from mesh.kernels.linalg.matmul import piece_length
from mesh.kernels.linalg.panels import DEPTH_BLOCK, PACKED_FLOATS, fill_offsets, pack, tile_shape

# What a weight gradient's tiles read at a time stays in the first cache.
_TERM_BLOCK, _PLACE_BLOCK = 256, 96

_LARGE, _SMALL = "height * width * channels", "places_down * places_across * filters"
_WEIGHT = "size * size * channels * filters"
_SOURCE, _TARGET = (
    f"images * ({one} if spreads else {other})" for one, other in ((_SMALL, _LARGE), (_LARGE, _SMALL))
)


class Window(NamedTuple):
    """Along both axes, tap k of place o in the small image lies on place o stride + k - offset in the large.

    Images are (images, height, width, channels). A weight is (size, size, large channels, small channels).
    """

    size: int
    stride: int
    offset: int


def convolve(
    window: Window, large: Tensor, weight: Tensor, small: Tensor, bias: Tensor | None = None
) -> Launch:
    images, down, across, filters = small.shape
    tuning = choose_slide(images * down * across, filters, _has_quads(large))
    return _slide(
        False, large, weight, small, bias, None, False, *_sizes(window, large, small), tuning=tuning
    )


def convolve_transposed(
    window: Window, small: Tensor, weight: Tensor, large: Tensor, bias: Tensor | None = None
) -> Launch:
    """The transpose. A place of the large image takes only the taps that lie on it from some place."""
    images, height, width, channels = large.shape
    tuning = choose_slide(images * height * width, channels, _has_quads(small))
    return _slide(True, small, weight, large, bias, None, False, *_sizes(window, large, small), tuning=tuning)


def weight_gradient(window: Window, large: Tensor, small: Tensor, out: Tensor) -> Launch:
    """The weight's gradient, as (shards, pieces, terms, filters). A chain runs over a piece's places."""
    shards, pieces, terms, filters = out.shape
    images, *sizes = _sizes(window, large, small)
    length = piece_length(small.size // (shards * filters), pieces)
    tuning = choose_correlation(shards * pieces, terms, filters, _has_quads(large))
    return _correlate(large, small, out, shards, pieces, length, images // shards, *sizes, tuning=tuning)


def _has_quads(images: Tensor) -> bool:
    return images.shape[3] % 4 == images.offset % 4 == 0


def require_small(window: Window, *shapes: Shape) -> None:
    """Kernels count pixels in 32 bits."""
    for images, height, width, channels in shapes:
        area = (height + window.size + window.stride) * (width + window.size + window.stride)
        if area * max(images, channels) >= 2**31:
            raise OutOfMemory("out of memory: a shard has over 2^31 pixels, or an image over 2^31 values")


def _sizes(window: Window, large: Tensor, small: Tensor) -> tuple[int, ...]:
    require_small(window, large.shape, small.shape)
    assert window.offset >= 0 and large.shape[0] == small.shape[0]
    return *large.shape, *small.shape[1:], *window


@kernel(
    "stride * stride * blocks(images * blocks(height, stride) * blocks(width, stride), tile_m)"
    " * blocks(channels, tile_n) if spreads"
    " else blocks(images * places_down * places_across, tile_m) * blocks(filters, tile_n)",
    block="tile_m // each_m * (tile_n // each_n)",
    resident="resident",
    reads={"x": _SOURCE, "weight": _WEIGHT, "bias": "channels if spreads else filters", "gate": _TARGET},
    writes={"y": _TARGET},
    optional=("bias", "gate"),
    constants={"spreads": (False, True)},
    tunings=SLIDES,
)
def _slide(
    team: Team, spreads: Const, x: F32, weight: F32, y: F32, bias: F32, gate: F32, rectify: int,
    images: int, height: int, width: int, channels: int, places_down: int, places_across: int, filters: int,
    size: int, stride: int, offset: int,
) -> None:  # fmt: skip
    """`rectify` and `gate` are as in the product. A phase is the places that meet the same taps."""
    period, n = (stride, channels) if spreads else (1, filters)
    out_height, out_width = (height, width) if spreads else (places_down, places_across)
    space, rows = workspace(team), tile_shape(n)[1]
    own = share(team, images * blocks(out_height, period) * blocks(out_width, period))
    for first in range(own.start, own.stop, GROUP):
        for phase in range(period * period):
            top, left = phase // period, phase % period
            down, across = blocks(out_height - top, period), blocks(out_width - left, period)
            count = min(first + GROUP, own.stop, images * down * across) - first
            if count <= 0:
                continue
            corner_y, tap_y = divmod(top + offset, period)
            corner_x, tap_x = divmod(left + offset, period)
            taps_y, taps_x = blocks(size - tap_y, period), blocks(size - tap_x, period)
            geom = (
                Geometry(places_down, places_across, filters, down, across, 1, corner_y, corner_x, taps_x, -1)
                if spreads
                else Geometry(height, width, channels, down, across, stride, -offset, -offset, size, 1)
            )
            taps, length = prepare_taps(space, geom, x, taps_y * taps_x, first, count)
            _place_results(space.c_rows, geom, first, count, out_height, out_width, period, top, left, n)
            _repeat_last(space.c_rows, count, rows)
            # A turn takes some whole taps, or a part of one.
            parts, most_runs = blocks(length, DEPTH_BLOCK), max(1, min(DEPTH_BLOCK // length, MOST_TAPS))
            most_depth, turns = blocks(length, parts), max(1, blocks(taps, most_runs) * parts)
            for turn in range(turns):
                tap0, channel = turn // parts * most_runs, turn % parts * most_depth
                runs, depth = min(most_runs, taps - tap0), min(most_depth, length - channel)
                for run in range(runs):
                    tap, table = tap0 + run, space.taps + run * TABLE
                    tap_offsets(space, geom, x, tap, channel, count, table)
                    _repeat_last(table, count, rows)
                    if spreads:
                        tap = (tap_y + tap // taps_x * stride) * size + tap_x + tap % taps_x * stride
                    for term in range(depth):
                        at = (channel + term) * (1 if spreads else filters)
                        space.b_terms[run * depth + term] = tap * channels * filters + at
                factors = x, weight, filters if spreads else 1, runs, depth
                _extend(space, factors, count, n, y, turn > 0, turn == turns - 1, bias, rectify != 0, gate)


@inline
def _place_results(
    out: I64, geom: Geometry, first: int, count: int,
    height: int, width: int, period: int, top: int, left: int, n: int,
) -> None:  # fmt: skip
    done = 0
    while done < count:
        image, row, column, run = locate(geom, first + done, count - done)
        start = ((image * height + row * period + top) * width + column * period + left) * n
        for i in range(run):
            out[done + i] = start + i * period * n
        done += run


@inline
def _extend(
    space: Workspace, factors: tuple[F32, F32, int, int, int], count: int, n: int, y: F32,
    resume: bool, is_last: bool, bias: F32, rectify: bool, gate: F32,
) -> None:  # fmt: skip
    """Extend the chains of `count` places by the terms to which the tables now point."""
    (x, weight, gap, runs, depth), (vectors, rows, columns) = factors, tile_shape(n)
    most_width = PACKED_FLOATS // max(1, runs * depth) // columns * columns
    nothing = pointer_to(np.float32, 0)
    for j0 in range(0, n, most_width):
        j_end = min(n, j0 + most_width)
        pack(weight + j0 * gap, space.b_terms, gap, runs * depth, j_end - j0, columns, space.packed)
        for i in range(0, count, rows):
            for j in range(j0, j_end, columns):
                panel = space.packed + (j - j0) * runs * depth
                finish = (
                    y + j, space.c_rows + i, min(columns, n - j), resume,
                    bias + j if is_last and bias else nothing, is_last and rectify,
                    gate + j if is_last and gate else nothing,
                )  # fmt: skip
                multiply_tile(vectors, (x, space.taps + i, 1, TABLE, space.terms, panel, runs, depth), finish)


@kernel(
    "shards * pieces * blocks(size * size * channels, tile_m) * blocks(filters, tile_n)",
    block="tile_m // each_m * (tile_n // each_n)",
    resident="resident",
    reads={"large": f"shards * images * {_LARGE}", "small": f"shards * images * {_SMALL}"},
    writes={"out": f"shards * pieces * {_WEIGHT}"},
    tunings=CORRELATIONS,
)
def _correlate(
    team: Team, large: F32, small: F32, out: F32, shards: int, pieces: int, length: int,
    images: int, height: int, width: int, channels: int, places_down: int, places_across: int, filters: int,
    size: int, stride: int, offset: int,
) -> None:  # fmt: skip
    """Here a tile's rows are the window's terms, and its terms are places."""
    geom = Geometry(height, width, channels, places_down, places_across, stride, -offset, -offset, size, 1)
    (vectors, rows, columns), nothing = tile_shape(filters), pointer_to(np.float32, 0)
    space, m, k = workspace(team), size * size * channels, images * places_down * places_across
    taps, tap_terms = prepare_taps(space, geom, large, size * size, 0, 0)
    # If taps are long enough, a band of rows lies within one, and has one table. Else each row has its own.
    is_wide = taps == 1 or tap_terms >= 2 * rows
    band = rows * (_TERM_BLOCK // rows) if is_wide else rows
    each = blocks(tap_terms, band)
    bands = taps * each if is_wide else blocks(m, band)
    fill_offsets(space.b_terms, _PLACE_BLOCK, filters, 0, _PLACE_BLOCK)
    own, a_rows = share(team, shards * pieces * bands), space.taps + (MOST_TAPS - 1) * TABLE
    for matrix in range(own.start // bands, blocks(own.stop, bands)):
        (shard, piece), results = divmod(matrix, pieces), out + matrix * m * filters
        start, end = shard * k + piece * length, shard * k + min(k, (piece + 1) * length)
        most_depth = blocks(end - start, blocks(end - start, _PLACE_BLOCK))
        most_width = PACKED_FLOATS // most_depth // columns * columns
        for first in range(start, end, most_depth):
            depth, resume = min(most_depth, end - first), first > start
            prepare_taps(space, geom, large, size * size, first, depth)
            for j0 in range(0, filters, most_width):
                j_end, packed = min(filters, j0 + most_width), small + first * filters + j0
                if filters != columns:
                    pack(packed, space.b_terms, 1, depth, j_end - j0, columns, space.packed)
                    packed = space.packed
                for item in range(max(own.start - matrix * bands, 0), min(own.stop - matrix * bands, bands)):
                    top = item // each * tap_terms + item % each * band if is_wide else item * band
                    terms = min(band, tap_terms - top % tap_terms if is_wide else m - top)
                    for i in range(1 if is_wide else rows):
                        tap, channel = divmod(top + min(i, terms - 1), tap_terms)
                        tap_offsets(space, geom, large, tap, channel, depth, space.taps + i * TABLE)
                    for i in range(0, terms, rows):
                        for row in range(rows):
                            a_rows[row] = space.terms[min(i + row, terms - 1)]
                        fill_offsets(space.c_rows, rows, filters, top + i, top + terms)
                        for j in range(j0, j_end, columns):
                            panel, real = packed + (j - j0) * depth, min(columns, filters - j)
                            factors = (
                                (large, a_rows, 1, 0, space.taps, panel, 1, depth)
                                if is_wide
                                else (large, space.taps, TABLE, 1, space.terms, panel, depth, 1)
                            )
                            finish = results + j, space.c_rows, real, resume, nothing, False, nothing
                            multiply_tile(vectors, factors, finish)


@inline
def _repeat_last(table: I64, count: int, times: int) -> None:
    """So that a ragged tile computes and stores its last row again."""
    for i in range(count, count + times):
        table[i] = table[count - 1]
