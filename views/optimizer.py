"""A job's optimiser: the size of its state, each step's scalars, and its launch."""

import math

from mesh.kernels.optimizers import Update, adam, sgd
from mesh.kernels.tier import Launch
from mesh.views.job import OptimizerSpec


class Optimizer:
    def __init__(self, spec: OptimizerSpec) -> None:
        self._spec = spec
        self.moments = 2 if spec.type == "adam" else int(bool(spec.momentum))

    def scalars(self, rate: float, number: int) -> tuple[float, float]:
        """The kernel's rate and inverse root for update `number`, counted from 1, in float64."""
        if self._spec.type == "sgd":
            return rate, 1.0
        first, second = self._spec.betas
        return rate / (1 - _power(first, number)), 1 / math.sqrt(1 - _power(second, number))

    def launch(self, update: Update) -> Launch:
        spec = self._spec
        if spec.type == "sgd":
            return sgd(update, spec.momentum)
        return adam(update, spec.betas[0], spec.betas[1], spec.eps)


def _power(base: float, exponent: int) -> float:
    """By squaring, because `**` calls a libm whose last bit differs between systems."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result
