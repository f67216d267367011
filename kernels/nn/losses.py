"""Losses that compare element with element. A row's loss is the sum of its terms, in rows.py's order."""

from enum import IntEnum
from typing import Any

from mesh.kernels.basic.batches import VALID
from mesh.kernels.common.elementary import exp, log, logistic
from mesh.kernels.common.rows import row_sum
from mesh.kernels.common.tilings import ROW_GROUPS, group_for_row
from mesh.kernels.core.jit import F32, I64, Const, F, Team, inline, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor


class Loss(IntEnum):
    MSE = 0
    MAE = 1
    BCE = 2
    BCE_WITH_LOGITS = 3


def compare(
    loss: Loss, x: Tensor, targets: Tensor, cursor: Tensor, losses: Tensor, gradient: Tensor
) -> Launch:
    """Padding rows get zeros."""
    rows, width = x.shape
    return _compare(loss, x, targets, cursor, losses, gradient, rows, width, tuning=group_for_row(width))


@inline
def _at_least(x: Any, floor: Any) -> Any:
    return floor if x < floor else x


@inline
def _term(loss: int, x: Any, y: Any) -> Any:
    if loss == Loss.MSE:
        return (x - y) * (x - y)
    if loss == Loss.MAE:
        return abs(x - y)
    if loss == Loss.BCE:
        return (y - F(1)) * _at_least(log(F(1) - x), F(-100)) - y * _at_least(log(x), F(-100))
    return (_at_least(x, F(0)) - x * y) + log(F(1) + exp(-abs(x)))


@inline
def _slope(loss: int, x: Any, y: Any) -> Any:
    if loss == Loss.MSE:
        return F(2) * (x - y)
    if loss == Loss.MAE:
        return F(1) if x > y else F(-1) if x < y else F(0)
    return (x - y) / _at_least(x * (F(1) - x), F(1e-12)) if loss == Loss.BCE else logistic(x) - y


@kernel(
    "blocks(rows, 256 // crowd)",
    reads={"x": "rows * width", "targets": "rows * width", "cursor": "4"},
    writes={"losses": "rows", "gradient": "rows * width"},
    constants={"loss": list(Loss)},
    tunings=ROW_GROUPS,
)
def _compare(
    team: Team, loss: Const, x: F32, targets: F32, cursor: I64, losses: F32, gradient: F32,
    rows: int, width: int,
) -> None:  # fmt: skip
    for row in share(team, rows):
        ours, theirs, out = x + row * width, targets + row * width, gradient + row * width
        if row >= cursor[VALID]:
            losses[row] = F(0)
            for j in range(width):
                out[j] = F(0)
            continue
        for j in range(width):
            out[j] = _term(loss, ours[j], theirs[j])
        losses[row] = row_sum(out, width, team.scratch)
        for j in range(width):
            out[j] = _slope(loss, ours[j], theirs[j])
