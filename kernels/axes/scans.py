"""Running sums and products. Each line is one chain in float64, of which every step is rounded for `out`."""

import numpy as np

from mesh.kernels.core.jit import F32, Team, blocks, pointer_to, share
from mesh.kernels.core.manifest import kernel

_WHOLE, _TILE = "outer * length * inner", 512


@kernel("blocks(outer * inner, 64)", block="64", reads={"x": _WHOLE}, writes={"out": _WHOLE})
def scan(team: Team, x: F32, out: F32, outer: int, length: int, inner: int, multiplies: int) -> None:
    tiles, totals = blocks(inner, _TILE), pointer_to(np.float64, team.scratch)
    for item in share(team, outer * tiles):
        left = item % tiles * _TILE
        width = min(_TILE, inner - left)
        for j in range(width):
            totals[j] = multiplies
        for row in range(length):
            at = (item // tiles * length + row) * inner + left
            for j in range(width):
                totals[j] = totals[j] * x[at + j] if multiplies else totals[j] + x[at + j]
                out[at + j] = totals[j]
