"""Sine and cosine in float64 for tables and schedules, with bits that depend on no libm."""

import math


def sin_pi(x: float) -> float:
    """sin(pi x), by its Taylor series on [-1/2, 1/2]."""
    turns = round(x)
    angle = math.pi * (x - turns)
    series = 1.0
    for n in range(24, 0, -2):
        series = 1 - series * angle * angle / (n * (n + 1))
    return (-angle if turns % 2 else angle) * series


def cos_pi(x: float) -> float:
    return sin_pi(x + 0.5)
