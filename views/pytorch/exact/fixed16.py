"""Run fixed16's kernels on PyTorch's tensors."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mesh.kernels.axes.sums import Terms
from mesh.kernels.core.jit import blocks
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Shape
from mesh.kernels.core.tensor import Tensor as Ours
from mesh.kernels.fixed16.attention import Attending, Sweep, attend, statistics_size
from mesh.kernels.fixed16.bricks import brick_words, quantize, quantize_windows, window_shape
from mesh.kernels.fixed16.multiply import multiply, multiply_in_pieces, pieces_for
from mesh.kernels.fixed16.tokens import quantize_tokens, token_words
from mesh.kernels.linalg.convolution import Window
from mesh.kernels.pointwise import functions
from mesh.views.pytorch.exact.formulas import plan_formula
from mesh.views.pytorch.exact.launch import launch, scratch
from mesh.views.pytorch.exact.plans import plan_sums

#: A longer sum is cut into pieces, which are as even as whole blocks allow.
_PIECE = 1 << 12


def plan_product(a: Ours, b: Ours, out: Ours, bias: Ours | None) -> Iterator[Launch]:
    yield quantize(a, left := _bricks_for(a, a.shape))
    yield from _times(left, b.transpose(), out, bias)


def plan_slide(
    window: Window, images: Ours, spreads: bool, rows: Ours, out: Ours, bias: Ours | None
) -> Iterator[Launch]:
    """All are channels-last. The weight has a row for each of the output's channels."""
    left = _bricks_for(images, window_shape(window, images.shape, out.shape[1:3]))
    yield quantize_windows(window, images, out.shape[1:3], spreads, 0, left)
    yield from _times(left, rows.reshape(out.shape[3], -1), out.reshape(-1, out.shape[3]), bias)


def plan_correlation(window: Window, large: Ours, small: Ours, out: Ours) -> Iterator[Launch]:
    """A weight's gradient."""
    _, slots, places = shape = window_shape(window, large.shape, small.shape[1:3], 1)
    rows, pieces = small.reshape(places, -1).transpose(), pieces_for(places, out.size)
    parts = scratch(out, pieces * out.size) if pieces > 1 else out
    yield quantize_windows(window, large, small.shape[1:3], False, 1, left := _bricks_for(large, shape))
    yield quantize(rows, right := _bricks_for(rows, rows.shape))
    yield multiply_in_pieces(left, right, places, parts.reshape(1, pieces, slots, -1))
    if pieces > 1:
        yield from plan_sums(Terms.PLAIN, parts, None, None, out, (1, pieces, out.size))


def _bricks_for(like: Ours, shape: Shape) -> Ours:
    return scratch(like, brick_words(*shape), np.int32)


def _times(left: Ours, rows: Ours, out: Ours, bias: Ours | None) -> Iterator[Launch]:
    yield quantize(rows, right := _bricks_for(rows, rows.shape))
    if (pieces := blocks(terms := rows.shape[-1], _PIECE)) == 1:
        yield multiply(left, right, terms, out, bias)
        return
    parts = scratch(out, pieces * out.size).reshape(-1, pieces, *out.shape[-2:])
    total = out if out.is_dense else scratch(out, out.size).reshape(*out.shape)
    yield multiply_in_pieces(left, right, terms, parts)
    yield from plan_sums(Terms.PLAIN, parts, None, None, total, (parts.shape[0], pieces, parts.strides[1]))
    if bias or total is not out:
        yield plan_formula(functions.add_product, out, total, bias or -0.0, 1.0, 1.0)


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
