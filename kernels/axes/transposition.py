"""Transpose a stack of matrices, in tiles that read and write whole cache lines."""

from mesh.kernels.common.tile import transpose_four
from mesh.kernels.core.jit import F32, Team, blocks, share
from mesh.kernels.core.manifest import kernel

_WHOLE, _TILE = "outer * rows * columns", 32


@kernel(
    f"outer * blocks(rows, {_TILE}) * blocks(columns, {_TILE})", reads={"x": _WHOLE}, writes={"y": _WHOLE}
)
def transpose(team: Team, x: F32, y: F32, outer: int, rows: int, columns: int) -> None:
    """x is (outer, rows, columns)."""
    down, across = blocks(rows, _TILE), blocks(columns, _TILE)
    for item in share(team, outer * down * across):
        matrix, tile = divmod(item, down * across)
        # The short side goes round first, so that few pages are open at a time.
        top, left = (tile % down, tile // down) if rows < columns else (tile // across, tile % across)
        height, width = min(_TILE, rows - top * _TILE), min(_TILE, columns - left * _TILE)
        source = x + (matrix * rows + top * _TILE) * columns + left * _TILE
        target = y + (matrix * columns + left * _TILE) * rows + top * _TILE
        for i in range(0, height - 3, 4):
            for j in range(0, width - 3, 4):
                transpose_four(source + i * columns + j, columns, team.scratch + j * _TILE + i, _TILE)
        for i in range(height):
            for j in range(width & -4 if i < height & -4 else 0, width):
                team.scratch[j * _TILE + i] = source[i * columns + j]
        for j in range(width):
            for i in range(height):
                target[j * rows + i] = team.scratch[j * _TILE + i]
