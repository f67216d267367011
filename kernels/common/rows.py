"""Reduce a row. Twin: rows.cuh.

A row's sum adds element j to slot j mod 1024, each slot starting from zero, and reduces the slots by the
fixed tree. Its extremes go by the order of the floats' bits, so +0 lies above -0.
"""

from typing import Any

import numpy as np

from mesh.kernels.core.jit import F32, F, from_bits, inline, to_bits

SLOTS = 1024
#: A whole tensor is summed as rows of this length, and their results in the same way.
CHUNK = 8192
#: The floats of scratch space that a row's sum uses.
SUM_SCRATCH = 2 * SLOTS
PLAIN, SQUARES, PRODUCTS, CENTRED_PRODUCTS = range(4)


@inline
def row_sum(x: F32, length: int, slots: F32) -> Any:
    return sum_terms(PLAIN, x, x, F(0), length, slots)


@inline
def sum_terms(kind: int, x: F32, other: F32, centre: Any, length: int, slots: F32) -> Any:
    """The terms are x, (x - centre) (x - centre), x other, or (x - centre) other, unfused."""
    count = min(length, SLOTS)
    for j in range(count):
        slots[j] = F(0) + term_of(kind, x, other, centre, j)
    for start in range(SLOTS, length, SLOTS):
        for j in range(min(length - start, SLOTS)):
            slots[j] += term_of(kind, x, other, centre, start + j)
    # Three levels of the tree at a time. No slot is -0, so padding with zeros changes nothing.
    while count > 1:
        sums = slots + count + 8
        for j in range(8):
            slots[count + j] = F(0)
        count = (count + 7) >> 3
        for j in range(count):
            s = slots + 8 * j
            sums[j] = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]))
        slots = sums
    return slots[0]


@inline
def term_of(kind: int, x: F32, other: F32, centre: Any, j: int) -> Any:
    if kind == SQUARES:
        return (x[j] - centre) * (x[j] - centre)
    if kind == CENTRED_PRODUCTS:
        return (x[j] - centre) * other[j]
    return x[j] * other[j] if kind == PRODUCTS else x[j]


@inline
def ordered(bits: Any) -> Any:
    """Between a float's bits and an int32 that compares as the float does; its own inverse."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@inline
def row_extreme(x: F32, length: int, largest: bool) -> Any:
    best = ordered(to_bits(x[0]))
    for j in range(length):
        key = ordered(to_bits(x[j]))
        best = max(best, key) if largest else min(best, key)
    return from_bits(ordered(best))
