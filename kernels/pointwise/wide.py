"""Elementary functions in float64, for arguments from float32. They are good to about 11 digits."""

import math

import numpy as np

from mesh.kernels.core.jit import inline
from mesh.kernels.pointwise.language import INFINITY, NAN, Double, exponent, polynomial, power_of_two

PI, LN2 = math.pi, float.fromhex("0x1.62e42fefa39efp-1")
_SQRT2, _TWO_BY_ROOT_PI = math.sqrt(2), 2 / math.sqrt(PI)

# Taylor series, from the highest power down.
_EXP = tuple(1 / math.factorial(n) for n in range(11, 0, -1))
_ATANH = tuple(1 / n for n in range(17, 0, -2))
_ATAN = tuple((-1) ** n / (2 * n + 1) for n in range(14, -1, -1))
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(8, -1, -1))
_ERF = tuple((-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13, -1, -1))
# A Chebyshev fit of erfc(x) exp(x x) (x + 3) in u = (x - 3) / (x + 3), for x from 1 to 11.
_ERFC = (
    *(1.9994828974345144e-05, 9.486825328325601e-05, -0.00027092043199852887, -0.0005446163353900283),
    *(0.003032698698083037, -0.0012129277863808937, -0.02682709145336021, 0.11952779411743326),
    *(-0.31046726807118147, 0.5902283563129185, -0.8833944530959734, 1.0740069070915095),
)
# 2 / pi in pieces of 28 bits, so that a piece's product with a float32 is exact.
_P0, _P1, _P2, _P3, _P4, _P5, _P6, _P7 = map(
    float.fromhex,
    (
        *("0x1.45f306cp-1", "0x1.c9c882ap-29", "0x1.4fe13a8p-59", "0x1.f47d4dp-86"),
        *("0x1.bb81b6cp-113", "0x1.4acc9ep-143", "0x1.0e4107cp-170", "0x1.ca2c756p-197"),
    ),
)


@inline
def _scaled_exp(x: Double, less: Double) -> Double:
    """exp(x) - less."""
    x = -700.0 if x < -700.0 else 700.0 if x > 700.0 else x
    n = np.rint(x * (1.0 / LN2))
    r = x - n * LN2
    scale = power_of_two(n)
    return scale * (r * polynomial(r, _EXP)) + (scale - less)


@inline
def exp(x: Double) -> Double:
    return _scaled_exp(x, 0.0)


@inline
def expm1(x: Double) -> Double:
    return np.copysign(_scaled_exp(x, 1.0), x)


@inline
def log(x: Double) -> Double:
    n = exponent(x * _SQRT2)
    m = x * power_of_two(-n)
    s = (m - 1.0) / (m + 1.0)
    z = s * s
    result = n * LN2 + (s + s) * polynomial(z, _ATANH)
    result = result if x < INFINITY else x
    return NAN if x < 0.0 else -INFINITY if x == 0.0 else result


@inline
def log1p(x: Double) -> Double:
    far = log(1.0 + x)
    return x - 0.5 * (x * x) if abs(x) < 1e-6 else far


@inline
def _modulo_four(x: Double) -> Double:
    return x - 4.0 * np.rint(0.25 * x)


@inline
def _add_turns(rest: Double, term: Double) -> Double:
    return _modulo_four(rest + _modulo_four(term))


@inline
def _quarter_turns(x: Double, start: Double) -> Double:
    """start + x 2 / pi, modulo 4. Large terms cancel exactly before the small ones come."""
    turns = _add_turns(_add_turns(start, x * _P0), x * _P1)
    turns = _add_turns(_add_turns(_add_turns(turns, x * _P2), x * _P3), x * _P4)
    return _add_turns(_add_turns(_add_turns(turns, x * _P5), x * _P6), x * _P7)


@inline
def sine_of_turns(turns: Double) -> Double:
    """sin(turns pi / 2), for at most one quarter turn either way."""
    angle = turns * (0.5 * PI)
    z = angle * angle
    return angle * polynomial(z, _SINE)


@inline
def sine(x: Double, shift: Double) -> Double:
    """sin(x + shift pi / 2). Past a quarter turn, it is measured from the nearer zero, half a turn on."""
    near = _quarter_turns(x, shift)
    far = _quarter_turns(x, shift - 2.0)
    return sine_of_turns(near if abs(near) <= 1.0 else -far)


@inline
def atan2(y: Double, x: Double) -> Double:
    is_steep = abs(y) > abs(x)
    ratio = abs(x / y) if is_steep else abs(y / x)
    ratio = ratio if abs(x) != abs(y) else 0.0 if y == 0.0 else 1.0
    is_far = ratio > _SQRT2 - 1.0
    t = (ratio - 1.0) / (ratio + 1.0) if is_far else ratio
    z = t * t
    angle = t * polynomial(z, _ATAN) + (0.25 * PI if is_far else 0.0)
    angle = 0.5 * PI - angle if is_steep else angle
    return np.copysign(PI - angle if np.copysign(1.0, x) < 0.0 else angle, y)


@inline
def _erf_below_one(x: Double) -> Double:
    z = x * x
    return _TWO_BY_ROOT_PI * x * polynomial(z, _ERF)


@inline
def _erfc_above_one(x: Double) -> Double:
    x = 11.0 if x > 11.0 else x
    part = 1.0 / (x + 3.0)
    u = (x - 3.0) * part
    return exp(-(x * x)) * part * polynomial(u, _ERFC)


@inline
def erf(x: Double) -> Double:
    near = _erf_below_one(x)
    far = np.copysign(1.0 - _erfc_above_one(abs(x)), x)
    return near if abs(x) < 1.0 else far


@inline
def erfc(x: Double) -> Double:
    near = 1.0 - _erf_below_one(x)
    tail = _erfc_above_one(abs(x))
    return near if abs(x) < 1.0 else tail if x > 0.0 else 2.0 - tail


@inline
def _closer_to_erfinv(w: Double, y: Double) -> Double:
    """One step of Halley's method."""
    step = (erf(w) - y) / (_TWO_BY_ROOT_PI * exp(-(w * w)))
    return w - step / (1.0 + w * step)


@inline
def erfinv(y: Double) -> Double:
    """From Winitzki's estimate."""
    size = abs(y)
    depth = log((1.0 - size) * (1.0 + size))
    middle = 2.0 / (PI * 0.147) + 0.5 * depth
    w = np.sqrt(abs(np.sqrt(middle * middle - depth / 0.147) - middle))
    w = _closer_to_erfinv(_closer_to_erfinv(w, size), size)
    return np.copysign(INFINITY if size == 1.0 else w, y)
