"""Multiply one axis by a sparse matrix, and make that matrix for Lanczos resampling or average pooling."""

import math
from typing import NamedTuple

import numpy as np

from mesh.kernels.common.trigonometry import sin_pi
from mesh.kernels.core.backend import Array
from mesh.kernels.core.jit import F32, I32, F, Team, fma, share
from mesh.kernels.core.manifest import kernel


class Taps(NamedTuple):
    """Output o has the taps from starts[o] up to starts[o + 1]."""

    starts: Array
    places: Array
    weights: Array


def lanczos_taps(length: int, out_length: int, lobes: int, transposed: bool) -> Taps:
    """Weights are worked out in float64. Taps that clamp to one place stay apart, in their order."""
    ratio = length / out_length
    stretch = max(1, length // out_length)
    taps = []
    for output in range(out_length):
        centre = (output + 0.5) * ratio - 0.5
        places = range(math.floor(centre) + 1 - stretch * lobes, math.floor(centre) + stretch * lobes + 1)
        weights = [_window((place - centre) / stretch, lobes) for place in places]
        total = math.fsum(weights)
        taps += [
            (output, min(max(p, 0), length - 1), w / total) for p, w in zip(places, weights, strict=True)
        ]
    return _packed(taps, length if transposed else out_length, transposed)


def mean_taps(length: int, out_length: int, size: int, stride: int, transposed: bool) -> Taps:
    taps = [(output, output * stride + i, 1 / size) for output in range(out_length) for i in range(size)]
    return _packed(taps, length if transposed else out_length, transposed)


def _packed(taps: list[tuple[int, int, float]], results: int, transposed: bool) -> Taps:
    """Each tap is an output, a place in the input, and a weight."""
    if transposed:
        taps = sorted(((place, output, weight) for output, place, weight in taps), key=lambda tap: tap[0])
    owners, sources, values = zip(*taps, strict=True)
    starts = np.searchsorted(owners, np.arange(results + 1))
    return Taps(starts.astype(np.int32), np.array(sources, np.int32), np.array(values, np.float32))


def _window(z: float, lobes: int) -> float:
    if abs(z) >= lobes:
        return 0.0
    return lobes * sin_pi(z) * sin_pi(z / lobes) / (math.pi * z * math.pi * z) if z else 1.0


@kernel(
    "blocks(outer * out_length * inner)",
    reads={"x": "outer * length * inner", "starts": "out_length + 1", "places": "taps", "weights": "taps"},
    writes={"y": "outer * out_length * inner"},
)
def resample(
    team: Team, x: F32, starts: I32, places: I32, weights: F32, y: F32,
    outer: int, length: int, out_length: int, inner: int, taps: int,
) -> None:  # fmt: skip
    """Each result is one fma chain from zero over its taps."""
    for line in share(team, outer):
        for output in range(out_length):
            target = y + (line * out_length + output) * inner
            for j in range(inner):
                target[j] = F(0)
            for tap in range(starts[output], starts[output + 1]):
                source, weight = x + (line * length + places[tap]) * inner, weights[tap]
                for j in range(inner):
                    target[j] = fma(weight, source[j], target[j])
