"""Put images, as (images, height, width, channels), into a frame of their own edges."""

from mesh.kernels.core.jit import F32, F, Team, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor

_INNER, _OUTER = "images * height * width * channels", "images * outer_height * outer_width * channels"


def pad(x: Tensor, framed: Tensor, top: int, left: int) -> Launch:
    _check(x, framed, top, left)
    return _pad(x, framed, *x.shape, *framed.shape[1:3], top, left)


def unpad(framed: Tensor, x: Tensor, top: int, left: int) -> Launch:
    """The transpose: each pixel sums its copies from zero, row by row."""
    _check(x, framed, top, left)
    return _unpad(framed, x, *x.shape, *framed.shape[1:3], top, left)


def _check(x: Tensor, framed: Tensor, top: int, left: int) -> None:
    assert 0 <= top <= framed.shape[1] - x.shape[1] and 0 <= left <= framed.shape[2] - x.shape[2]


@kernel(
    "blocks(images * outer_height * outer_width * blocks(channels, 4))",
    reads={"x": _INNER},
    writes={"framed": _OUTER},
)
def _pad(
    team: Team, x: F32, framed: F32, images: int, height: int, width: int, channels: int,
    outer_height: int, outer_width: int, top: int, left: int,
) -> None:  # fmt: skip
    line, before, outer_line = width * channels, left * channels, outer_width * channels
    for image in share(team, images):
        for row in range(outer_height):
            source = x + (image * height + min(max(row - top, 0), height - 1)) * line
            target = framed + (image * outer_height + row) * outer_line
            for j in range(before):
                target[j] = source[j % channels]
            for j in range(line):
                target[before + j] = source[j]
            for j in range(before + line, outer_line):
                target[j] = source[line - channels + j % channels]


@kernel(f"blocks({_INNER})", reads={"framed": _OUTER}, writes={"x": _INNER})
def _unpad(
    team: Team, framed: F32, x: F32, images: int, height: int, width: int, channels: int,
    outer_height: int, outer_width: int, top: int, left: int,
) -> None:  # fmt: skip
    for line in share(team, images * height):
        image, y = line // height, line % height
        for column in range(width):
            target = x + (line * width + column) * channels
            for j in range(channels):
                target[j] = F(0)
            for row in range(y + top if y else 0, y + top + 1 if y < height - 1 else outer_height):
                end = column + left + 1 if column < width - 1 else outer_width
                for place in range(column + left if column else 0, end):
                    source = framed + ((image * outer_height + row) * outer_width + place) * channels
                    for j in range(channels):
                        target[j] += source[j]
