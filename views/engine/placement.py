"""Give buffers their offsets in one block of memory, so that those that live at one time never overlap."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence

from mesh.kernels.core.jit import blocks
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Memory

_ALIGNMENT = 256
# Smaller buffers are not reused: that would save little, and make independent launches wait on each other.
_REUSED_BYTES = 1 << 20
_RESTING_BYTES = 256 << 20


class _Heap:
    def __init__(self) -> None:
        self.end = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int, may_reuse: bool) -> int:
        """The tightest gap that fits, or else the end."""
        fits = [gap for gap in self._gaps if may_reuse and gap[1] - gap[0] >= size]
        last = [gap for gap in self._gaps[-1:] if may_reuse and gap[1] == self.end]
        start, stop = min(fits or last, key=lambda gap: gap[1] - gap[0], default=(self.end, self.end))
        if stop > start:
            self._gaps.remove((start, stop))
        if start + size < stop:
            bisect.insort(self._gaps, (start + size, stop))
        self.end = max(self.end, start + size)
        return start

    def give_back(self, start: int, size: int) -> None:
        stop, neighbours = (
            start + size,
            [gap for gap in self._gaps if gap[1] == start or gap[0] == start + size],
        )
        for gap in neighbours:
            self._gaps.remove(gap)
            start, stop = min(start, gap[0]), max(stop, gap[1])
        bisect.insort(self._gaps, (start, stop))


def place(
    launches: Sequence[Launch], kept: Collection[Memory], lag: int = 0
) -> tuple[dict[Memory, int], int]:
    """The offsets of the buffers that have no memory yet, and the size of the block.

    All but the largest rest for `lag` launches after their last use, so that those need not wait for it.
    """
    uses = [
        dict.fromkeys(a.tensor.memory for a in launch.accesses if not a.tensor.memory.device)
        for launch in launches
    ]
    last_use = {memory: index for index, memories in enumerate(uses) for memory in memories}
    sizes = {memory: _ALIGNMENT * blocks(memory.size, _ALIGNMENT) for memory in last_use}
    heap, resting = _Heap(), defaultdict[int, list[Memory]](list)
    # The small ones come first, so that they do not cut the gaps apart.
    offsets = {memory: heap.take(size, False) for memory, size in sizes.items() if size < _REUSED_BYTES}
    for index, memories in enumerate(uses):
        offsets |= {memory: heap.take(sizes[memory], True) for memory in memories if memory not in offsets}
        for memory in memories:
            if last_use[memory] == index and sizes[memory] >= _REUSED_BYTES and memory not in kept:
                resting[index + lag * (sizes[memory] <= _RESTING_BYTES)].append(memory)
        for memory in resting.pop(index, ()):
            heap.give_back(offsets[memory], sizes[memory])
    return offsets, heap.end
