"""A quick checksum of a vector's bits: a 64-bit sum for each row, of every word times an odd number.

Any change to one word changes its row's sum, and one to several does so but for a chance of 2^-32 or less.
"""

from functools import cache

import numpy as np

from mesh.kernels.common.counter import draw_once
from mesh.kernels.core.backend import Array, Floats
from mesh.kernels.core.jit import F32, I64, Team, blocks, pointer_to, share
from mesh.kernels.core.manifest import kernel

ROW = 8192


@cache
def multipliers() -> Array:
    return np.array([draw_once(1, place) | 1 for place in range(ROW)], np.uint64).view(np.int64)


def sums_on_host(x: Floats) -> Array:
    """What the kernel gives, for any thread."""
    words = np.pad(x.view(np.uint32), (0, -x.size % ROW)).reshape(-1, ROW)
    return np.array([row @ multipliers() for row in words], np.int64)


@kernel(
    f"blocks(size, {ROW})", reads={"x": "size", "factors": str(ROW)}, writes={"out": f"blocks(size, {ROW})"}
)
def row_sums(team: Team, x: F32, factors: I64, out: I64, size: int) -> None:
    for row in share(team, blocks(size, ROW)):
        words, total = pointer_to(np.uint32, x + row * ROW), 0
        for j in range(min(ROW, size - row * ROW)):
            total += np.int64(words[j]) * factors[j]
        out[row] = total
