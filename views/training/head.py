"""A last dense layer and its cross-entropy, a stretch of rows at a time, so that the logits are never whole.

Every sum goes on from one stretch to the next, so their length changes no bits.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from mesh.kernels.basic.batches import CURSOR_WORDS, skip_rows
from mesh.kernels.basic.elementwise import Elementwise, copy, elementwise
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.fixed16.codes import BLOCK
from mesh.kernels.nn.columns import column_pieces, resume_column_sums
from mesh.kernels.nn.cross_entropy import cross_entropy
from mesh.views.engine.plan import Plan
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.dense import Dense
from mesh.views.model.objective import Objective

_LEAST_BYTES = 128 << 20


def stretch_rows(tape: Tape, objective: Objective) -> int:
    """How many rows to take at a time, or 0 if the logits are small, or come from another kind of layer."""
    head = objective.model.layers[-1]
    if type(head) is not Dense or objective.model.placed[-1].source or not objective.is_plain_cross_entropy:
        return 0
    most_bytes = max(_LEAST_BYTES, tape.plan.arena.backend.pass_bytes // 16)
    rows = max(1, most_bytes // (4 * head.units * BLOCK)) * BLOCK
    return rows * (rows < tape.examples * objective.terms)


def plan_head(tape: Tape, objective: Objective, x: Value, targets: Tensor, most_rows: int) -> Value:
    """The losses of the last layer's input. Their edges hold the gradients of their sum, which are done."""
    plan, products, shards, head = tape.plan, tape.products, tape.batch.shards, objective.model.layers[-1]
    assert isinstance(head, Dense)
    weight, bias = head.weight_and_bias(tape)
    rows, width = tape.batch.examples * objective.terms, weight.data.shape[0]
    pieces = products.pieces(rows, weight.data.size)
    labels, losses = objective.wanted(tape, targets).reshape(-1), plan.buffer(tape.examples, objective.terms)
    matrix, shift = weight.data, bias.data if bias else None
    if spare := -head.units % plan.arena.backend.row_floats:
        # These logits are -inf, so their chances and gradients are 0, and times -0 they add nothing.
        matrix, shift = _padded(plan, matrix, spare, -0.0), _padded(plan, shift, spare, -np.inf, head.units)
    units = head.units + spare
    dx, dweight = plan.buffer(*x.data.shape), plan.buffer(shards, len(pieces), width, units)
    dbias = plan.buffer(shards, column_pieces(rows), units)
    forward = products.by(matrix)
    backward = products.by(matrix.transpose()) if x.varies else None
    for shard, piece, start, count in _stretches(shards, pieces, most_rows):
        first, g = shard * rows + start, plan.buffer(count, units)
        inputs, wanted, each_loss, change = (
            whole.reshape(shards * rows, -1).narrow(0, first, count) for whole in (x.data, labels, losses, dx)
        )
        forward(inputs, g, shift)
        cursor = plan.buffer(CURSOR_WORDS, dtype=np.int64)
        plan.add(skip_rows(tape.batch.cursor, cursor, objective.terms, first))
        plan.add(cross_entropy(g, wanted, each_loss, g, cursor=cursor))
        if backward:
            backward(g, change)
        if weight.varies:
            products.by(g)(inputs.transpose(), dweight[shard][piece], resume=start > pieces[piece])
        if bias and bias.varies:
            plan.add(resume_column_sums(g, start, rows, dbias[shard]))

    def done(source: Value, gradient: Tensor, length: int) -> Edge:
        real = gradient.narrow(len(gradient.shape) - 1, 0, length)
        return Edge(
            source, _no_tangent, lambda _: real if real.is_dense else plan.make(real, partial(copy, real))
        )

    of_bias = done(bias, dbias, head.units) if bias else None
    return tape.result(losses, done(x, dx, width), of_bias, done(weight, dweight, head.units))


def _padded(plan: Plan, x: Tensor | None, spare: int, value: float, length: int = 0) -> Tensor:
    """With spare columns of that value. An absent vector has that `length`, and adds nothing."""
    *lead, length = x.shape if x else (length,)
    out = plan.buffer(*lead, length + spare)
    real = out.narrow(len(lead), 0, length)
    plan.add(copy(x, real) if x else elementwise(Elementwise.FILL, real, s=-0.0))
    plan.add(elementwise(Elementwise.FILL, out.narrow(len(lead), length, spare), s=value))
    return out


def _stretches(shards: int, pieces: range, most_rows: int) -> Iterator[tuple[int, int, int, int]]:
    """The shard, the piece of its weight gradient, the first row in the shard, and the count."""
    for shard in range(shards):
        for piece, first in enumerate(pieces):
            end = min(first + pieces.step, pieces.stop)
            yield from (
                (shard, piece, start, min(most_rows, end - start)) for start in range(first, end, most_rows)
            )


def _no_tangent(_tangent: Tensor) -> Tensor:
    raise AssertionError("training takes no tangents")
