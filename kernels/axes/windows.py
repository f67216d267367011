"""Max pooling over any windows of (outer, height, width, inner), which a table for each axis gives.

A table is n + 1 starts and then the places, and item i has the places from its start up to the next.
"""

from mesh.kernels.core.jit import F32, I32, I64, F, Team, share
from mesh.kernels.core.manifest import kernel

_LARGE, _SMALL = "outer * height * width * inner", "outer * out_height * out_width * inner"
_TABLES = {"down": "down_size", "across": "across_size"}


@kernel(f"blocks({_SMALL})", reads={"x": _LARGE, **_TABLES}, writes={"y": _SMALL, "winners": _SMALL})
def largest(
    team: Team, x: F32, down: I32, across: I32, y: F32, winners: I64, outer: int, height: int, width: int,
    out_height: int, out_width: int, inner: int, down_size: int, across_size: int,
) -> None:  # fmt: skip
    """The tables have each window's pixels. The first largest or the last NaN wins, as in PyTorch."""
    for line in share(team, outer * out_height):
        image, row = x + line // out_height * height * width * inner, line % out_height
        for column in range(out_width):
            at, first = (line * out_width + column) * inner, down[down[row]] * width + across[across[column]]
            best, winner = y + at, winners + at
            if inner == 1:
                top, holder = image[first], first
                for one in range(down[row], down[row + 1]):
                    for other in range(across[column], across[column + 1]):
                        pixel = down[one] * width + across[other]
                        wins = (image[pixel] > top) | (image[pixel] != image[pixel])
                        # As arithmetic, since a branch would be mispredicted.
                        holder += (pixel - holder) * wins
                        top = image[holder]
                best[0], winner[0] = top, holder
                continue
            for j in range(inner):
                best[j], winner[j] = image[first * inner + j], first
            for one in range(down[row], down[row + 1]):
                for other in range(across[column], across[column + 1]):
                    pixel = down[one] * width + across[other]
                    for j in range(inner):
                        value, top, holder = image[pixel * inner + j], best[j], winner[j]
                        wins = (value > top) | (value != value)
                        best[j], winner[j] = value if wins else top, pixel if wins else holder


@kernel(f"blocks({_LARGE})", reads={"g": _SMALL, "winners": _SMALL, **_TABLES}, writes={"out": _LARGE})
def to_winners(
    team: Team, g: F32, down: I32, across: I32, winners: I64, out: F32, outer: int, height: int, width: int,
    out_height: int, out_width: int, inner: int, down_size: int, across_size: int,
) -> None:  # fmt: skip
    """Each pixel sums, from zero and in the windows' order, the gradients of those that it won.

    The tables have each pixel's windows, and only the GPU needs them.
    """
    pixels, windows = height * width, out_height * out_width
    for image in share(team, outer):
        target = out + image * pixels * inner
        for j in range(pixels * inner):
            target[j] = F(0)
        for window in range(image * windows, (image + 1) * windows):
            for j in range(inner):
                winner = winners[window * inner + j]
                if winner >= 0 and winner < pixels:
                    target[winner * inner + j] += g[window * inner + j]
