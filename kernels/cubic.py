"""The cubic's step, in float32 and unfused. docs/arithmetic.md gives it to the bit.

Each kernel works on the view page as 1024 floats, the samples (X, then Y), a row of five sums for each
shard, and an order of int64: the step, the first shard, a count, and the steps that were done.
"""

import numpy as np

from mesh.kernels.fold import fold_in_place
from mesh.kernels.jit import FLOAT_MAX, F, inline, kernel
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Floats, Launch, Longs

STEP, FIRST, COUNT, DONE = range(4)
LANES, SAMPLES, WIDTH = 32, 256, 5
_LR, _INV_BATCH, _LOSSES = 4, 6, 0x900 // 4


def cubic_sums(page: Tensor, samples: Tensor, rows: Tensor, order: Tensor, out: Tensor) -> Launch:
    """out = the folded sums of COUNT shards from FIRST on."""
    return Launch(_sums, "cubic:sums", (page, samples, order, out, rows.shape[0]), (1,), LANES)


def cubic_apply(page: Tensor, rows: Tensor, order: Tensor) -> Launch:
    """Fold the rows and update. A subtree's sums stand in its first row, and -0, which adds nothing, in
    its others. Every row is left at -0."""
    return Launch(_apply, "cubic:apply", (page, rows, order, rows.shape[0]), (1,), LANES)


def cubic_run(page: Tensor, samples: Tensor, rows: Tensor, order: Tensor) -> Launch:
    """COUNT whole steps."""
    return Launch(_run, "cubic:run", (page, samples, order, rows.shape[0]), (1,), LANES)


@inline
def _fold_shards(
    page: Floats, samples: Floats, step: int, shards: int, first: int, count: int, work: Floats
) -> None:
    """Leave the folded sums at the start of `work`, whose end holds the lanes."""
    a, b, c, d = page[0], page[1], page[2], page[3]
    lanes = work[count * WIDTH :]
    for shard in range(count):
        start = (step % SAMPLES) * shards + first + shard
        for lane in range(LANES):
            i = (8 * lane + start) & (SAMPLES - 1)
            x = samples[i]
            x2 = x * x
            x3 = x2 * x
            e = (((a + b * x) + c * x2) + d * x3) - samples[SAMPLES + i]
            g = F(2) * e
            lanes[lane], lanes[LANES + lane], lanes[2 * LANES + lane] = e * e, g, g * x
            lanes[3 * LANES + lane], lanes[4 * LANES + lane] = g * x2, g * x3
        for value in range(WIDTH):
            for half in (16, 8, 4, 2, 1):
                for lane in range(half):
                    lanes[np.uint64(value * LANES + lane)] += lanes[np.uint64(value * LANES + lane + half)]
            work[shard * WIDTH + value] = lanes[value * LANES]
    fold_in_place(work, count, WIDTH, 1)


@inline
def _update(page: Floats, sums: Floats, step: int) -> bool:
    finite = abs(sums[0]) <= FLOAT_MAX
    for j in range(4):
        sums[j + 1] = page[j] - (page[_LR] * sums[j + 1]) * page[_INV_BATCH]
        finite &= abs(sums[j + 1]) <= FLOAT_MAX
    if finite:
        for j in range(4):
            page[j] = sums[j + 1]
        page[_LOSSES + step % SAMPLES] = sums[0] * page[_INV_BATCH]
    return bool(finite)


@kernel
def _sums(page: Floats, samples: Floats, order: Longs, out: Floats, shards: int) -> None:
    work = np.empty((order[COUNT] + LANES) * WIDTH, np.float32)
    _fold_shards(page, samples, order[STEP], shards, order[FIRST], order[COUNT], work)
    for value in range(WIDTH):
        out[value] = work[value]


@kernel
def _apply(page: Floats, rows: Floats, order: Longs, shards: int) -> None:
    fold_in_place(rows, shards, WIDTH, 1)
    order[DONE] = _update(page, rows, order[STEP])
    rows[:] = F(-0.0)


@kernel
def _run(page: Floats, samples: Floats, order: Longs, shards: int) -> None:
    work = np.empty((shards + LANES) * WIDTH, np.float32)
    done = 0
    while done < order[COUNT]:
        _fold_shards(page, samples, order[STEP] + done, shards, 0, shards, work)
        if not _update(page, work, order[STEP] + done):
            break
        done += 1
    order[DONE] = done
