"""A convolution, its transpose and its weight gradient: matrix products whose left factor is never stored.

That factor has a row for each place of a window, and a term for each tap, row by row, and each tap's
channels. Taps outside the image are zeros, and count. The chains are those of matmul.py.
"""

from typing import NamedTuple

import numpy as np

from mesh.kernels import OutOfMemory
from mesh.kernels.jit import F32, I64, Const, Team, inline, pointer_to, share
from mesh.kernels.manifest import Launch, kernel
from mesh.kernels.matmul import piece_length
from mesh.kernels.panels import DEPTH_BLOCK, PACKED_FLOATS, count_off, pack, tile_shape
from mesh.kernels.tensor import Tensor
from mesh.kernels.tile import multiply_tile
from mesh.kernels.tilings import CORRELATIONS, SLIDES, choose_correlation, choose_slide
from mesh.kernels.walks import MOST_TAPS, TABLE, Walk, aim, locate, workspace

# The phases of a transpose take turns after this many places, while their lines are still in the cache.
_GROUP = 480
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


def gather(
    window: Window, large: Tensor, weight: Tensor, small: Tensor, bias: Tensor | None = None
) -> Launch:
    images, down, across, filters = small.shape
    tuning = choose_slide(images * down * across, filters, _has_quads(large))
    return _slide(
        False, large, weight, small, bias, None, False, *_sizes(window, large, small), tuning=tuning
    )


def spread(
    window: Window, small: Tensor, weight: Tensor, large: Tensor, bias: Tensor | None = None
) -> Launch:
    """The transpose. A place of the large image takes only the taps that lie on it from some place."""
    images, height, width, channels = large.shape
    tuning = choose_slide(images * height * width, channels, _has_quads(small))
    return _slide(True, small, weight, large, bias, None, False, *_sizes(window, large, small), tuning=tuning)


