"""Updates. Each reads one copy of the state and writes another, so that a bad step changes nothing.

A state is a matrix: the weights, then a row for each moment. The sums are the gradients, then the loss.
The journal's first float is 0, or one more than the slot of the first step that was not finite; from then
on updates do nothing. Each step's mean loss follows, at its slot.

A moment that has decayed below TINY becomes zero. Otherwise it would stick at a subnormal value, on
which many CPUs are a hundred times slower.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mesh.kernels.jit import FLOAT_MAX, F, inline, kernel
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Floats, Launch, blocks_for

#: A step's scalars: its rate, 1 / the terms in its loss, Adam's 1 / sqrt(1 - beta2^t), and its journal slot.
RATE, INV_COUNT, INV_ROOT, SLOT = range(4)
TINY = F(2.0**-100)


@dataclass(frozen=True)
class Update:
    """What every update works on."""

    old: Tensor
    new: Tensor
    #: The folded sums; or the tree's two halves, whose addition then costs no pass of its own.
    sums: tuple[Tensor, ...]
    scalars: Tensor
    journal: Tensor

    def launch(self, cpu: Callable[..., None], cuda: str, moments: int, *constants: float) -> Launch:
        rows, count = self.old.shape
        assert self.new.shape == self.old.shape and rows == 1 + moments and self.sums[0].size == count + 1
        sums = self.sums[0], self.sums[-1], len(self.sums) == 2
        arguments = (self.old, self.new, *sums, self.scalars, self.journal, count)
        return Launch(cpu, cuda, (*arguments, *constants), (blocks_for(count),))


def sgd(update: Update, momentum: float) -> Launch:
    """g = sum inv_count; with momentum, g = m = momentum m + g; w -= rate g. All unfused."""
    return update.launch(_sgd, "optimizers:sgd", bool(momentum), float(momentum), bool(momentum))


def adam(update: Update, beta1: float, beta2: float, eps: float) -> Launch:
    """m = b1 m + (1 - b1) g; v = b2 v + (1 - b2) (g g); w -= (rate m) / (sqrt(v) inv_root + eps).

    All unfused. The rate includes the factor 1 / (1 - b1^t).
    """
    return update.launch(_adam, "optimizers:adam", 2, beta1, 1 - beta1, beta2, 1 - beta2, eps)


@inline
def _sum(left: Floats, right: Floats, halved: int, i: int) -> Any:
    both = left[i] + right[i]
    return both if halved else left[i]


@inline
def _flush(moment: Any) -> Any:
    return F(0) if abs(moment) < TINY else moment


@inline
def _conclude(finite: bool, loss_sum: Any, scalars: Floats, journal: Floats) -> None:
    journal[1 + int(scalars[SLOT])] = loss_sum * scalars[INV_COUNT]
    if not (finite and abs(loss_sum) <= FLOAT_MAX):
        journal[0] = scalars[SLOT] + F(1)


@kernel
def _sgd(
    old: Floats,
    new: Floats,
    left: Floats,
    right: Floats,
    halved: int,
    scalars: Floats,
    journal: Floats,
    count: int,
    momentum: Any,
    heavy: int,
) -> None:
    if journal[0] != 0:
        return
    rate, inv_count, finite = scalars[RATE], scalars[INV_COUNT], True
    old_m, new_m = old[count:], new[count:]
    for i in range(count):
        g = _sum(left, right, halved, i) * inv_count
        if heavy:
            g = _flush(momentum * old_m[i] + g)
            new_m[i] = g
        w = old[i] - rate * g
        new[i] = w
        finite &= abs(w) <= FLOAT_MAX
    _conclude(finite, _sum(left, right, halved, count), scalars, journal)


@kernel
def _adam(
    old: Floats,
    new: Floats,
    left: Floats,
    right: Floats,
    halved: int,
    scalars: Floats,
    journal: Floats,
    count: int,
    keep1: Any,
    take1: Any,
    keep2: Any,
    take2: Any,
    eps: Any,
) -> None:
    if journal[0] != 0:
        return
    rate, inv_count, inv_root, finite = scalars[RATE], scalars[INV_COUNT], scalars[INV_ROOT], True
    old_m, old_v, new_m, new_v = old[count:], old[2 * count :], new[count:], new[2 * count :]
    for i in range(count):
        g = _sum(left, right, halved, i) * inv_count
        m = _flush(keep1 * old_m[i] + take1 * g)
        v = _flush(keep2 * old_v[i] + take2 * (g * g))
        w = old[i] - (rate * m) / (np.sqrt(v) * inv_root + eps)
        new[i], new_m[i], new_v[i] = w, m, v
        finite &= (abs(w) <= FLOAT_MAX) & (v <= FLOAT_MAX)
    _conclude(finite, _sum(left, right, halved, count), scalars, journal)
