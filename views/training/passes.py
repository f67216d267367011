"""Plan a training pass: from a cursor to the reduced gradients of some shards."""

from collections.abc import Iterator, Sequence

from mesh.kernels.basic.elementwise import add
from mesh.kernels.basic.reductions import Reduce, reduce
from mesh.kernels.basic.tree_reduce import tree_reduce
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.columns import Batch
from mesh.views.engine.plan import Plan
from mesh.views.engine.tape import Tape
from mesh.views.model.objective import Objective
from mesh.views.model.resident import ResidentData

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
        for place, addend in reversed(list(enumerate(addends))):
            part, total = total, plan.buffer(total.size) if place else stretch(out)
            plan.add(add(stretch(addend), part, total))

    tape = Tape(plan, parameters, weights, batch, training=True, wrt=parameters.trained)
    output = model.forward(tape, model.gather(tape, data.x))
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
    begun, written, lowest, handed = 0, 0, out.size, out.size
    for index, launch in enumerate(launches):
        for access in launch.accesses:
            if access.is_write and access.tensor.memory is out.memory:
                written, lowest = written + access.size // 4, min(lowest, access.tensor.offset)
        if lowest and written == out.size - lowest and handed - lowest >= _STAGE_FLOATS:
            yield launches[begun : index + 1], lowest
            begun, handed = index + 1, lowest
    yield launches[begun:], 0
