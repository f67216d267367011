"""For each output of pooling, interpolation or padding along an axis: the places that it reads, weighted."""

import math
from collections.abc import Callable

import numpy as np

from mesh.views.pytorch.exact.table import require

#: A list of (place, weight) for each output.
Rows = list[list[tuple[int, float]]]
# PyTorch finds an output's source in float32, and the choice of pixels must be the same.
F = np.float32


def pooled_length(
    rounds_up: bool, length: int, size: int, stride: int, padding: int, dilation: int = 1
) -> int:
    require(min(size, stride, dilation) > 0, "kernel size, stride and dilation must be positive")
    reach = (size - 1) * dilation + 1
    require(0 <= padding <= size // 2, "padding must be at most half of the kernel size")
    count = (length + 2 * padding - reach + (stride - 1) * rounds_up) // stride + 1
    count -= rounds_up and (count - 1) * stride >= length + padding
    require(count > 0, f"an input of {length} is too small for a kernel of {reach}")
    return count


def sliding(length: int, count: int, size: int, stride: int, padding: int, dilation: int) -> Rows:
    starts = (output * stride - padding for output in range(count))
    windows = (range(start, start + size * dilation, dilation) for start in starts)
    rows = [[(place, 1.0) for place in window if 0 <= place < length] for window in windows]
    require(all(rows), "a window has nothing but padding")
    return rows


def averaging(length: int, count: int, size: int, stride: int, padding: int, counts_padding: bool) -> Rows:
    rows = sliding(length, count, size, stride, padding, 1)
    padded = (min(size, length + 2 * padding - output * stride) for output in range(count))
    divisors = padded if counts_padding else map(len, rows)
    return [[(place, 1 / divisor) for place, _ in row] for row, divisor in zip(rows, divisors, strict=True)]


def adaptive(length: int, count: int) -> Rows:
    windows = (range(output * length // count, -(-(output + 1) * length // count)) for output in range(count))
    return [[(place, 1 / len(window)) for place in window] for window in windows]


def reflecting(length: int, count: int, before: int) -> Rows:
    return [[(length - 1 - abs(length - 1 - abs(output - before)), 1.0)] for output in range(count)]


def replicating(length: int, count: int, before: int) -> Rows:
    return [[(min(max(output - before, 0), length - 1), 1.0)] for output in range(count)]


def _step(length: int, count: int, factor: float | None, aligns: bool = False) -> np.float32:
    if aligns:
        return F(length - 1) / F(max(count - 1, 1)) if count > 1 else F(0)
    return F(1 / factor) if factor else F(length) / F(count)


def nearest(length: int, count: int, factor: float | None, offset: float) -> Rows:
    step = _step(length, count, factor)
    return [[(min(int(F(output + offset) * step), length - 1), 1.0)] for output in range(count)]


def _sources(length: int, count: int, factor: float | None, aligns: bool) -> list[float]:
    step, half = float(_step(length, count, factor, aligns)), 0.0 if aligns else 0.5
    return [(output + half) * step - half for output in range(count)]


def _triangle(distance: float) -> float:
    return max(1 - abs(distance), 0.0)


def _keys(distance: float, a: float) -> float:
    """Keys' cubic."""
    x = abs(distance)
    return ((a + 2) * x - (a + 3)) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * a if x < 2 else 0.0


def linear(length: int, count: int, factor: float | None, aligns: bool) -> Rows:
    if length == count:
        return replicating(length, count, 0)
    sources = (min(max(source, 0), length - 1) for source in _sources(length, count, factor, aligns))
    return [[(min(int(s) + tap, length - 1), _triangle(int(s) + tap - s)) for tap in (0, 1)] for s in sources]


def cubic(length: int, count: int, factor: float | None, aligns: bool) -> Rows:
    sources = _sources(length, count, factor, aligns)
    windows = ((source, range(math.floor(source) - 1, math.floor(source) + 3)) for source in sources)
    return [
        [(min(max(p, 0), length - 1), _keys(p - source, -0.75)) for p in window] for source, window in windows
    ]


def _smoothed(curve: Callable[[float], float], radius: int) -> Callable[..., Rows]:
    """With antialiasing, the curve widens as the image shrinks, and is cut at the edges."""

    def rows_of(length: int, count: int, factor: float | None, aligns: bool) -> Rows:
        step, rows = float(_step(length, count, factor, aligns)), []
        stretch = max(step, 1.0)
        for centre in (step * (output + 0.5) for output in range(count)):
            first, end = (int(centre + side * radius * stretch + 0.5) for side in (-1, 1))
            weights = {p: curve((p + 0.5 - centre) / stretch) for p in range(max(first, 0), min(end, length))}
            total = math.fsum(weights.values()) or 1.0
            rows.append([(place, weight / total) for place, weight in weights.items()])
        return rows

    return rows_of


smooth_linear, smooth_cubic = _smoothed(_triangle, 1), _smoothed(lambda distance: _keys(distance, -0.5), 2)
