"""How a block of floats becomes a scale and 16-bit codes. Twin: codes.cuh. See docs/arithmetic.md.

A code q is kept as two signed bytes, with q = 256 hi + lo. Two rows' sum is T = sum (256 hi hi' + hi lo' +
lo hi'), which fits int32 for a block, and stands for T scale scale'.
"""

from typing import Any

import numpy as np

from mesh.kernels.core.jit import F32, NAN, F, fma, from_bits, inline, to_bits

#: The terms that share a scale.
BLOCK = 128
# 127 x 256, so a block's largest value lies wholly in its high byte.
_LIMIT = F(32512)
_LEAST_BITS, _INFINITY_BITS = (127 - 100) << 23, 0x7F800000
_GOLDEN, _ONE_BITS = 0x9E3779B1, 0x3F800000
# Adding this rounds to a whole number q, and leaves q + 128 in the low 16 bits.
_ROUNDER = F(12582912 + 128)


@inline
def magnitude(x: Any) -> Any:
    """An int32 that compares as |x| does, with NaN above infinity."""
    return np.int32(to_bits(x) & 0x7FFFFFFF)


@inline
def largest(x: F32, count: int) -> Any:
    top = np.int32(0)
    for term in range(count):
        top = max(top, magnitude(x[term]))
    return top


@inline
def scale_of(top: Any) -> tuple[Any, Any]:
    """From a block's largest magnitude: its scale, and what turns its values into codes."""
    size = from_bits(top) if top < _INFINITY_BITS else NAN
    scale, inverse = size / (_LIMIT / F(16)), _LIMIT / size
    return (F(0), F(0)) if top < _LEAST_BITS else (scale, inverse)


@inline
def halves(x: Any, inverse: Any, term: int) -> tuple[Any, Any]:
    """hi and lo. The dither is a hash of the value and of its place in the block."""
    hashed = np.uint32(np.uint32(to_bits(x) + term) * np.uint32(_GOLDEN))
    dither = from_bits(np.int32(hashed >> np.uint32(9)) | _ONE_BITS) - F(1.5)
    bits = to_bits(fma(x, inverse, dither) + _ROUNDER)
    return np.int8(bits >> 8), np.int8(bits ^ 0x80)
