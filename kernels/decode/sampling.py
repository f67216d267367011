"""Draw one token from the selected logits. docs/language.md gives the steps; all sums run in order.

The state and the result are blocks of int64 that start with a magic word. Once the state's STOP is set,
a draw does nothing, so that draws can be queued ahead.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from mesh.kernels.common.elementary import exp
from mesh.kernels.core.jit import F32, I64, F, Team, inline, pointer_to
from mesh.kernels.core.manifest import kernel
from mesh.kernels.decode.selection import MAX_BEST, id_of

MAX_WINDOW = 64
STATE_MAGIC, RESULT_MAGIC = (int.from_bytes(word, "little") for word in (b"LMSAMPS1", b"LMSAMPR1"))
#: The state: the generator, the tokens emitted, a Stop, the last place of the context that is filled, and
#: a ring of the latest tokens. The result has the same words, but for the generator.
MAGIC, GENERATOR, EMITTED, STOP, PLACE, TOKENS = range(6)
BLOCK_WORDS = TOKENS + MAX_WINDOW


class Stop(IntEnum):
    NONE = 0
    END_TOKEN = 1
    BUDGET = 2
    NAN = 3
    BAD_MAGIC = 4


@inline
def xorshift(state: Any) -> Any:
    state ^= state << 13 & 0xFFFFFFFF
    state ^= state >> 17
    return state ^ (state << 5 & 0xFFFFFFFF)


@kernel(
    "1",
    block=str(MAX_BEST),
    reads={"logits": "rows * size", "keys": "best"},
    writes={"state": str(BLOCK_WORDS), "result": str(BLOCK_WORDS), "context": "length"},
    optional=("context",),
)
def draw(
    team: Team, logits: F32, keys: I64, state: I64, result: I64, context: F32,
    rows: int, size: int, best: int, length: int, inverse_temperature: float, top_k: int, top_p: float,
    penalty: float, window: int, budget: int, end0: int, end1: int, end2: int, end3: int,
) -> None:  # fmt: skip
    """Greedy if `inverse_temperature` is 0. The token also joins `context`, which slides once it is full."""
    if team.part:
        return
    if state[MAGIC] != STATE_MAGIC or result[MAGIC] != RESULT_MAGIC:
        result[STOP] = Stop.BAD_MAGIC.value
        return
    if state[STOP]:
        return
    x, token = logits + min(state[PLACE], rows - 1) * size, id_of(keys[0])
    if x[token] != x[token]:
        result[STOP] = state[STOP] = Stop.NAN.value
        return
    if inverse_temperature != 0:
        ids, p = pointer_to(np.int64, team.scratch), team.scratch + 2 * MAX_BEST
        for i in range(best):
            place = 0
            for j in range(best):
                place += id_of(keys[j]) < id_of(keys[i])
            ids[place] = id_of(keys[i])
        for i in range(best):
            logit = x[ids[i]]
            for back in range(min(window, state[EMITTED])):
                if state[TOKENS + (state[EMITTED] - 1 - back) % MAX_WINDOW] == ids[i]:
                    logit = logit / penalty if logit > 0 else logit * penalty
            p[i] = logit * inverse_temperature
        _softmax(p, best)
        state[GENERATOR] = xorshift(state[GENERATOR])
        token = ids[_pick(p, best, _floor(p, best, top_k, top_p), F(state[GENERATOR] >> 8) * F(2.0**-24))]
    ring, emitted = TOKENS + state[EMITTED] % MAX_WINDOW, state[EMITTED] + 1
    is_end = token in (end0, end1, end2, end3)
    result[ring] = state[ring] = token
    result[EMITTED] = state[EMITTED] = emitted
    result[STOP] = state[STOP] = Stop.END_TOKEN.value if is_end else Stop.BUDGET.value * (emitted >= budget)
    if context:
        if state[PLACE] + 1 < length:
            state[PLACE] += 1
        else:
            for j in range(length - 1):
                context[j] = context[j + 1]
        context[min(state[PLACE], length - 1)] = F(token)


@inline
def _softmax(p: F32, count: int) -> None:
    top, total = p[0], F(0)
    for i in range(count):
        top = max(top, p[i])
    for i in range(count):
        p[i] = F(1) if p[i] == top else exp(p[i] - top)
        total += p[i]
    for i in range(count):
        p[i] /= total


@inline
def _floor(p: F32, count: int, top_k: int, top_p: Any) -> Any:
    """The least probability that top_k and top_p leave."""
    falling = p + MAX_BEST
    for i in range(count):
        place = 0
        for j in range(count):
            place += p[j] > p[i] or (p[j] == p[i] and j < i)
        falling[place] = p[i]
    floor, mass = falling[top_k - 1] if 0 < top_k < count else F(0), F(0)
    for i in range(count if top_p < 1 else 0):
        mass += falling[i]
        if mass >= top_p:
            return max(floor, falling[i])
    return floor


@inline
def _pick(p: F32, count: int, floor: Any, u: Any) -> int:
    total, running, last = F(0), F(0), 0
    for i in range(count):
        p[i] = F(0) if p[i] < floor else p[i]
        total += p[i]
    for i in range(count):
        running += p[i] / total
        last = i if p[i] > 0 else last
        if running > u:
            break
    return last
