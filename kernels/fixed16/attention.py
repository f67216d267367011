"""Attention and its gradients, from quantised tokens, without a stored matrix of weights.

Each result is a sweep: a tile of its own tokens meets one tile of the others after another. Their 64 x 64
weights, times the scales of the others' operand, are quantised for each own token and multiplied with that
operand's codes. docs/arithmetic.md has the formulas.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from mesh.kernels.common.counter import U, draw
from mesh.kernels.core.jit import (
    F32,
    FLOAT_MAX,
    I32,
    I64,
    F,
    Team,
    blocks,
    fma,
    from_bits,
    inline,
    pointer_to,
    to_bits,
)
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.fixed16.codes import halves, magnitude, scale_of
from mesh.kernels.fixed16.pairs import (
    CHUNK_TERMS,
    COLUMNS,
    ROWS,
    left_pairs,
    right_pair,
    right_pairs,
    store_sums,
)
from mesh.kernels.fixed16.tokens import PITCHES, TILE, heads_extent, tiles_extent


class Sweep(IntEnum):
    """What is computed: the output, or a gradient. The first two have a row for each query."""

    OUTPUT = 0
    QUERIES = 1
    KEYS = 2
    VALUES = 3


class Attending(NamedTuple):
    """What all four sweeps must agree on."""

    queries: int
    keys: int
    pitch: int
    scale: float
    is_causal: bool
    #: Of dropout.
    rate: float = 0.0


class _Form(NamedTuple):
    form: int
    padded: int
    is_bare: bool


def statistics_size(examples: int, heads: int, queries: int) -> int:
    """The floats in which the output's sweep leaves each query's top score, and the inverse of its sum."""
    return examples * heads * blocks(queries, TILE) * 2 * TILE


def attend(
    sweep: Sweep, how: Attending, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, statistics: Tensor,
    out: Tensor, mask: Tensor | None = None, place: Tensor | None = None,
) -> Launch:  # fmt: skip
    """`out` is (examples, heads, tokens, depth). `g` is the output's gradient, with the output as partner.

    A `mask` is added to the scores. With a `place`, the first query stands there among the keys.
    """
    (examples, heads, _, depth), is_output = out.shape, sweep is Sweep.OUTPUT
    assert (depth == 1 or out.strides[3] == 1) and is_output == (g is None)
    return _sweep(
        *(q, k, v, g, mask, place, None if is_output else statistics, statistics if is_output else None, out),
        *(sweep, examples, heads, how.queries, how.keys, depth, how.pitch, how.scale, how.is_causal),
        *(0, math.ceil(how.rate * 2**24), 1 / (1 - how.rate) if how.rate < 1 else 0.0),
        *(*out.strides[:3], *(mask.strides if mask else (0,) * 4)),
        tuning=_Form(sweep, how.pitch, not (mask or how.rate)),
    )


@inline
def _weight(x: Any) -> Any:
    """exp(x) for x <= 0, to 3e-6, and 0 below 2^-60. With x = (n + r) ln 2, a quartic in r, times 2^n."""
    power = x * F(1.44269502)
    power = F(-61) if power < F(-60) else power
    shifted = power + F(12582912 + 127)
    r = power - (shifted - F(12582912 + 127))
    p = fma(fma(fma(fma(F(0.009582853), r, F(0.055906426)), r, F(0.24024099)), r, F(0.69312418)), r, F(1))
    weight = p * from_bits(to_bits(shifted) << 23)
    return F(0) if power < F(-60) else weight


# Places in a CPU thread's scratch. Each square has a line for each other token, and a lane for each own one.
_SQUARE, _DEEP = TILE * TILE, TILE * PITCHES[-1]
_OWN, _OWN_SECOND, _LEFT, _TOTALS, _SUMS = range(0, 5 * _DEEP, _DEEP)
_SCORES, _SHIFTS, _KEPT, _PAIRS = range(5 * _DEEP, 5 * _DEEP + 4 * _SQUARE, _SQUARE)
_SCALE, _SECOND_SCALE, _TOP, _INVERSE, _DOT, _SHRINK, _LARGEST, _STEP, _RUNS = (
    _PAIRS + _SQUARE + TILE * line for line in range(9)
)
_STATISTICS = f"examples * heads * blocks(queries, {TILE}) * {2 * TILE}"
_OWN_TOKENS = f"(queries if sweep <= {Sweep.QUERIES} else keys)"


@kernel(
    f"examples * heads * blocks({_OWN_TOKENS}, {TILE})",
    block="128",
    resident="2 if padded > 64 else 3",
    reads={
        **dict.fromkeys("qg", tiles_extent("queries")),
        **dict.fromkeys("kv", tiles_extent("keys")),
        "mask": heads_extent("mask", "queries", "(keys - 1) * mask_key + 1"),
        "place": "1",
        "known": _STATISTICS,
    },
    writes={"found": _STATISTICS, "out": heads_extent("out", _OWN_TOKENS, "depth")},
    optional=("g", "mask", "place", "known", "found"),
    strided=("mask", "out"),
    tunings=[
        _Form(sweep, pitch, is_bare) for sweep in Sweep for pitch in PITCHES for is_bare in (False, True)
    ],
    tensor_cores=True,
    hopper_shared=f"{4 * TILE} * ((3 if {Sweep.QUERIES} <= form <= {Sweep.KEYS} else 2) * padded + 12)",
)
def _sweep(
    team: Team, q: I32, k: I32, v: I32, g: I32, mask: F32, place: I64, known: F32, found: F32, out: F32,
    sweep: int, examples: int, heads: int, queries: int, keys: int, depth: int, pitch: int, scale: float,
    is_causal: int, key: int, below: int, boost: float, out_example: int, out_head: int, out_token: int,
    mask_example: int, mask_head: int, mask_token: int, mask_key: int,
) -> None:  # fmt: skip
    """A weight is dropped where the top 24 bits of its draw are `below`, and else multiplied by `boost`."""
    floats, words = team.scratch, pointer_to(np.int32, team.scratch)
    by_query, is_scores_gradient = sweep <= Sweep.QUERIES, sweep in (Sweep.QUERIES, Sweep.KEYS)
    owns, others = (queries, keys) if by_query else (keys, queries)
    own_tiles, other_tiles, size, plane = (
        blocks(owns, TILE),
        blocks(others, TILE),
        TILE * (pitch + 2),
        16 * pitch,
    )
    lead = (place[0] if place else 0) if is_causal else keys
    for i in range(_SQUARE):
        words[_SUMS + i], floats[_SHIFTS + i], floats[_KEPT + i] = 0, F(0), F(1)
    # Later tiles meet more of the others, so threads take turns.
    for item in range(team.part, examples * heads * own_tiles, team.parts):
        matrix, start = item // own_tiles, item % own_tiles * TILE
        example, head, real = matrix // heads, matrix % heads, min(TILE, owns - start)
        own, second = (q if by_query else k) + item * size, (g if by_query else v) + item * size
        _take_own(own, pitch, words + _OWN, floats + _SCALE, scale if by_query else F(1))
        if is_scores_gradient:
            _take_own(second, pitch, words + _OWN_SECOND, floats + _SECOND_SCALE, F(1))
        for i in range(TILE):
            floats[_TOP + i], floats[_SHRINK + i] = -FLOAT_MAX, F(1)
        for i in range(TILE if sweep == Sweep.QUERIES else 0):
            floats[_TOP + i], floats[_INVERSE + i] = (
                known[2 * item * TILE + i],
                known[(2 * item + 1) * TILE + i],
            )
            words[_DOT + i] = second[4 * plane + TILE + i]
        for i in range(4 * TILE):
            floats[_RUNS + i] = F(0)
        for i in range(pitch * TILE):
            floats[_TOTALS + i] = F(0)
        begin, end = (0, min(keys, start + real + lead)) if by_query else (max(0, start - lead), queries)
        for first in range(begin // TILE * TILE, end, TILE):
            tile = matrix * other_tiles + first // TILE
            other, partner = (k if by_query else q) + tile * size, (v if by_query else g) + tile * size
            count = min(TILE, others - first)
            if mask:
                own_step, other_step = (mask_token, mask_key) if by_query else (mask_key, mask_token)
                shifts = (
                    mask + example * mask_example + head * mask_head + start * own_step + first * other_step
                )
                for j in range(count):
                    for i in range(real):
                        floats[_SHIFTS + j * TILE + i] = shifts[i * own_step + j * other_step]
            for j in range(TILE if below else 0):
                own_step, other_step = (keys, 1) if by_query else (1, keys)
                at = matrix * queries * keys + start * own_step + (first + j) * other_step
                for i in range(TILE):
                    is_dropped = np.int64(draw(U(key), U(at + i * own_step)) >> U(40)) < below
                    floats[_KEPT + j * TILE + i] = F(0) if is_dropped else boost
            _products(other, plane, TILE, pitch, words + _OWN, real, words)
            _score(floats, _scales(other, plane), by_query, scale, real, count, first - start, lead)
            if sweep == Sweep.OUTPUT:
                _soften(floats)
            else:
                _recall(floats, known + 2 * tile * TILE, by_query)
            if is_scores_gradient:
                _products(partner, plane, TILE, pitch, words + _OWN_SECOND, real, words)
                _through_softmax(floats, _scales(partner, plane), _scales(other, plane), by_query, scale)
            else:
                _fold(floats, _scales(partner, plane))
            _quantize(floats)
            turned = (other if is_scores_gradient else partner) + 2 * plane
            _products(turned, plane, pitch, TILE, words + _PAIRS, real, words)
            for feature in range(pitch):
                for i in range(TILE):
                    at = feature * TILE + i
                    earlier = floats[_TOTALS + at] * floats[_SHRINK + i]
                    floats[_TOTALS + at] = fma(F(words[_SUMS + at]), floats[_STEP + i], earlier)
        for i in range(TILE):
            factor = F(1)
            if sweep == Sweep.OUTPUT:
                runs = floats + _RUNS + i
                total = (runs[0] + runs[TILE]) + (runs[2 * TILE] + runs[3 * TILE])
                factor = F(0) if total == 0 else F(1) / total
                found[2 * item * TILE + i], found[(2 * item + 1) * TILE + i] = floats[_TOP + i], factor
            target = out + example * out_example + head * out_head + (start + i) * out_token
            for feature in range(depth if i < real else 0):
                target[feature] = floats[_TOTALS + feature * TILE + i] * factor


@inline
def _scales(tile: I32, plane: int) -> Any:
    return pointer_to(np.float32, tile + 4 * plane)


@inline
def _take_own(tile: I32, pitch: int, pairs: I32, scales: F32, factor: Any) -> None:
    right_pairs(tile + 32 * pitch, tile + 48 * pitch, pairs, TILE * pitch)
    for i in range(TILE):
        scales[i] = _scales(tile, 16 * pitch)[i] * factor


@inline
def _products(codes: I32, plane: int, rows: int, terms: int, right: I32, lanes: int, words: I32) -> None:
    left_pairs(codes, codes + plane, words + _LEFT, rows * terms)
    for lane in range(0, lanes, COLUMNS):
        for row in range(0, rows, ROWS):
            factors = (
                words + _LEFT + row * terms,
                terms,
                CHUNK_TERMS,
                right + lane,
                TILE,
                terms // CHUNK_TERMS,
            )
            store_sums(factors, words + _SUMS + row * TILE + lane, TILE)


@inline
def _score(
    floats: F32, scales: F32, by_query: bool, scale: Any, real: int, count: int, gap: int, lead: int
) -> None:
    """`gap` leads from the first own token to the first other one. A query sees `lead` keys past itself."""
    sums = pointer_to(np.int32, floats + _SUMS)
    for j in range(TILE):
        low, high = (max(0, j + gap - lead), real) if by_query else (0, min(real, j + gap + lead + 1))
        first, end = np.int32(min(low, TILE)), np.int32(max(high, 0) if j < count else 0)
        theirs = scales[j] if by_query else scales[j] * scale
        for i in range(TILE):
            ours, at = floats[_SCALE + i], j * TILE + i
            of_query, of_key = (ours, theirs) if by_query else (theirs, ours)
            score = fma(F(sums[at]) * of_query, of_key, floats[_SHIFTS + at])
            floats[_SCORES + at] = score if (first <= np.int32(i)) & (np.int32(i) < end) else F(-np.inf)


@inline
def _soften(floats: F32) -> None:
    """Raise each query's top, and turn scores into weights. Each run of 16 keys has a sum of its own."""
    for i in range(TILE):
        floats[_SHRINK + i] = floats[_TOP + i]
    for j in range(TILE):
        for i in range(TILE):
            score, top = floats[_SCORES + j * TILE + i], floats[_TOP + i]
            floats[_TOP + i] = score if score > top else top
    for i in range(TILE):
        floats[_SHRINK + i] = _weight(floats[_SHRINK + i] - floats[_TOP + i])
    for run in range(4):
        for i in range(TILE):
            floats[_RUNS + run * TILE + i] *= floats[_SHRINK + i]
    for j in range(TILE):
        for i in range(TILE):
            weight = _weight(floats[_SCORES + j * TILE + i] - floats[_TOP + i])
            floats[_SCORES + j * TILE + i] = weight
            floats[_RUNS + (j >> 4) * TILE + i] += weight


