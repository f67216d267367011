"""Counter-based randomness: each draw is a function of a key and a place. Twin: counter.cuh."""

import functools
from typing import Any

import numpy as np

from mesh.kernels.core.backend import Array, Floats
from mesh.kernels.core.jit import inline

U = np.uint64
_FEISTEL_ROUNDS = 6
_MASK = 2**64 - 1
_DRAWS_AT_ONCE = 1 << 16


def _draw(key: Any, place: Any) -> Any:
    """Output number `place` of SplitMix64 seeded with `key`. Both are uint64, or arrays of it."""
    z = key + (place + U(1)) * U(0x9E3779B97F4A7C15)
    z = (z ^ (z >> U(30))) * U(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> U(27))) * U(0x94D049BB133111EB)
    return z ^ (z >> U(31))


draw = inline(_draw)


def draw_once(key: int, place: int) -> int:
    """`draw`, for Python's own integers."""
    z = key + (place + 1) * 0x9E3779B97F4A7C15 & _MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
    return z ^ z >> 31


def derive_key(seed: int, *places: int) -> int:
    """A key for one use of a seed. It is odd, so never 0, and fits int64."""
    return functools.reduce(draw_once, places, seed) >> 1 | 1


def uniform(key: int, count: int, bound: float) -> Floats:
    """(u / 2^23 - 1) bound, where u is the top 24 bits of each draw."""
    values = np.empty(count, np.float32)
    for start in range(0, count, _DRAWS_AT_ONCE):
        places = np.arange(start, min(count, start + _DRAWS_AT_ONCE), dtype=U)
        top = (_draw(U(key), places) >> U(40)).astype(np.float32)
        values[start : start + top.size] = (top * np.float32(2.0**-23) - np.float32(1)) * np.float32(bound)
    return values


def shuffled_range(key: int, start: int, end: int, count: int) -> Array:
    """`shuffled` for a stretch of places, on the host."""
    half = U(max(1, ((count - 1).bit_length() + 1) // 2))
    mask, values = (U(1) << half) - U(1), np.arange(start, end, dtype=U)
    walking = np.arange(len(values))
    while walking.size:
        left, right = values[walking] >> half, values[walking] & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (_draw(U(key), right * U(_FEISTEL_ROUNDS) + U(turn)) & mask)
        values[walking] = left << half | right
        walking = walking[values[walking] >= U(count)]
    return values.astype(np.int64)


@inline
def shuffled(key: int, place: int, count: int) -> Any:
    """A permutation of range(count), or the identity for key 0.

    A Feistel network permutes the next power of four, and is applied again until it lands in range.
    """
    if key == 0:
        return np.int64(place)
    half = U(1)
    while U(1) << (half + half) < U(count):
        half += U(1)
    mask, value = (U(1) << half) - U(1), U(place)
    while True:
        left, right = value >> half, value & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (draw(U(key), right * U(_FEISTEL_ROUNDS) + U(turn)) & mask)
        value = left << half | right
        if value < U(count):
            return np.int64(value)
