"""Add vectors by the fixed tree: neighbours in pairs, an odd one carried up, and again."""

from mesh.kernels.common.tilings import THREAD_GROUPS, ThreadGroup
from mesh.kernels.core.jit import F32, Team, blocks, inline, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor

_STRETCH = 1024


def tree_reduce(parts: Tensor, out: Tensor) -> Launch:
    """`parts` has shape (groups, outer, inner, width). Its third axis is reduced, and then its second."""
    groups, outer, inner, width = parts.shape
    threads = ThreadGroup(32 if outer * inner > 16 else 1)
    return _tree_reduce(parts, out, groups, outer, inner, width, tuning=threads)


def is_copy(launch: Launch) -> bool:
    """Whether a launch is this kernel's, with a single part to add."""
    return launch.kernel is _tree_reduce and launch.arguments["outer"] == launch.arguments["inner"] == 1


@inline
def reduce_in_place(parts: F32, count: int, width: int) -> None:
    """The total replaces the first of `count` rows."""
    gap = 1
    while gap < count:
        first = 0
        while first + gap < count:
            _accumulate(parts + first * width, parts + (first + gap) * width, width)
            first += 2 * gap
        gap *= 2


@kernel(
    "groups * blocks(width, 256 // crowd)",
    reads={"parts": "groups * outer * inner * width"},
    writes={"out": "groups * width"},
    tunings=THREAD_GROUPS,
    listed_as="fold.fold",
)
def _tree_reduce(team: Team, parts: F32, out: F32, groups: int, outer: int, inner: int, width: int) -> None:
    stretches, count = blocks(width, _STRETCH), outer * inner
    for item in share(team, groups * stretches):
        group, start = item // stretches, item % stretches * _STRETCH
        x, y, size = parts + group * count * width + start, out + group * width + start, width - start
        size = min(size, _STRETCH)
        if count == 2:
            for i in range(size):
                y[i] = x[i] + x[width + i]
        elif count == 4:
            for i in range(size):
                y[i] = (x[i] + x[width + i]) + (x[2 * width + i] + x[3 * width + i])
        else:
            # A stack holds the sums of the whole subtrees so far.
            top = team.scratch
            for first in range(outer):
                for second in range(inner):
                    row = x + (first * inner + second) * width
                    for i in range(size):
                        top[i] = row[i]
                    top = _merge(top, size, second, inner) + size
                top = _merge(top + -size, size, first, outer) + size
            for i in range(size):
                y[i] = team.scratch[i]


@inline
def _merge(top: F32, size: int, place: int, count: int) -> F32:
    """Add the subtrees that leaf `place` of `count` completes. Return the stack's new top."""
    bits = place
    while bits & 1 or (bits and place == count - 1):
        if bits & 1:
            _accumulate(top + -size, top, size)
            top = top + -size
        bits >>= 1
    return top


@inline
def _accumulate(total: F32, part: F32, size: int) -> None:
    for i in range(size):
        total[i] += part[i]
