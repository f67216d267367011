"""Quantise the factor of a product into bricks. Both factors have a row for each result, along the terms.

A brick is 64 rows of one block, padded with zeros, as Hopper's tensor cores read it from shared memory:
8 groups of rows, 2 planes (hi and lo), 8 chunks of terms, 8 rows and 16 bytes; then the rows' scales.
A matrix is its bricks, by rows and then by block.
"""

import math
from typing import NamedTuple

import numpy as np

from mesh.kernels.common.tile import LANES, copy_lanes, transpose_four
from mesh.kernels.core.jit import F32, I32, F, Team, blocks, inline, pointer_to, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.fixed16.codes import BLOCK, halves, largest, magnitude, scale_of
from mesh.kernels.linalg.convolution import Window, require_small

BRICK_ROWS = 64
#: In words: a chunk of 8 rows, a plane of a group, a group, where the scales start, and a brick.
CHUNK, PLANE, GROUP, SCALES, BRICK = 32, 256, 512, 4096, 4096 + BRICK_ROWS
_TILE = BRICK_ROWS * BLOCK


class _Reading(NamedTuple):
    """Whether neighbours in memory are rows, and not terms."""

    across: bool


_READINGS = _Reading(False), _Reading(True)


def brick_words(*shape: int) -> int:
    """The int32s for a stack of matrices, whose last two axes are rows and terms."""
    *stack, rows, terms = shape
    return math.prod(stack) * blocks(rows, BRICK_ROWS) * blocks(terms, BLOCK) * BRICK


def quantize(x: Tensor, out: Tensor) -> Launch:
    """`x` is a matrix or a stack of them, with any strides."""
    x = x.widen(4)
    return _matrices(x, out, *x.shape, *x.strides, tuning=_Reading(x.strides[2] == 1 != x.strides[3]))


def is_quantizing(launch: Launch) -> bool:
    return launch.kernel is _matrices


def joined(first: Launch, second: Launch) -> Launch | None:
    """One launch for two of `quantize`, if they take a dense matrix and then the transposes of its shards."""
    x, turned = first.arguments["x"], second.arguments["x"]
    assert isinstance(x, Tensor) and isinstance(turned, Tensor)
    outer, shards, terms, rows = turned.shape
    is_same = (x.memory, x.offset, x.shape) == (turned.memory, turned.offset, (1, 1, shards * rows, terms))
    is_dense = outer == 1 and x.is_dense and turned.transpose().is_dense
    if is_same and is_dense and (shards == 1 or rows % BRICK_ROWS == 0):
        return _both_ways(x, first.arguments["out"], second.arguments["out"], shards, rows, terms)
    return None


