"""Plan a training pass: from a cursor to the reduced gradients of some shards."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from mesh.kernels.basic.elementwise import add
from mesh.kernels.basic.reductions import Reduce, reduce
from mesh.kernels.basic.tree_reduce import tree_reduce
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.columns import Batch
from mesh.views.carrier.buckets import Buckets
from mesh.views.engine.plan import Plan
from mesh.views.model.objective import Objective
from mesh.views.model.resident import ResidentData
from mesh.views.training.head import plan_head, stretch_rows

# Gradients are handed on in stretches of at least this many floats.
_STAGE_FLOATS = 1 << 17


def plan_pass(
    plan: Plan,
    objective: Objective,
    data: ResidentData,
    weights: Tensor,
    batch: Batch,
    out: Tensor,
    addends: Sequence[Tensor] = (),
) -> None:
    """out = addends[0] + (addends[1] + ... + the batch's gradients)."""
    model, parameters = objective.model, objective.model.parameters

    def deliver(name: str | None, pieces: Tensor) -> None:
        """Reduce a parameter's stretch, or else the loss, at once, while its pieces are in the cache."""

        def stretch(gradients: Tensor) -> Tensor:
            if name is None:
                return gradients.narrow(0, out.size - 1, 1)
            return parameters.within(gradients, name).reshape(-1)

        total = plan.buffer(stretch(out).size) if addends else stretch(out)
        plan.add(tree_reduce(pieces.reshape(1, batch.shards, -1, total.size), total))
        # The CPU adds quickest onto its first operand, and the operands' order changes no bits.
        plan.add(*(add(total, stretch(addend), total) for addend in reversed(addends[1:])))
        plan.add(*(add(stretch(addend), total, stretch(out)) for addend in addends[:1]))

    tape = model.tape(plan, weights, batch, training=True, wrt=parameters.trained)
    rows = stretch_rows(tape, objective)
    output = model.forward(tape, model.gather(tape, data.x), -1 if rows else None)
    if rows:
        output = plan_head(tape, objective, output, data.y, rows)
        losses = gradient = output.data
    else:
        losses, gradient = objective.plan(tape, output.data, data.y)
    by_shard = plan.buffer(batch.shards)
    plan.add(reduce(Reduce.SUM, losses, losses.size // batch.shards, by_shard))
    deliver(None, by_shard)
    for name, proposal in tape.proposals.items():
        deliver(name, proposal)
    for name, pieces in tape.gradients(output, gradient):
        deliver(name, pieces)


def stages(launches: Sequence[Launch], out: Tensor) -> Iterator[tuple[Sequence[Launch], int]]:
    """Cut a pass where the end of `out` is complete. Yields launches, and where that end starts."""
    ends = [
        max(
            (
                a.tensor.offset + a.size // 4
                for a in launch.accesses
                if a.is_write and a.tensor.memory is out.memory
            ),
            default=0,
        )
        for launch in launches
    ]
    begun, handed = 0, out.size
    # After each launch, the end of the furthest write that is still to come.
    for index, start in enumerate([*accumulate(reversed(ends[1:]), max)][::-1]):
        if start and handed - start >= _STAGE_FLOATS:
            yield launches[begun : index + 1], start
            begun, handed = index + 1, start
    yield launches[begun:], 0


def bucket_stages(
    launches: Sequence[Launch], out: Tensor, buckets: Buckets
) -> Iterator[tuple[Sequence[Launch], int]]:
    """Cut a pass where it has done with one more of the early buckets. Yields launches, and its start."""
    uses = [
        (index, a.tensor.offset - out.offset, a.size // 4)
        for index, launch in enumerate(launches)
        for a in launch.accesses
        if a.tensor.memory is out.memory
    ]
    # By the number of launches that come before it, the lowest start that can be released.
    cuts, count = {}, 1
    for start, end in buckets.early:
        count = max([count, *(index + 1 for index, at, floats in uses if at < end and start < at + floats)])
        cuts[count] = start
    begun = 0
    for count, start in (cuts | {len(launches): 0}).items():
        yield launches[begun:count], start
        begun = count