@inline
def _recall(floats: F32, known: F32, by_query: bool) -> None:
    """Turn scores into probabilities."""
    for j in range(TILE):
        their_top, their_inverse = (F(0), F(0)) if by_query else (known[j], known[TILE + j])
        for i in range(TILE):
            top, inverse = floats[_TOP + i], floats[_INVERSE + i]
            top, inverse = (top, inverse) if by_query else (their_top, their_inverse)
            floats[_SCORES + j * TILE + i] = _weight(floats[_SCORES + j * TILE + i] - top) * inverse


@inline
def _fold(floats: F32, scales: F32) -> None:
    for j in range(TILE):
        scale = scales[j]
        for i in range(TILE):
            weight = floats[_SCORES + j * TILE + i]
            folded = (weight * floats[_KEPT + j * TILE + i]) * scale
            floats[_SCORES + j * TILE + i] = F(0) if weight == 0 else folded


@inline
def _through_softmax(floats: F32, partner: F32, scales: F32, by_query: bool, scale: Any) -> None:
    """Turn probabilities into the scores' gradients. `partner` has the scales, and dots, of V or G."""
    sums = pointer_to(np.int32, floats + _SUMS)
    for j in range(TILE):
        theirs, their_dot, factor = partner[j], partner[TILE + j], scales[j] * scale
        for i in range(TILE):
            ours, dot, at = floats[_SECOND_SCALE + i], floats[_DOT + i], j * TILE + i
            of_query, of_key, dot = (ours, theirs, dot) if by_query else (theirs, ours, their_dot)
            change = ((F(sums[at]) * of_query) * of_key) * floats[_KEPT + at]
            weight = floats[_SCORES + at]
            folded = (weight * (change - dot)) * factor
            floats[_SCORES + at] = F(0) if weight == 0 else folded


@inline
def _quantize(floats: F32) -> None:
    words = pointer_to(np.int32, floats)
    for i in range(TILE):
        words[_LARGEST + i] = 0
    for j in range(TILE):
        for i in range(TILE):
            words[_LARGEST + i] = max(words[_LARGEST + i], magnitude(floats[_SCORES + j * TILE + i]))
    for i in range(TILE):
        floats[_STEP + i], floats[_LARGEST + i] = scale_of(words[_LARGEST + i])
    for j in range(TILE):
        for i in range(TILE):
            hi, lo = halves(floats[_SCORES + j * TILE + i], floats[_LARGEST + i], j)
            words[_PAIRS + j * TILE + i] = right_pair(hi, lo)
