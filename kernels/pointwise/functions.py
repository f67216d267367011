"""Arithmetic and elementary functions, as formulas. All are unfused, and a NaN stays one."""

import numpy as np

from mesh.kernels.common import elementary
from mesh.kernels.core.jit import F
from mesh.kernels.pointwise import wide
from mesh.kernels.pointwise.language import INFINITY, NAN, D, Single, formula


@formula
def add_product(a: Single, b: Single, c: Single, scale: Single) -> Single:
    return a + (scale * b) * c


@formula
def add_quotient(a: Single, b: Single, c: Single, scale: Single) -> Single:
    return a + (scale * b) / c


@formula
def lerp(start: Single, end: Single, weight: Single) -> Single:
    """From the nearer end, so that both ends are exact."""
    gap = end - start
    return start + weight * gap if abs(weight) < F(0.5) else end - gap * (F(1.0) - weight)


@formula
def divide(a: Single, b: Single) -> Single:
    return a / b


@formula
def fmod(a: Single, b: Single) -> Single:
    return np.fmod(a, b)


@formula
def clamp(x: Single, low: Single, high: Single) -> Single:
    """Of two zeros, x's is kept."""
    x = low if x < low or low != low else x
    return high if x > high or high != high else x


@formula
def sqrt(x: Single) -> Single:
    return np.sqrt(x)


@formula
def rsqrt(x: Single) -> Single:
    return F(1.0) / np.sqrt(x)


@formula
def exp(x: Single) -> Single:
    return elementary.exp(x)


@formula
def log(x: Single) -> Single:
    return elementary.log(x)


@formula
def tanh(x: Single) -> Single:
    return elementary.tanh(x)


@formula
def expm1(x: Single) -> Single:
    return wide.expm1(D(x))


@formula
def log1p(x: Single) -> Single:
    return wide.log1p(D(x))


@formula
def logarithm(x: Single, base: Single) -> Single:
    return wide.log(D(x)) / wide.log(D(base))


@formula
def power(x: Single, y: Single) -> Single:
    """With the special cases of C's pow."""
    size = wide.exp(D(y) * wide.log(abs(D(x))))
    size = 1.0 if y == 0.0 or x == 1.0 or (x == -1.0 and y == y) else size
    is_whole = np.floor(y) == y
    is_odd = is_whole and np.floor(F(0.5) * y) != F(0.5) * y
    size = np.copysign(size, D(x)) if is_odd else size
    return size if is_whole or x >= 0.0 or x == -INFINITY else NAN


@formula
def sine(x: Single, quarter_turns: Single) -> Single:
    """sin(x + quarter_turns pi / 2), for 0 or 1 of those."""
    result = wide.sine(D(x), D(quarter_turns))
    return D(x) if x == 0.0 and quarter_turns == 0.0 else result


@formula
def atan2(y: Single, x: Single) -> Single:
    return wide.atan2(D(y), D(x))


@formula
def sinh(x: Single) -> Single:
    return 0.5 * (wide.expm1(D(x)) - wide.expm1(-D(x)))


@formula
def cosh(x: Single) -> Single:
    return 0.5 * (wide.exp(D(x)) + wide.exp(-D(x)))


@formula
def erf(x: Single) -> Single:
    return wide.erf(D(x))


@formula
def erfc(x: Single) -> Single:
    return wide.erfc(D(x))


@formula
def erfinv(x: Single) -> Single:
    return wide.erfinv(D(x))


@formula
def box_muller(u: Single, v: Single, mean: Single, deviation: Single) -> Single:
    """A normal draw from two uniform ones below 1."""
    radius = np.sqrt(F(-2.0) * elementary.log(F(1.0) - u))
    return (radius * F(wide.sine_of_turns(2.0 * v - 1.0))) * deviation + mean
