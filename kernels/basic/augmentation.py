"""Flip and crop images, keyed by the step's noise key, the augmentation's stream and the example's place."""

from typing import Any

import numpy as np

from mesh.kernels.basic.batches import NOISE, START
from mesh.kernels.common.counter import U, draw, draw_once
from mesh.kernels.core.backend import Floats
from mesh.kernels.core.jit import F32, I64, F, Team, share
from mesh.kernels.core.manifest import kernel

#: This keeps the draws apart from dropout's.
_PURPOSE = 1 << 40
_SIZE = "examples * height * width * channels"


@kernel(f"blocks({_SIZE})", reads={"x": _SIZE, "cursor": "4"}, writes={"y": _SIZE})
def augment(
    team: Team, x: F32, cursor: I64, y: F32, examples: int, height: int, width: int, channels: int,
    stream: int, pad: int,
) -> None:  # fmt: skip
    """Without `pad`, mirror each image whose draw has its top bit set. With it, the draw's halves, modulo
    2 pad + 1, say where the crop starts in the image with a frame of so many zeros."""
    key, line = draw(draw(U(cursor[NOISE]), U(_PURPOSE)), U(stream)), width * channels
    for example in share(team, examples):
        bits = draw(key, U(cursor[START] + example))
        down: Any = np.int64(bits >> U(32)) % (2 * pad + 1) - pad
        across = np.int64(bits & U(0xFFFFFFFF)) % (2 * pad + 1) - pad
        mirrors = pad == 0 and bits >> U(63) == U(1)
        for row in range(height):
            source, target = x + (example * height + row + down) * line, y + (example * height + row) * line
            for column in range(width):
                other = width - 1 - column if mirrors else column + across
                is_inside = 0 <= row + down < height and 0 <= other < width
                for j in range(channels):
                    target[column * channels + j] = source[other * channels + j] if is_inside else F(0)


def augment_on_host(images: Floats, noise_key: int, start: int, stream: int, pad: int) -> Floats:
    """`augment`, without a compiler."""
    key, (height, width) = draw_once(draw_once(noise_key, _PURPOSE), stream), images.shape[1:3]
    framed, out = np.pad(images, ((0, 0), (pad, pad), (pad, pad), (0, 0))), np.empty_like(images)
    for example, image in enumerate(framed):
        bits = draw_once(key, start + example)
        top, left = (half % (2 * pad + 1) for half in divmod(bits, 1 << 32))
        crop = image[top : top + height, left : left + width]
        out[example] = crop[:, ::-1] if not pad and bits >> 63 else crop
    return out
