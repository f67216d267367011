"""A last dense layer and its cross-entropy, a stretch of rows at a time, so that the logits are never whole.

Every sum goes on from one stretch to the next, so their length changes no bits.
"""

from collections.abc import Iterator

import numpy as np

from mesh.kernels.basic.batches import CURSOR_WORDS, skip_rows
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.fixed16.codes import BLOCK
from mesh.kernels.nn.columns import column_pieces, resume_column_sums
from mesh.kernels.nn.cross_entropy import cross_entropy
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
    dx, dweight = plan.buffer(*x.data.shape), plan.buffer(shards, len(pieces), width, head.units)
    dbias = plan.buffer(shards, column_pieces(rows), head.units)
    forward = products.by(weight.data)
    backward = products.by(weight.data.transpose()) if x.varies else None
    for shard, piece, start, count in _stretches(shards, pieces, most_rows):
        first, g = shard * rows + start, plan.buffer(count, head.units)
        inputs, wanted, each_loss, change = (
            whole.reshape(shards * rows, -1).narrow(0, first, count) for whole in (x.data, labels, losses, dx)
        )
        forward(inputs, g, bias.data if bias else None)
        cursor = plan.buffer(CURSOR_WORDS, dtype=np.int64)
        plan.add(skip_rows(tape.batch.cursor, cursor, objective.terms, first))
        plan.add(cross_entropy(g, wanted, each_loss, g, cursor=cursor))
        if backward:
            backward(g, change)
        if weight.varies:
            products.by(g)(inputs.transpose(), dweight[shard][piece], resume=start > pieces[piece])
        if bias and bias.varies:
            plan.add(resume_column_sums(g, start, rows, dbias[shard]))
    return tape.result(losses, _done(x, dx), _done(bias, dbias) if bias else None, _done(weight, dweight))


def _stretches(shards: int, pieces: range, most_rows: int) -> Iterator[tuple[int, int, int, int]]:
    """The shard, the piece of its weight gradient, the first row in the shard, and the count."""
    for shard in range(shards):
        for piece, first in enumerate(pieces):
            end = min(first + pieces.step, pieces.stop)
            yield from (
                (shard, piece, start, min(most_rows, end - start)) for start in range(first, end, most_rows)
            )


def _done(source: Value, gradient: Tensor) -> Edge:
    def no_tangent(_tangent: Tensor) -> Tensor:
        raise AssertionError("training takes no tangents")

    return Edge(source, no_tangent, lambda _: gradient)
