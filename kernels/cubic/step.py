"""The cubic's step, in float32 and unfused. docs/arithmetic.md gives it to the bit.

Each kernel works on the view page as 1024 floats, the samples (X, then Y), and an order of int64: the step,
the first shard, a count, and the steps that were done. Where there is a row of five gradients for each shard,
a subtree's gradients stand in its first row, and -0, which adds nothing, in its others.
"""

import numpy as np

from mesh.kernels.basic.tree_reduce import reduce_in_place
from mesh.kernels.common.system import load_acquire, now_ns, sched_yield, store_release
from mesh.kernels.core.jit import F32, FLOAT_MAX, I64, F, Team, from_bits, inline, pointer_to, to_bits
from mesh.kernels.core.manifest import kernel

STEP, FIRST, COUNT, DONE = range(4)
LANES, SAMPLES, WIDTH = 32, 256, 5
#: A post says where one subtree's words lie: the addresses for even and odd steps, its first shard, its
#: shards, what its stamps add to the step, and whether this peer writes it.
EVEN, ODD, POST_FIRST, POST_COUNT, SALT, IS_OWN = range(6)
POST_WORDS, MAX_POSTS = 6, 64
_LR, _INV_BATCH, _LOSSES = 4, 6, 0x900 // 4
_STATE_SHARDS, _SPINS_A_YIELD = 3, 512
_ONE_WARP = {"grid": "1", "block": "32"}


@inline
def reduce_shards(page: F32, samples: F32, step: int, shards: int, first: int, count: int, work: F32) -> None:
    """Leave the reduced gradients at the start of `work`, whose end holds the lanes."""
    a, b, c, d = page[0], page[1], page[2], page[3]
    lanes = work + count * WIDTH
    for shard in range(count):
        start = (step & (SAMPLES - 1)) * shards + first + shard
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
            own = lanes + value * LANES
            for half in (16, 8, 4, 2, 1):
                for lane in range(half):
                    own[lane] += own[lane + half]
            work[shard * WIDTH + value] = own[0]
    reduce_in_place(work, count, WIDTH)


@inline
def update(page: F32, gradients: F32, step: int) -> bool:
    finite = abs(gradients[0]) <= FLOAT_MAX
    for j in range(4):
        gradients[j + 1] = page[j] - (page[_LR] * gradients[j + 1]) * page[_INV_BATCH]
        finite &= abs(gradients[j + 1]) <= FLOAT_MAX
    if finite:
        for j in range(4):
            page[j] = gradients[j + 1]
        page[_LOSSES + (step & (SAMPLES - 1))] = gradients[0] * page[_INV_BATCH]
    return bool(finite)


def native_compute(state: I64, step: int, first: int, count: int, out: F32) -> int:
    """For a loop outside a kernel. `state` has the addresses of the page, the samples and room to work,
    and then the number of shards.
    """
    page, samples = pointer_to(np.float32, state[0]), pointer_to(np.float32, state[1])
    work = pointer_to(np.float32, state[2])
    reduce_shards(page, samples, step, state[_STATE_SHARDS], first, count, work)
    for value in range(WIDTH):
        out[value] = work[value]
    return 0


def native_apply(state: I64, step: int, rows: F32) -> int:
    reduce_in_place(rows, state[_STATE_SHARDS], WIDTH)
    return update(pointer_to(np.float32, state[0]), rows, step)


@kernel(
    reads={"page": "1024", "samples": "512", "order": "4"},
    writes={"out": "5"},
    listed_as="cubic.sums",
    **_ONE_WARP,
)
def gradients(team: Team, page: F32, samples: F32, order: I64, out: F32, shards: int) -> None:
    """out = the reduced gradients of COUNT shards from FIRST on."""
    if team.part == 0:
        reduce_shards(page, samples, order[STEP], shards, order[FIRST], order[COUNT], team.scratch)
        for value in range(WIDTH):
            out[value] = team.scratch[value]


@kernel(writes={"page": "1024", "rows": "5 * shards", "order": "4"}, listed_as="cubic.apply", **_ONE_WARP)
def apply(team: Team, page: F32, rows: F32, order: I64, shards: int) -> None:
    """Reduce the rows and update. Every row is left at -0."""
    if team.part == 0:
        reduce_in_place(rows, shards, WIDTH)
        order[DONE] = update(page, rows, order[STEP])
        for i in range(shards * WIDTH):
            rows[i] = F(-0.0)


@kernel(reads={"samples": "512"}, writes={"page": "1024", "order": "4"}, listed_as="cubic.run", **_ONE_WARP)
def run(team: Team, page: F32, samples: F32, order: I64, shards: int) -> None:
    """COUNT whole steps."""
    if team.part == 0:
        done = 0
        while done < order[COUNT]:
            reduce_shards(page, samples, order[STEP] + done, shards, 0, shards, team.scratch)
            if not update(page, team.scratch, order[STEP] + done):
                break
            done += 1
        order[DONE] = done


@kernel(
    reads={"samples": "512", "posts": f"{POST_WORDS} * subtrees"},
    writes={"page": "1024", "order": "4"},
    listed_as="cubic.trade",
    **_ONE_WARP,
)
def trade(
    team: Team, page: F32, samples: F32, order: I64, posts: I64, subtrees: int, shards: int, patience_ns: int
) -> None:
    """Up to COUNT steps in lockstep, through the words of shared memory that the posts name, own ones first.

    A word holds a stamp of the step above a float's bits. It moves as a whole, so no two accesses need
    an order. The run ends early at a wait longer than `patience_ns`, or at a step that is not finite.
    """
    if team.part:
        return
    clock, rows = pointer_to(np.int64, team.scratch), team.scratch + 16
    work, order[DONE] = rows + shards * WIDTH, 0
    for step in range(order[STEP], order[STEP] + order[COUNT]):
        for i in range(shards * WIDTH):
            rows[i] = F(-0.0)
        for subtree in range(subtrees):
            post = posts + subtree * POST_WORDS
            words, row = pointer_to(np.int64, post[step & 1]), rows + post[POST_FIRST] * WIDTH
            stamp = (step + post[SALT]) << 32
            if post[IS_OWN]:
                reduce_shards(page, samples, step, shards, post[POST_FIRST], post[POST_COUNT], work)
                for value in range(WIDTH):
                    row[value] = work[value]
                    store_release(words + value, stamp | to_bits(work[value]) & 0xFFFFFFFF)
            elif not _await(words, stamp, row, clock, patience_ns):
                return
        reduce_in_place(rows, shards, WIDTH)
        if not update(page, rows, step):
            return
        order[DONE] += 1


@inline
def _await(words: I64, stamp: int, row: F32, clock: I64, patience_ns: int) -> bool:
    spins, deadline_ns = 0, 0
    for value in range(WIDTH):
        while True:
            word = load_acquire(words + value)
            if (word ^ stamp) >> 32 == 0:
                break
            spins += 1
            if spins % _SPINS_A_YIELD == 0:
                deadline_ns = deadline_ns or now_ns(clock) + patience_ns
                if now_ns(clock) > deadline_ns:
                    return False
                sched_yield(())
        row[value] = from_bits(np.int32(word))
    return True
