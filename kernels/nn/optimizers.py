"""The update. It reads one copy of the state and writes another, so that a bad step changes nothing.

A state is `size` weights, of which the first `trained` have gradients and the next `tracked` are running
statistics; then each moment of the trained ones. A gradient vector has the trained weights' gradients, then
the statistics, then the loss, each summed over the examples.
The journal's first float is 0, or one more than the slot of the first step that was not finite; from then
on updates do nothing. Each step's mean loss follows, at its slot.

A moment that has decayed below TINY becomes zero. Otherwise it would stick at a subnormal value, on
which many CPUs are a hundred times slower.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from mesh.kernels.core.jit import F32, FLOAT_MAX, Const, F, Team, inline, share
from mesh.kernels.core.manifest import kernel

#: A step's scalars: its rate, 1 / the terms in its loss, Adam's 1 / sqrt(1 - beta2^t), its journal slot,
#: AdamW's 1 - rate decay, and 1 / its examples.
RATE, INV_COUNT, INV_ROOT, SLOT, SHRINK, INV_EXAMPLES = range(6)
SCALARS = 6
TINY = F(2.0**-100)


class Rule(IntEnum):
    """The value is the number of moments."""

    SGD = 0
    MOMENTUM = 1
    ADAM = 2


@inline
def _flush(moment: Any) -> Any:
    return F(0) if abs(moment) < TINY else moment


@inline
def _sum(halved: int, left: F32, right: F32, i: int) -> Any:
    return left[i] + right[i] if halved else left[i]


@inline
def _update(
    team: Team, rule: int, halved: int, writes: int, old: F32, new: F32, left: F32, right: F32,
    squares: F32, scalars: F32, journal: F32, size: int, trained: int, tracked: int, decayed: int, slots: int,
    clip: float, decay: float, keep1: float, take1: float, keep2: float, take2: float, eps: float,
) -> None:  # fmt: skip
    if journal[0] != 0:
        return
    rate, inv_count, inv_root = scalars[RATE], scalars[INV_COUNT], scalars[INV_ROOT]
    decays_by = scalars[SHRINK]
    norm = np.sqrt(squares[0]) * inv_count if squares else F(0)
    factor = min(F(1), clip / (norm + F(1e-6))) if squares else F(1)
    loss, finite = _sum(halved, left, right, trained + tracked), True
    for i in share(team, trained):
        g = (_sum(halved, left, right, i) * inv_count) * factor
        g = g + decay * old[i] if decay != 0 and i < decayed else g
        shrink = decays_by if i < decayed else F(1)
        if rule == Rule.ADAM:
            m = _flush(keep1 * old[size + i] + take1 * g)
            v = _flush(keep2 * old[size + trained + i] + take2 * (g * g))
            w = old[i] * shrink - (rate * m) / (np.sqrt(v) * inv_root + eps)
            if writes:
                new[size + i], new[size + trained + i] = m, v
            finite &= v <= FLOAT_MAX
        elif rule == Rule.MOMENTUM:
            m = _flush(keep1 * old[size + i] + g)
            w = old[i] * shrink - rate * m
            if writes:
                new[size + i] = m
        else:
            w = old[i] * shrink - rate * g
        if writes:
            new[i] = w
        finite &= abs(w) <= FLOAT_MAX
    for i in share(team, tracked):
        mean = _sum(halved, left, right, trained + i) * scalars[INV_EXAMPLES]
        if writes:
            new[trained + i] = mean
        finite &= abs(mean) <= FLOAT_MAX
    if team.part == 0:
        journal[1 + int(scalars[SLOT])] = loss * inv_count
    if not (finite and abs(loss) <= FLOAT_MAX and norm <= FLOAT_MAX):
        journal[0] = scalars[SLOT] + F(1)


_STATE = "size + rule * trained"
_READS = {
    **dict.fromkeys(("left", "right"), "trained + tracked + 1"),
    "squares": "1",
    "scalars": str(SCALARS),
}
_update_kernel = kernel(
    "blocks(trained + tracked)",
    reads={"old": _STATE, **_READS},
    writes={"new": _STATE, "journal": "1 + slots"},
    optional=("right", "squares"),
    constants={"rule": list(Rule), "halved": (0, 1)},
)


@_update_kernel
def update(
    team: Team, rule: Const, halved: Const, old: F32, new: F32, left: F32, right: F32, squares: F32,
    scalars: F32, journal: F32, size: int, trained: int, tracked: int, slots: int,
    clip: float, decay: float, keep1: float, take1: float, keep2: float, take2: float, eps: float,
) -> None:  # fmt: skip
    """All is unfused. With `halved`, the gradients are left + right, so that addition needs no pass.

    g = (sum inv_count) min(1, clip / (sqrt(squares) inv_count + 1e-6)) + decay w
    SGD:       w = w shrink - rate g
    momentum:  m = keep1 m + g;  w = w shrink - rate m
    Adam:      m = keep1 m + take1 g;  v = keep2 v + take2 (g g)
               w = w shrink - (rate m) / (sqrt(v) inv_root + eps), with 1 / (1 - beta1^t) in the rate
    """
    _update(
        team, rule, halved, 1, old, new, left, right, squares, scalars, journal, size, trained, tracked,
        trained, slots, clip, decay, keep1, take1, keep2, take2, eps,
    )  # fmt: skip


@_update_kernel
def update_exempting(
    team: Team, rule: Const, halved: Const, old: F32, new: F32, left: F32, right: F32, squares: F32,
    scalars: F32, journal: F32, size: int, trained: int, tracked: int, decayed: int, slots: int,
    clip: float, decay: float, keep1: float, take1: float, keep2: float, take2: float, eps: float,
) -> None:  # fmt: skip
    """As `update`, but past the first `decayed` weights, decay is 0 and shrink is 1."""
    _update(
        team, rule, halved, 1, old, new, left, right, squares, scalars, journal, size, trained, tracked,
        decayed, slots, clip, decay, keep1, take1, keep2, take2, eps,
    )  # fmt: skip


@kernel(
    "blocks(trained + tracked)",
    reads=_READS,
    writes={"state": _STATE, "journal": "1 + slots"},
    optional=("right", "squares"),
    constants={"rule": list(Rule), "halved": (0, 1), "writes": (0, 1)},
)
def update_in_place(
    team: Team, rule: Const, halved: Const, writes: Const, state: F32, left: F32, right: F32, squares: F32,
    scalars: F32, journal: F32, size: int, trained: int, tracked: int, decayed: int, slots: int,
    clip: float, decay: float, keep1: float, take1: float, keep2: float, take2: float, eps: float,
) -> None:  # fmt: skip
    """As `update_exempting`. A first launch without `writes` marks a bad step, and so stops the second."""
    _update(
        team, rule, halved, writes, state, state, left, right, squares, scalars, journal, size, trained,
        tracked, decayed, slots, clip, decay, keep1, take1, keep2, take2, eps,
    )  # fmt: skip
