"""A job's optimiser: the size of its state, each step's scalars, and its launches."""

import math
from collections.abc import Sequence

from mesh.kernels.basic.elementwise import add
from mesh.kernels.basic.reductions import Reduce
from mesh.kernels.basic.statistics import reduce_whole
from mesh.kernels.common.trigonometry import cos_pi
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.optimizers import Rule, update, update_exempting, update_in_place
from mesh.views.engine.parameters import Parameters
from mesh.views.engine.plan import Plan
from mesh.views.spec.job import Job


class Optimizer:
    def __init__(self, job: Job, parameters: Parameters) -> None:
        self._spec, self._parameters = job.optimizer, parameters
        spec = job.optimizer
        self._rule = Rule.ADAM if spec.type != "sgd" else Rule.MOMENTUM if spec.momentum else Rule.SGD
        #: The floats in a state: the weights, then each moment of the trained ones.
        self.state_size = parameters.size + self._rule * parameters.trained_size
        self._decay_steps = job.decay_steps
        self._decay = 0.01 * (spec.type == "adamw") if spec.weight_decay is None else spec.weight_decay

    def factor(self, done: int) -> float:
        """What the schedule makes of the rate after `done` updates."""
        spec = self._spec
        if done < spec.warmup:
            return (done + 1) / spec.warmup
        if spec.schedule == "step":
            return _power(spec.gamma, done // self._decay_steps)
        if spec.schedule in ("cosine", "linear"):
            progress = min(1.0, (done - spec.warmup) / max(1, self._decay_steps - spec.warmup))
            if spec.schedule == "linear":
                return spec.floor + (1 - spec.floor) * (1 - progress)
            return spec.floor + (1 - spec.floor) * (1 + cos_pi(progress)) / 2
        return 1.0

    def scalars(self, rate: float, done: int) -> tuple[float, float, float]:
        """The kernel's rate, inverse root and shrink, in float64."""
        rate, (first, second) = rate * self.factor(done), self._spec.betas
        if self._rule is not Rule.ADAM:
            return rate, 1.0, 1.0
        shrink = 1 - rate * self._decay if self._spec.type == "adamw" else 1.0
        return rate / (1 - _power(first, done + 1)), 1 / math.sqrt(1 - _power(second, done + 1)), shrink

    def plan(
        self,
        plan: Plan,
        old: Tensor,
        new: Tensor,
        gradients: Sequence[Tensor],
        scalars: Tensor,
        journal: Tensor,
    ) -> None:
        """`gradients` has the tree's total, or its two halves. `new` may be `old`."""
        spec, parameters, squares = self._spec, self._parameters, None
        width = parameters.trained_size + parameters.tracked_size + 1
        gradients = [vector if vector.size == width else vector.narrow(0, 0, width) for vector in gradients]
        left, right = gradients if len(gradients) == 2 else (gradients[0], None)
        if spec.clip:
            if right:
                left, right = plan.make(left, lambda out: add(gradients[0], gradients[1], out)), None
            squares = plan.buffer(1)
            trained = left.narrow(0, 0, parameters.trained_size)
            plan.add(*reduce_whole(Reduce.SQUARED, trained, squares, plan.buffer))
        first, second = spec.betas if self._rule is Rule.ADAM else (spec.momentum, 0.0)
        sizes = parameters.size, parameters.trained_size, parameters.tracked_size
        exempting = [parameters.decayed_size] * (parameters.decayed_size < parameters.trained_size)
        decay = 0.0 if spec.type == "adamw" else self._decay
        constants = spec.clip, decay, first, 1 - first, second, 1 - second, spec.eps
        if new is old:
            rest = (
                old,
                left,
                right,
                squares,
                scalars,
                journal,
                *sizes,
                parameters.decayed_size,
                journal.size - 1,
            )
            plan.add(
                *(
                    update_in_place(self._rule, right is not None, writes, *rest, *constants)
                    for writes in (0, 1)
                )
            )
            return
        tensors = old, new, left, right, squares, scalars, journal
        kernel = update_exempting if exempting else update
        plan.add(
            kernel(self._rule, right is not None, *tensors, *sizes, *exempting, journal.size - 1, *constants)
        )


def _power(base: float, exponent: int) -> float:
    """By squaring, because `**` calls a libm whose last bit differs between systems."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result