def correlate(window: Window, large: Tensor, small: Tensor, out: Tensor) -> Launch:
    """The weight's gradient, as (shards, pieces, terms, filters). A chain runs over a piece's places."""
    shards, pieces, terms, filters = out.shape
    images, *sizes = _sizes(window, large, small)
    length = piece_length(small.size // (shards * filters), pieces)
    tuning = choose_correlation(shards * pieces, terms, filters, _has_quads(large))
    return _correlate(large, small, out, shards, pieces, length, images // shards, *sizes, tuning=tuning)


def _has_quads(images: Tensor) -> bool:
    return images.shape[3] % 4 == images.offset % 4 == 0


def _sizes(window: Window, large: Tensor, small: Tensor) -> tuple[int, ...]:
    for images, height, width, channels in (large.shape, small.shape):
        area = (height + window.size + window.stride) * (width + window.size + window.stride)
        if area * max(images, channels) >= 2**31:
            raise OutOfMemory("out of memory: a shard has over 2^31 pixels, or an image over 2^31 values")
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
    (vectors, rows, columns), nothing = tile_shape(n), pointer_to(np.float32, 0)
    space = workspace(team)
    own = share(team, images * -(-out_height // period) * -(-out_width // period))
    for first in range(own.start, own.stop, _GROUP):
        for phase in range(period * period):
            top, left = phase // period, phase % period
            down, across = (
                (out_height - top + period - 1) // period,
                (out_width - left + period - 1) // period,
            )
            count = min(first + _GROUP, own.stop, images * down * across) - first
            if count <= 0:
                continue
            tap_y, tap_x = (top + offset) % period, (left + offset) % period
            taps_y, taps_x = (size - tap_y + period - 1) // period, (size - tap_x + period - 1) // period
            if spreads:
                corner_y, corner_x = (top + offset) // stride, (left + offset) // stride
                walk = Walk(
                    places_down, places_across, filters, down, across, 1, corner_y, corner_x, taps_x, -1
                )
            else:
                walk = Walk(height, width, channels, down, across, stride, -offset, -offset, size, 1)
            locate(space, walk, first, count)
            image, row, column = first // across // down, first // across % down, first % across
            for i in range(count):
                space.c_rows[i] = (
                    (image * out_height + row * period + top) * out_width + column * period + left
                ) * n
                column += 1
                if column == across:
                    image, row, column = (image + 1, 0, 0) if row + 1 == down else (image, row + 1, 0)
            _repeat_last(space.c_rows, count, rows)
            # A turn takes some whole taps, or a part of one.
            taps, parts = taps_y * taps_x, -(-walk.channels // DEPTH_BLOCK)
            most_depth = -(-walk.channels // parts)
            most_runs = max(1, min(DEPTH_BLOCK // walk.channels, MOST_TAPS))
            turns = max(1, -(-taps // most_runs) * parts)
            most_width = PACKED_FLOATS // (most_runs * most_depth) // columns * columns
            for turn in range(turns):
                tap0, channel0, is_last = (
                    turn // parts * most_runs,
                    turn % parts * most_depth,
                    turn == turns - 1,
                )
                runs, depth = min(most_runs, taps - tap0), min(most_depth, walk.channels - channel0)
                for run in range(runs):
                    tap, table = tap0 + run, space.taps + run * TABLE
                    aim(space, walk, x, tap, channel0, count, table)
                    _repeat_last(table, count, rows)
                    if spreads:
                        tap = (tap_y + tap // taps_x * stride) * size + tap_x + tap % taps_x * stride
                    for term in range(depth):
                        at = (channel0 + term) * (1 if spreads else filters)
                        space.b_terms[run * depth + term] = tap * channels * filters + at
                for j0 in range(0, n, most_width):
                    j_end, gap = min(n, j0 + most_width), filters if spreads else 1
                    pack(
                        weight + j0 * gap, space.b_terms, gap, runs * depth, j_end - j0, columns, space.packed
                    )
                    for i in range(0, count, rows):
                        for j in range(j0, j_end, columns):
                            panel = space.packed + (j - j0) * runs * depth
                            finish = (
                                y + j, space.c_rows + i, min(columns, n - j), turn > 0,
                                bias + j if is_last and bias else nothing, is_last and rectify != 0,
                                gate + j if is_last and gate else nothing,
                            )  # fmt: skip
                            multiply_tile(
                                vectors,
                                (x, space.taps + i, 1, TABLE, space.counting, panel, runs, depth),
                                finish,
                            )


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
    walk = Walk(height, width, channels, places_down, places_across, stride, -offset, -offset, size, 1)
    (vectors, rows, columns), nothing = tile_shape(filters), pointer_to(np.float32, 0)
    space, m, k = workspace(team), size * size * channels, images * places_down * places_across
    # Here a tile's rows are the window's terms, and its terms are places. With enough channels, a band of
    # rows lies within one tap, and one table serves them all. Otherwise each row has its own.
    is_wide = channels >= 2 * rows
    band = rows * (_TERM_BLOCK // rows) if is_wide else rows
    each = -(-channels // band)
    bands = size * size * each if is_wide else -(-m // band)
    count_off(space.b_terms, _PLACE_BLOCK, filters, 0, _PLACE_BLOCK)
    own, a_rows = share(team, shards * pieces * bands), space.taps + (MOST_TAPS - 1) * TABLE
    for matrix in range(own.start // bands, -(-own.stop // bands)):
        shard, piece = matrix // pieces, matrix % pieces
        start, end = shard * k + piece * length, shard * k + min(k, (piece + 1) * length)
        most_depth = -(-(end - start) // -(-(end - start) // _PLACE_BLOCK))
        most_width = PACKED_FLOATS // most_depth // columns * columns
        for first in range(start, end, most_depth):
            depth = min(most_depth, end - first)
            locate(space, walk, first, depth)
            for j0 in range(0, filters, most_width):
                j_end, packed = min(filters, j0 + most_width), small + first * filters + j0
                if filters != columns:
                    pack(packed, space.b_terms, 1, depth, j_end - j0, columns, space.packed)
                    packed = space.packed
                for item in range(max(own.start - matrix * bands, 0), min(own.stop - matrix * bands, bands)):
                    if is_wide:
                        tap, channel = item // each, item % each * band
                        top, terms = tap * channels + channel, min(band, channels - channel)
                        aim(space, walk, large, tap, channel, depth, space.taps)
                    else:
                        top, terms = item * band, min(band, m - item * band)
                        for i in range(rows):
                            term = top + min(i, terms - 1)
                            aim(
                                space,
                                walk,
                                large,
                                term // channels,
                                term % channels,
                                depth,
                                space.taps + i * TABLE,
                            )
                    for i in range(0, terms, rows):
                        count_off(a_rows, rows, 1, i, terms)
                        count_off(space.c_rows, rows, filters, top + i, top + terms)
                        for j in range(j0, j_end, columns):
                            panel, target = packed + (j - j0) * depth, out + matrix * m * filters + j
                            factors = (
                                (large, a_rows, 1, 0, space.taps, panel, 1, depth)
                                if is_wide
                                else (large, space.taps, TABLE, 1, space.counting, panel, depth, 1)
                            )
                            finish = (
                                target,
                                space.c_rows,
                                min(columns, filters - j),
                                first > start,
                                nothing,
                                False,
                                nothing,
                            )
                            multiply_tile(vectors, factors, finish)


@inline
def _repeat_last(table: I64, count: int, times: int) -> None:
    """So that a ragged tile computes and stores its last row again."""
    for i in range(count, count + times):
        table[i] = table[count - 1]
