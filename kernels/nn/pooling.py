"""Max pooling. A window's winner is its first largest element or its last NaN, as in PyTorch."""

import numpy as np

from mesh.kernels.core.jit import F32, I32, F, Team, is_same, share
from mesh.kernels.core.manifest import kernel

_LARGE, _SMALL = "images * height * width * channels", "images * out_height * out_width * channels"


@kernel(f"blocks({_SMALL})", reads={"x": _LARGE, "judge": _LARGE}, writes={"y": _SMALL, "winners": _SMALL})
def pool(
    team: Team, x: F32, judge: F32, y: F32, winners: I32, images: int, height: int, width: int, channels: int,
    out_height: int, out_width: int, size: int, stride: int,
) -> None:  # fmt: skip
    """Take from x where `judge` wins: the same tensor in a forward pass. A winner is a pixel's number."""
    for line in share(team, images * out_height):
        image = line // out_height * height * width * channels
        for column in range(out_width):
            at, corner = (line * out_width + column) * channels, (line % out_height * width + column) * stride
            best, winner = y + at, winners + at
            for j in range(channels):
                best[j], winner[j] = judge[image + corner * channels + j], corner
            for down in range(size):
                for pixel in range(corner + down * width, corner + down * width + size):
                    source = judge + image + pixel * channels
                    for j in range(channels):
                        value, held, holder = source[j], best[j], winner[j]
                        wins = (value > held) | (value != value)
                        best[j], winner[j] = value if wins else held, np.int32(pixel) if wins else holder
            if not is_same(x, judge):
                for j in range(channels):
                    best[j] = x[image + winner[j] * channels + j]


@kernel(f"blocks({_LARGE})", reads={"g": _SMALL, "winners": _SMALL}, writes={"out": _LARGE})
def unpool(
    team: Team, g: F32, winners: I32, out: F32, images: int, height: int, width: int, channels: int,
    out_height: int, out_width: int, size: int, stride: int,
) -> None:  # fmt: skip
    """Each element sums, from zero and in the windows' order, the gradients of those that it won."""
    for image in share(team, images):
        target = out + image * height * width * channels
        for j in range(height * width * channels):
            target[j] = F(0)
        for window in range(image * out_height * out_width, (image + 1) * out_height * out_width):
            for j in range(channels):
                target[winners[window * channels + j] * channels + j] += g[window * channels + j]
