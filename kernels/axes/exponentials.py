"""The softmax of each row, or its logarithm. The sum has the order of rows.py, as cross-entropy's has."""

from enum import IntEnum

from mesh.kernels.common.elementary import exp, log
from mesh.kernels.common.rows import SLOTS, SUM_SCRATCH, row_extreme, row_sum
from mesh.kernels.common.tilings import ROW_GROUPS
from mesh.kernels.core.jit import F32, FLOAT_MAX, Const, F, Team, is_same, share
from mesh.kernels.core.manifest import kernel

# exp gives 0 from here down, but by way of subnormals, which are slow on many CPUs.
_VANISHING = F(-104)


class Softmax(IntEnum):
    PLAIN = 0
    #: A row of nothing but -inf gives zeros, and not NaN.
    SAFE = 1
    LOG = 2


@kernel(
    "blocks(rows, 256 // crowd)",
    reads={"x": "rows * width"},
    writes={"y": "rows * width"},
    in_place=True,
    constants={"kind": list(Softmax)},
    tunings=ROW_GROUPS,
)
def softmax(
    team: Team, kind: Const, x: F32, y: F32, rows: int, width: int, scale: float, period: int, first_seen: int
) -> None:
    """With z = x scale and e = exp(z - max z): y = e (1 / sum e), or (z - max z) - log(sum e).

    Row r sees `first_seen` + r mod `period` columns, and the others become zeros.
    """
    slots, chunk = team.scratch + SUM_SCRATCH, team.scratch + SUM_SCRATCH + SLOTS
    for row in share(team, rows):
        source, z, seen = x + row * width, y + row * width, min(width, first_seen + row % period)
        if is_same(x, y):
            for j in range(seen):
                z[j] *= scale
        else:
            for j in range(seen):
                z[j] = source[j] * scale
        top = row_extreme(z, seen, True)
        top = F(0) if kind == Softmax.SAFE and top < -FLOAT_MAX else top
        for j in range(min(seen, SLOTS)):
            slots[j] = F(0)
        for start in range(0, seen, SLOTS):
            count = min(SLOTS, seen - start)
            for j in range(count):
                gap = z[start + j] - top
                raised = exp(F(0) if gap <= _VANISHING else gap)
                chunk[j] = F(0) if gap <= _VANISHING else raised
            for j in range(count):
                slots[j] += chunk[j]
            for j in range(0 if kind == Softmax.LOG else count):
                z[start + j] = chunk[j]
        total = row_sum(slots, min(seen, SLOTS), team.scratch)
        inverse, shift = F(1) / total if total != 0 else F(0), log(total)
        for j in range(seen):
            z[j] = (z[j] - top) - shift if kind == Softmax.LOG else z[j] * inverse
        for j in range(seen, width):
            z[j] = F(0)
