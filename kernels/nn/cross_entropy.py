"""Exact cross-entropy, with its backward pass fused in. Sums have the order of rows.py."""

from typing import NamedTuple

from mesh.kernels.basic.batches import VALID
from mesh.kernels.basic.reductions import Reduce, reduce
from mesh.kernels.common.elementary import exp, log
from mesh.kernels.common.rows import SLOTS, SUM_SCRATCH, row_extreme, row_sum
from mesh.kernels.core.jit import F32, I32, I64, NAN, F, Team, blocks, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor


class _Hold(NamedTuple):
    """The threads of a row, and the runs of four that each keeps in registers. With none, it reads again."""

    crowd: int
    turns: int


_HOLDS = (*(_Hold(32, turns) for turns in (1, 2, 8)), *(_Hold(256, turns) for turns in (4, 8, 12, 16, 0)))
PARTIAL_ROWS = 1024


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    losses: Tensor,
    gradient: Tensor | None,
    scale: float = 1.0,
    cursor: Tensor | None = None,
    each: int = 1,
) -> Launch:
    """With e = exp(logit - max): loss = (max - correct logit) + log(sum e).

    gradient = (e (1 / sum e) - one-hot) scale, and may overwrite the logits. A label out of range gives a
    NaN loss. With a cursor, an example has `each` rows, and padding rows get zeros.
    """
    rows, width = logits.shape
    hold = next((hold for hold in _HOLDS if width <= 4 * hold.crowd * hold.turns), _HOLDS[-1])
    return _rows(logits, labels, cursor, losses, gradient, rows, each, width, scale, tuning=hold)


def mean_of_rows(losses: Tensor, partials: Tensor, mean: Tensor, inverse: float) -> list[Launch]:
    """The second and third stage: sums of 1024 rows, and their sum times the count's inverse."""
    assert partials.size == blocks(losses.size, PARTIAL_ROWS)
    return [
        reduce(Reduce.SUM, losses, PARTIAL_ROWS, partials),
        reduce(Reduce.SUM, partials, partials.size, mean, scale=inverse),
    ]


@kernel(
    "blocks(rows, 256 // crowd)",
    resident="3 if turns <= 12 else 2",
    reads={"logits": "rows * width", "labels": "rows", "cursor": "4"},
    writes={"losses": "rows", "gradient": "rows * width"},
    optional=("cursor", "gradient"),
    in_place=True,
    tunings=_HOLDS,
)
def _rows(
    team: Team, logits: F32, labels: I32, cursor: I64, losses: F32, gradient: F32,
    rows: int, each: int, width: int, scale: float,
) -> None:  # fmt: skip
    slots, chunk = team.scratch + SUM_SCRATCH, team.scratch + SUM_SCRATCH + SLOTS
    for row in share(team, rows):
        x, out, label = logits + row * width, gradient + row * width, labels[row]
        if cursor and row >= cursor[VALID] * each:
            losses[row] = F(0)
            for j in range(width if gradient else 0):
                out[j] = F(0)
            continue
        top, is_known = row_extreme(x, width, True), 0 <= label < width
        margin = top - x[label] if is_known else NAN
        for j in range(min(width, SLOTS)):
            slots[j] = F(0)
        for start in range(0, width, SLOTS):
            count = min(SLOTS, width - start)
            for j in range(count):
                chunk[j] = exp(x[start + j] - top)
                slots[j] += chunk[j]
            for j in range(count if gradient else 0):
                out[start + j] = chunk[j]
        total = row_sum(slots, min(width, SLOTS), team.scratch)
        losses[row] = margin + log(total)
        if gradient:
            inverse = F(1) / total
            correct = (out[label] * inverse - F(1)) * scale if is_known else NAN
            for j in range(width):
                out[j] = (out[j] * inverse) * scale
            if is_known:
                out[label] = correct
