"""Elementary functions, as polynomials with the same bits everywhere. Twin: elementary.cuh."""

from typing import Any

import numpy as np

from mesh.kernels.core.jit import F, fma, from_bits, inline, to_bits

_LOG2_E = F(1.44269502)
# ln 2 in two parts; the first has few enough bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = F(0.693359375), F(-2.12194442e-4)
# Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
_ROUNDER = F(12582912.0)
_SQRT_HALF_BITS = 0x3F3504F3
_SMALLEST_NORMAL = F(2.0**-126)
_INFINITY, _NAN = F("inf"), F("nan")


@inline
def exp(x: Any) -> Any:
    """x = n ln 2 + r; the degree-7 Taylor polynomial in r; times 2^n in two halves, to reach subnormals."""
    x = F(-104) if x < F(-104) else x
    x = F(89) if x > F(89) else x
    shifted = fma(x, _LOG2_E, _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    p = fma(F(1) / F(5040), r, F(1) / F(720))
    p = fma(p, r, F(1) / F(120))
    p = fma(p, r, F(1) / F(24))
    p = fma(p, r, F(1) / F(6))
    p = fma(p, r, F(0.5))
    p = fma(p, r, F(1))
    p = fma(p, r, F(1))
    power = to_bits(shifted) - to_bits(_ROUNDER)
    half = power >> 1
    return (p * from_bits((half + 127) << 23)) * from_bits((power - half + 127) << 23)


@inline
def log(x: Any) -> Any:
    """x = 2^n (1 + f) with 1 + f near 1; the atanh series in s = f / (2 + f)."""
    tiny = x < _SMALLEST_NORMAL
    bits = to_bits(x * F(8388608) if tiny else x)
    power = (bits - _SQRT_HALF_BITS) >> 23
    f = from_bits(bits - (power << 23)) - F(1)
    n = F(power - 23 if tiny else power)
    s = f / (F(2) + f)
    z = s * s
    p = fma(F(2) / F(9), z, F(2) / F(7))
    p = fma(p, z, F(2) / F(5))
    p = fma(p, z, F(2) / F(3))
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, fma(-s, fma(-p, z, f), f)))
    result = result if x < _INFINITY else x
    result = -_INFINITY if x == F(0) else result
    return _NAN if x < F(0) else result


@inline
def tanh(x: Any) -> Any:
    """Below 0.625, x + x z P(z) with z = x x and a minimax P. Above, 1 - 2 / (exp(2 x) + 1)."""
    size = abs(x)
    z = size * size
    p = fma(F(-0.005716967), z, F(0.02065052))
    p = fma(p, z, F(-0.053743478))
    p = fma(p, z, F(0.13331491))
    p = fma(p, z, F(-0.33333284))
    far = F(1) - F(2) / (exp(size + size) + F(1))
    return np.copysign(fma(p * z, size, size) if size < F(0.625) else far, x)


@inline
def logistic(x: Any) -> Any:
    return F(1) / (F(1) + exp(-x))


@inline
def normal(x: Any) -> tuple[Any, Any]:
    """The standard normal's distribution and density.

    The tail beyond |x| is exp(-x x / 2) t P(t), with t = 1 / (1 + 0.3125 |x|) and a minimax P.
    """
    bell, t = exp(F(-0.5) * (x * x)), F(1) / fma(abs(x), F(0.3125), F(1))
    p = fma(F(0.03532711), t, F(-0.13579834))
    p = fma(p, t, F(0.14035009))
    p = fma(p, t, F(-0.0045161704))
    p = fma(p, t, F(0.1053984))
    p = fma(p, t, F(0.10967347))
    p = fma(p, t, F(0.12490318))
    p = fma(p, t, F(0.124662355))
    tail = bell * (t * p)
    return (tail if x < F(0) else F(1) - tail), bell * F(0.3989423)
