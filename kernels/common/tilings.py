"""The shapes in which CUDA kernels are compiled, and the choice among them. None changes any bits."""

from typing import NamedTuple

from mesh.kernels.core.jit import blocks

_MULTIPROCESSORS = 132
# Every tile's depth divides this. A convolution spends no time on terms past its last.
_ANY_DEPTH = 96


class ThreadGroup(NamedTuple):
    """The threads that share one result or row. Manifests call their number `crowd`."""

    crowd: int


THREAD_GROUPS = (ThreadGroup(1), ThreadGroup(32))
ROW_GROUPS = (ThreadGroup(32), ThreadGroup(256))


def group_for_row(width: int) -> ThreadGroup:
    return ThreadGroup(32 if width <= 1024 else 256)


class Tile(NamedTuple):
    """A block's results and terms at a time; a thread's results; and the blocks on a multiprocessor."""

    tile_m: int
    tile_n: int
    depth: int
    each_m: int
    each_n: int
    resident: int


class Tiling(NamedTuple):
    tile_m: int
    tile_n: int
    depth: int
    each_m: int
    each_n: int
    resident: int
    a_along_k: bool
    b_along_k: bool
    #: Whether the factors are read four aligned neighbours at a time.
    quads: bool


TILES = (
    Tile(256, 128, 8, 16, 8, 1),
    Tile(64, 64, 16, 8, 4, 4),
    Tile(128, 32, 16, 8, 4, 4),
    Tile(128, 16, 16, 4, 4, 4),
    Tile(64, 32, 16, 4, 4, 4),
    Tile(32, 32, 32, 2, 4, 2),
    Tile(16, 32, 64, 2, 2, 2),
    Tile(16, 16, 64, 1, 2, 2),
)
TILINGS = [
    Tiling(*tile, a_along_k, b_along_k, quads)
    for tile in TILES
    for a_along_k in (False, True)
    for b_along_k in (False, True)
    for quads in (False, True)
]


def choose_tiling(
    stack: int, m: int, n: int, k: int, a_along_k: bool, b_along_k: bool, quads: bool
) -> Tiling:
    return Tiling(*_quickest(TILES, stack, m, n, k, 64), a_along_k, b_along_k, quads)


class Windowing(NamedTuple):
    tile_m: int
    tile_n: int
    depth: int
    each_m: int
    each_n: int
    resident: int
    quads: bool


SLIDE_TILES = (
    Tile(128, 64, 16, 8, 8, 3),
    Tile(128, 32, 16, 8, 4, 4),
    Tile(128, 16, 16, 4, 4, 5),
    Tile(32, 32, 32, 4, 4, 6),
)
CORRELATION_TILES = (
    Tile(96, 64, 24, 8, 8, 3),
    Tile(64, 64, 16, 8, 8, 6),
    Tile(32, 32, 32, 2, 4, 6),
    Tile(16, 32, 32, 2, 4, 8),
    Tile(16, 16, 32, 2, 2, 8),
)
SLIDES, CORRELATIONS = (
    [Windowing(*tile, quads) for tile in tiles for quads in (False, True)]
    for tiles in (SLIDE_TILES, CORRELATION_TILES)
)


def choose_slide(m: int, n: int, quads: bool) -> Windowing:
    return Windowing(*_quickest(SLIDE_TILES, 1, m, n, _ANY_DEPTH, 8), quads)


def choose_correlation(stack: int, m: int, n: int, quads: bool) -> Windowing:
    return Windowing(*_quickest(CORRELATION_TILES, stack, m, n, _ANY_DEPTH, 8), quads)


def _quickest(tiles: tuple[Tile, ...], stack: int, m: int, n: int, k: int, fetch_cost: int) -> Tile:
    def cost(tile: Tile) -> float:
        """The busiest multiprocessor's products and loads. The constants are fitted to timings on an H100."""
        count = stack * blocks(m, tile.tile_m) * blocks(n, tile.tile_n)
        results = blocks(count, _MULTIPROCESSORS) * tile.tile_m * tile.tile_n + 64 * tile.each_m * tile.each_n
        loads = 1 / tile.each_m + 1 / tile.each_n + fetch_cost / tile.tile_m + fetch_cost / tile.tile_n
        return results * blocks(k, tile.depth) * tile.depth * (1 + loads)

    return min(tiles, key=cost)
