"""Find the exact best few of a row of logits.

A key is an int64 that orders logits by value, then by lowest id: the value's ordered bits above the id's
complement. -0 counts as +0, and a NaN as the largest of all.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mesh.kernels.common.rows import ordered
from mesh.kernels.core.jit import F32, I64, F, Team, blocks, inline, pointer_to, share, to_bits
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor

MAX_BEST = 64
EMPTY = -(2**63)
_CHUNK, _GLANCE = 4096, 64


def select(
    logits: Tensor, row: Tensor | None, best: int, buffer: Callable[[int], Tensor]
) -> tuple[list[Launch], Tensor]:
    """Launches that leave the keys of the best, in descending order, and the tensor that will hold them.

    `row` holds the number of the row of logits, or of a later one. `buffer` makes int64 vectors.
    """
    rows, size = logits.shape
    keys = buffer(blocks(size, _CHUNK) * best)
    launches = [_narrow(logits, row, None, keys, rows, size, best)]
    while keys.size > best:
        fewer = buffer(blocks(keys.size, _CHUNK) * best)
        launches.append(_narrow(None, None, keys, fewer, 1, keys.size, best))
        keys = fewer
    return launches, keys


@inline
def id_of(key: Any) -> Any:
    return ~key & 0xFFFFFFFF


@inline
def _rank(value: Any) -> Any:
    return ordered(to_bits(value + F(0))) if value == value else np.int32(0x7FFFFFFF)


@kernel(
    f"blocks(size, {_CHUNK})",
    reads={"logits": "rows * size", "row": "1", "keys": "size"},
    writes={"out": f"blocks(size, {_CHUNK}) * best"},
    optional=("logits", "row", "keys"),
)
def _narrow(team: Team, logits: F32, row: I64, keys: I64, out: I64, rows: int, size: int, best: int) -> None:
    """The best of each chunk of logits or keys: first every chunk's first, and EMPTY where it has too few."""
    chunks, held = blocks(size, _CHUNK), pointer_to(np.int64, team.scratch)
    x = logits + (min(row[0], rows - 1) * size if row else 0)
    for chunk in share(team, chunks):
        for place in range(best):
            held[place] = EMPTY
        for start in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, size), _GLANCE):
            glance = range(start, min(start + _GLANCE, size))
            if logits:
                top = np.int32(-(2**31))
                for i in glance:
                    top = max(top, _rank(x[i]))
                if top < held[best - 1] >> 32:
                    continue
            for i in glance:
                key, place = np.int64(_rank(x[i])) << 32 | id_of(i) if logits else keys[i], best - 1
                if key > held[place]:
                    while place and key > held[place - 1]:
                        held[place] = held[place - 1]
                        place -= 1
                    held[place] = key
        for place in range(best):
            out[place * chunks + chunk] = held[place]
