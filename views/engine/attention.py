"""Plan causal attention and its derivatives, in memory that grows with the context and not its square.

Tensors are (examples, heads, positions, depth). With a `place`, one query stands there among the keys.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mesh.kernels.basic.elementwise import Elementwise, add, elementwise
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.fixed16.attention import Attending, Sweep, attend, statistics_size
from mesh.kernels.fixed16.tokens import pitch_for, quantize_tokens, token_words
from mesh.kernels.linalg.matmul import matmul
from mesh.kernels.nn.softmax import causal_softmax, softmax_derivative
from mesh.views.engine.plan import Plan

_QUERIES = 128


class _Block(NamedTuple):
    """Some queries, and the keys up to the last of them."""

    first: int
    rows: int
    seen: int

    def queries(self, x: Tensor) -> Tensor:
        return x.narrow(2, self.first, self.rows)

    def keys(self, x: Tensor) -> Tensor:
        return x.narrow(2, 0, self.seen)


class Float32Attention:
    """A block of queries at a time. Every chain goes on from block to block, so their size changes no bits.

    The probabilities are computed again for a derivative, unless one block has them all.
    """

    def __init__(self, plan: Plan, q: Tensor, k: Tensor, v: Tensor, place: Tensor | None) -> None:
        self._plan, self._q, self._k, self._v, self._place = plan, q, k, v, place
        self._scale, self._kept = 1 / math.sqrt(q.shape[3]), list[tuple[_Block, Tensor]]()

    def forward(self, out: Tensor) -> None:
        for block, p in self._blocks():
            self._plan.add(matmul(p, block.keys(self._v), block.queries(out)))
            self._kept = [(block, p)] * (block.rows == self._q.shape[2])

    def backward(self, g: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> None:
        plan, resume = self._plan, not self._kept
        plan.add(*(elementwise(Elementwise.FILL, total) for total in (dk, dv) if resume))
        for block, p in self._blocks():
            plan.add(matmul(p.transpose(), block.queries(g), block.keys(dv), resume=resume))
            ds = self._through_softmax(self._scores(block, g, self._v), p)
            plan.add(matmul(ds, block.keys(self._k), block.queries(dq)))
            plan.add(matmul(ds.transpose(), block.queries(self._q), block.keys(dk), resume=resume))

    def tangent(self, tangents: Sequence[Tensor], out: Tensor) -> None:
        plan, (tq, tk, tv) = self._plan, tangents
        for block, p in self._blocks():
            scores, more = self._scores(block, tq, self._k), plan.buffer(*block.queries(out).shape)
            plan.add(add(scores, self._scores(block, self._q, tk), scores))
            plan.add(
                matmul(self._through_softmax(scores, p), block.keys(self._v), rows := block.queries(out))
            )
            plan.add(matmul(p, block.keys(tv), more), add(rows, more, rows))

    def _blocks(self) -> Iterator[tuple[_Block, Tensor]]:
        yield from self._kept
        queries, keys = self._q.shape[2], self._k.shape[2]
        for first in range(queries * len(self._kept), queries, _QUERIES):
            count = min(_QUERIES, queries - first)
            block = _Block(first, count, keys if self._place else first + count)
            raw = self._scores(block, self._q, self._k)
            p = self._plan.buffer(*raw.shape)
            self._plan.add(causal_softmax(raw, p, self._scale, self._place))
            yield block, p

    def _scores(self, block: _Block, queries: Tensor, keys: Tensor) -> Tensor:
        out = self._plan.buffer(*queries.shape[:2], block.rows, block.seen)
        self._plan.add(matmul(block.queries(queries), block.keys(keys).transpose(), out))
        return out

    def _through_softmax(self, g: Tensor, p: Tensor) -> Tensor:
        return self._plan.make(g, lambda out: softmax_derivative(g, p, out, self._scale))


class Fixed16Attention(Float32Attention):
    """Its tangent stays in float32."""

    def forward(self, out: Tensor) -> None:
        examples, heads, queries, depth = out.shape
        self._how, self._out = Attending(queries, self._k.shape[2], pitch_for(depth), self._scale, True), out
        self._tokens = self._quantized(self._q), self._quantized(self._k), self._quantized(self._v)
        self._statistics = self._plan.buffer(statistics_size(examples, heads, queries))
        self._plan.add(
            attend(Sweep.OUTPUT, self._how, *self._tokens, None, self._statistics, out, place=self._place)
        )

    def backward(self, g: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> None:
        gradient = self._quantized(g, self._out)
        for sweep, out in ((Sweep.QUERIES, dq), (Sweep.KEYS, dk), (Sweep.VALUES, dv)):
            self._plan.add(attend(sweep, self._how, *self._tokens, gradient, self._statistics, out))

    def _quantized(self, x: Tensor, partner: Tensor | None = None) -> Tensor:
        out = self._plan.buffer(token_words(x.shape, self._how.pitch), dtype=np.int32)
        self._plan.add(quantize_tokens(x, self._how.pitch, out, partner))
        return out


def attention_for(precision: str, depth: int) -> type[Float32Attention]:
    return Fixed16Attention if precision == "fixed16" and pitch_for(depth) else Float32Attention
