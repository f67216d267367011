"""Run fixed16's kernels on PyTorch's tensors."""

import torch
from torch import Tensor

from mesh.kernels.core.tensor import Shape
from mesh.kernels.fixed16.attention import Attending, Sweep, attend, statistics_size
from mesh.kernels.fixed16.bricks import brick_words, quantize, quantize_windows, window_shape
from mesh.kernels.fixed16.tokens import quantize_tokens, token_words
from mesh.kernels.linalg.convolution import Window
from mesh.views.pytorch.exact.launch import launch
from mesh.views.pytorch.exact.layouts import channels_last


def bricks(x: Tensor) -> Tensor:
    """Its terms lie along the last axis."""
    launch(quantize, x, out := x.new_empty(brick_words(*x.shape), dtype=torch.int32))
    return out


def window_bricks(window: Window, images: Tensor, places: Shape, spreads: bool, shards: int = 0) -> Tensor:
    pixels = channels_last(images)
    out = images.new_empty(
        brick_words(*window_shape(window, pixels.shape, places, shards)), dtype=torch.int32
    )
    launch(quantize_windows, window, pixels, places, spreads, shards, out)
    return out


class Sweeps:
    """Tensors are (examples, heads, tokens, depth), and a mask is expanded to the scores' shape."""

    def __init__(
        self, how: Attending, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key: int
    ) -> None:
        self._how, self._mask, self._key = how, mask, key
        self._tokens = [self._quantized(x) for x in (q, k, v)]

    def forward(self, out: Tensor) -> Tensor:
        """Return the statistics that `backward` needs."""
        self._run(Sweep.OUTPUT, None, statistics := out.new_empty(statistics_size(*out.shape[:3])), out)
        return statistics

    def backward(self, g: Tensor, out: Tensor, statistics: Tensor, *gradients: Tensor | None) -> None:
        """Fill those of the gradients of q, k and v that are given."""
        tokens = self._quantized(g, out)
        for sweep, gradient in zip((Sweep.QUERIES, Sweep.KEYS, Sweep.VALUES), gradients, strict=True):
            if gradient is not None:
                self._run(sweep, tokens, statistics, gradient)

    def _run(self, sweep: Sweep, g: Tensor | None, statistics: Tensor, out: Tensor) -> None:
        launch(attend, sweep, self._how, *self._tokens, g, statistics, out, self._mask, key=self._key)

    def _quantized(self, x: Tensor, partner: Tensor | None = None) -> Tensor:
        out = x.new_empty(token_words(x.shape, self._how.pitch), dtype=torch.int32)
        x, partner = (
            each if each is None or each.stride(3) == 1 else each.contiguous() for each in (x, partner)
        )
        launch(quantize_tokens, x, self._how.pitch, out, partner)
        return out