def window_shape(window: Window, images: Shape, places: Shape, shards: int = 0) -> Shape:
    """Of the matrix that `quantize_windows` stands for."""
    count, slots = images[0] * places[0] * places[1], window.size**2 * images[3]
    return (shards, slots, count // shards) if shards else (count, slots)


def quantize_windows(
    window: Window, images: Tensor, places: Shape, spreads: bool, shards: int, out: Tensor
) -> Launch:
    """The matrix with a row for each of an image's `places`, and a term for each tap and channel.

    The images are the window's large ones or, if it `spreads`, its small ones. A tap that meets no pixel
    gives zeros. With `shards`, it is each shard's transpose, as a weight's gradient needs it.
    """
    count, *sizes = images.shape
    require_small(window, images.shape, (count, *places, 1))
    stack, across = max(shards, 1), bool(shards)
    rows, terms = window_shape(window, images.shape, places, shards)[-2:]
    sizes = [stack, rows, terms, count // stack, *sizes, *places, *window, spreads, across]
    return _windows(images, out, *sizes, tuning=_Reading(across))


@inline
def _encode(tile: F32, pitch: int, rows: int, brick: I32, spare: F32) -> None:
    """`tile` has a whole block of each real row."""
    planes, chunks = pointer_to(np.int8, spare), pointer_to(np.int64, spare)
    scales = pointer_to(np.float32, brick + SCALES)
    for row in range(BRICK_ROWS):
        if row < rows:
            x = tile + row * pitch
            scales[row], inverse = scale_of(largest(x, BLOCK))
            for term in range(BLOCK):
                planes[term], planes[BLOCK + term] = halves(x[term], inverse, term)
        elif row == rows:
            for word in range(BLOCK // 4):
                chunks[word] = 0
        if row >= rows:
            scales[row] = F(0)
        target = pointer_to(np.int64, brick + (row >> 3) * GROUP + (row & 7) * 4)
        for chunk in range(16):
            first, second = chunks[2 * chunk], chunks[2 * chunk + 1]
            target[chunk * (CHUNK // 2)], target[chunk * (CHUNK // 2) + 1] = first, second


@inline
def _encode_across(x: F32, pitch: int, rows: int, terms: int, brick: I32, tile: F32) -> None:
    """The same, where each term's rows are neighbours. Four codes make a word, and words are transposed."""
    tops, inverses = pointer_to(np.int32, tile + _TILE), tile + _TILE + BRICK_ROWS
    words = tops + 2 * BRICK_ROWS
    for row in range(BRICK_ROWS):
        tops[row] = 0
    for term in range(BLOCK):
        line, real = tile + term * BRICK_ROWS, rows if term < terms else 0
        for row in range(0, BRICK_ROWS, LANES):
            copy_lanes(x + term * pitch + row, line + row, 0, real - row)
    for term in range(BLOCK):
        for row in range(BRICK_ROWS):
            tops[row] = max(tops[row], magnitude(tile[term * BRICK_ROWS + row]))
    for row in range(BRICK_ROWS):
        pointer_to(np.float32, brick + SCALES)[row], inverses[row] = scale_of(tops[row])
    for word in range(BLOCK // 4):
        for row in range(BRICK_ROWS):
            highs = lows = np.int32(0)
            for byte in range(4):
                term = 4 * word + byte
                hi, lo = halves(tile[term * BRICK_ROWS + row], inverses[row], term)
                highs, lows = (
                    np.int32(highs | (hi & 255) << 8 * byte),
                    np.int32(lows | (lo & 255) << 8 * byte),
                )
            words[word * BRICK_ROWS + row], words[(BLOCK // 4 + word) * BRICK_ROWS + row] = highs, lows
    for row in range(0, BRICK_ROWS, 4):
        for chunk in range(16):
            source, target = words + 4 * chunk * BRICK_ROWS + row, brick + (row >> 3) * GROUP + (row & 7) * 4
            transpose_four(
                pointer_to(np.float32, source), BRICK_ROWS, pointer_to(np.float32, target + chunk * CHUNK), 4
            )


@inline
def _encode_along(x: F32, x_row: int, x_term: int, rows: int, terms: int, brick: I32, tile: F32) -> None:
    """The same, for any strides."""
    is_whole = x_term == 1 and terms == BLOCK
    for row in range(0 if is_whole else rows):
        for term in range(terms):
            tile[row * BLOCK + term] = x[row * x_row + term * x_term]
        for term in range(terms, BLOCK):
            tile[row * BLOCK + term] = F(0)
    _encode(x if is_whole else tile, x_row if is_whole else BLOCK, rows, brick, tile + _TILE)


_COUNT = f"blocks(rows, {BRICK_ROWS}) * blocks(terms, {BLOCK})"


@kernel(
    f"outer * inner * {_COUNT}",
    reads={
        "x": "(outer - 1) * x_outer + (inner - 1) * x_inner + (rows - 1) * x_row + (terms - 1) * x_term + 1"
    },
    writes={"out": f"outer * inner * {_COUNT} * {BRICK}"},
    strided=("x",),
    resident="4",
    tunings=_READINGS,
)
def _matrices(
    team: Team, x: F32, out: I32, outer: int, inner: int, rows: int, terms: int,
    x_outer: int, x_inner: int, x_row: int, x_term: int,
) -> None:  # fmt: skip
    down, along = blocks(rows, BRICK_ROWS), blocks(terms, BLOCK)
    for item in share(team, outer * inner * down * along):
        matrix, top, first = item // (down * along), item // along % down * BRICK_ROWS, item % along * BLOCK
        tile = x + matrix // inner * x_outer + matrix % inner * x_inner + top * x_row + first * x_term
        height, width = min(BRICK_ROWS, rows - top), min(BLOCK, terms - first)
        if x_row == 1 != x_term:
            _encode_across(tile, x_term, height, width, out + item * BRICK, team.scratch)
        else:
            _encode_along(tile, x_row, x_term, height, width, out + item * BRICK, team.scratch)


@kernel(
    f"shards * blocks(rows, {BLOCK}) * blocks(terms, {BLOCK})",
    block="512",
    resident="2",
    reads={"x": "shards * rows * terms"},
    writes={
        "out": f"shards * {_COUNT} * {BRICK}",
        "turned": f"shards * blocks(terms, {BRICK_ROWS}) * blocks(rows, {BLOCK}) * {BRICK}",
    },
)
def _both_ways(team: Team, x: F32, out: I32, turned: I32, shards: int, rows: int, terms: int) -> None:
    down, along = blocks(rows, BLOCK), blocks(terms, BLOCK)
    for item in share(team, shards * down * along):
        shard, top, first = item // (down * along), item // along % down * BLOCK, item % along * BLOCK
        square = x + (shard * rows + top) * terms + first
        height, width = min(BLOCK, rows - top), min(BLOCK, terms - first)
        for row in range(0, height, BRICK_ROWS):
            brick = (shard * blocks(rows, BRICK_ROWS) + (top + row) // BRICK_ROWS) * along + first // BLOCK
            real = min(BRICK_ROWS, height - row)
            _encode_along(square + row * terms, terms, 1, real, width, out + brick * BRICK, team.scratch)
        for row in range(0, width, BRICK_ROWS):
            brick = (shard * blocks(terms, BRICK_ROWS) + (first + row) // BRICK_ROWS) * down + top // BLOCK
            real = min(BRICK_ROWS, width - row)
            _encode_across(square + row, terms, real, height, turned + brick * BRICK, team.scratch)


@kernel(
    f"shards * {_COUNT}",
    reads={"x": "shards * images * height * width * channels"},
    writes={"out": f"shards * {_COUNT} * {BRICK}"},
    resident="4",
    tunings=_READINGS,
)
def _windows(
    team: Team, x: F32, out: I32, shards: int, rows: int, terms: int,
    images: int, height: int, width: int, channels: int, places_down: int, places_across: int,
    size: int, stride: int, offset: int, spreads: int, is_transposed: int,
) -> None:  # fmt: skip
    down, along = blocks(rows, BRICK_ROWS), blocks(terms, BLOCK)
    lines, spare = team.scratch, team.scratch + _TILE
    for item in share(team, shards * down * along):
        shard, top, first = item // (down * along), item // along % down * BRICK_ROWS, item % along * BLOCK
        real_rows, real_terms = min(BRICK_ROWS, rows - top), min(BLOCK, terms - first)
        place, slot, places, slots, pitch = top, first, real_rows, real_terms, BLOCK
        if is_transposed:
            place, slot, places, slots, pitch = first, top, real_terms, real_rows, BRICK_ROWS
        for i in range(_TILE):
            lines[i] = F(0)
        done = 0
        while done < slots:
            tap, channel = divmod(slot + done, channels)
            (tap_y, tap_x), run = divmod(tap, size), min(channels - channel, slots - done)
            line, place_x = divmod(place, places_across)
            image, place_y = divmod(line, places_down)
            for i in range(places):
                at_y, at_x = (
                    _pixel(place_y, tap_y, stride, offset, spreads),
                    _pixel(place_x, tap_x, stride, offset, spreads),
                )
                if 0 <= at_y < height and 0 <= at_x < width:
                    pixel = ((shard * images + image) * height + at_y) * width + at_x
                    source, target = x + pixel * channels + channel, lines + i * pitch + done
                    for j in range(run):
                        target[j] = source[j]
                place_x += 1
                if place_x == places_across:
                    place_x, place_y = 0, place_y + 1
                    if place_y == places_down:
                        place_y, image = 0, image + 1
            done += run
        if is_transposed:
            _encode_across(lines, BRICK_ROWS, real_rows, real_terms, out + item * BRICK, spare)
        else:
            _encode(lines, BLOCK, real_rows, out + item * BRICK, spare)


@inline
def _pixel(place: int, tap: int, stride: int, offset: int, spreads: int) -> int:
    """Along one axis; negative if there is none."""
    if not spreads:
        return place * stride + tap - offset
    reach = place + offset - tap
    return reach if stride == 1 else -1 if reach % stride else reach // stride
