"""Plan matrix products and convolutions, in either precision."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from mesh.kernels.basic.elementwise import copy
from mesh.kernels.core.jit import blocks
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.fixed16 import bricks, multiply
from mesh.kernels.fixed16.codes import BLOCK
from mesh.kernels.linalg import convolution, matmul
from mesh.kernels.linalg.convolution import Window
from mesh.views.engine.plan import Plan


class Times(Protocol):
    def __call__(self, rows: Tensor, out: Tensor, bias: Tensor | None = None, resume: bool = False) -> None:
        """out = rows matrix + bias. With `resume`, the sums go on from `out`."""


class Float32Products:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def by(self, matrix: Tensor) -> Times:
        return lambda rows, out, bias=None, resume=False: self.plan.add(
            matmul.matmul(rows, matrix, out, bias, resume)
        )

    def pieces(self, terms: int, results: int) -> range:
        """Where the pieces of a weight gradient's sum start."""
        return range(0, terms, matmul.piece_length(terms, matmul.pieces_for(terms, results)))

    def in_pieces(self, a: Tensor, b: Tensor) -> Tensor:
        """For a matrix of each for every shard. The result has a second axis, for the pieces."""
        self.plan.add(matmul.matmul_in_pieces(a, b, out := self._for_pieces(a.shape, b.shape[2])))
        return out

    def convolve(
        self, window: Window, large: Tensor, weight: Tensor, small: Tensor, bias: Tensor | None
    ) -> None:
        self.plan.add(convolution.convolve(window, large, weight, small, bias))

    def spread(
        self, window: Window, small: Tensor, weight: Tensor, large: Tensor, bias: Tensor | None
    ) -> None:
        self.plan.add(convolution.convolve_transposed(window, small, weight, large, bias))

    def correlate(self, window: Window, large: Tensor, small: Tensor, shards: int) -> Tensor:
        """A convolution's weight gradient, by shard and piece."""
        out = self._for_pieces(
            bricks.window_shape(window, large.shape, small.shape[1:3], shards), small.shape[3]
        )
        self.plan.add(convolution.weight_gradient(window, large, small, out))
        return out

    def _for_pieces(self, left: Shape, columns: int) -> Tensor:
        shards, rows, terms = left
        return self.plan.buffer(shards, len(self.pieces(terms, rows * columns)), rows, columns)


class Fixed16Products(Float32Products):
    def by(self, matrix: Tensor) -> Times:
        right, terms = self._quantized(matrix.transpose()), matrix.shape[0]
        return lambda rows, out, bias=None, resume=False: self.plan.add(
            multiply.multiply(self._quantized(rows), right, terms, out, bias, resume)
        )

    def pieces(self, terms: int, results: int) -> range:
        return range(0, terms, BLOCK * blocks(terms, BLOCK * multiply.pieces_for(terms, results)))

    def in_pieces(self, a: Tensor, b: Tensor) -> Tensor:
        return self._in_pieces(self._quantized(a), a.shape, b)

    def convolve(
        self, window: Window, large: Tensor, weight: Tensor, small: Tensor, bias: Tensor | None
    ) -> None:
        self._slide(window, large, False, weight.reshape(-1, small.shape[3]).transpose(), small, bias)

    def spread(
        self, window: Window, small: Tensor, weight: Tensor, large: Tensor, bias: Tensor | None
    ) -> None:
        by_channel = weight.reshape(-1, large.shape[3], small.shape[3]).permute(1, 0, 2)
        rows = self.plan.make(by_channel, lambda out: copy(by_channel, out))
        self._slide(window, small, True, rows.reshape(large.shape[3], -1), large, bias)

    def correlate(self, window: Window, large: Tensor, small: Tensor, shards: int) -> Tensor:
        left, shape = self._windows(window, large, small.shape[1:3], False, shards)
        return self._in_pieces(left, shape, small.reshape(shards, -1, small.shape[3]))

    def _slide(
        self, window: Window, images: Tensor, spreads: bool, rows: Tensor, out: Tensor, bias: Tensor | None
    ) -> None:
        left, (places, terms) = self._windows(window, images, out.shape[1:3], spreads, 0)
        self.plan.add(multiply.multiply(left, self._quantized(rows), terms, out.reshape(places, -1), bias))

    def _in_pieces(self, left: Tensor, shape: Shape, b: Tensor) -> Tensor:
        out = self._for_pieces(shape, b.shape[2])
        self.plan.add(multiply.multiply_in_pieces(left, self._quantized(b.transpose()), shape[2], out))
        return out

    def _windows(
        self, window: Window, images: Tensor, places: Shape, spreads: bool, shards: int
    ) -> tuple[Tensor, Shape]:
        shape = bricks.window_shape(window, images.shape, places, shards)
        return self._bricks(
            shape, lambda out: bricks.quantize_windows(window, images, places, spreads, shards, out)
        ), shape

    def _quantized(self, x: Tensor) -> Tensor:
        return self._bricks(x.shape, lambda out: bricks.quantize(x, out))

    def _bricks(self, shape: Shape, launch: Callable[[Tensor], Launch]) -> Tensor:
        self.plan.add(launch(out := self.plan.buffer(bricks.brick_words(*shape), dtype=np.int32)))
        return out
