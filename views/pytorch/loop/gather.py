"""Give every peer each shard's bytes, by all-reduces in which the shards fill different places."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from mesh.program import Floats
from mesh.tree import Span
from mesh.views.caller import CallerProgram, Total

#: The most floats in one round. Each carries three bytes, as a whole number that adding 0 leaves exact.
MOST_FLOATS = 1 << 22
_SIZE_BYTES = 6

#: A shard's bytes. It should remember them, since it may be asked again.
Blob = Callable[[int], bytes]


def gather(
    program: CallerProgram, blob: Blob, shards: int, sizes: Sequence[int] | None = None
) -> list[bytes]:
    """Without `sizes`, a first round trades them."""
    if sizes is None:
        lengths = gather(
            program, lambda shard: len(blob(shard)).to_bytes(_SIZE_BYTES), shards, [_SIZE_BYTES] * shards
        )
        sizes = [int.from_bytes(length) for length in lengths]
    starts = [0, *accumulate(-(-size // 3) for size in sizes)]
    data = bytearray()
    for first in range(0, starts[-1], MOST_FLOATS):
        program.all_reduce(stretch := _Stretch(blob, starts, first))
        data += stretch.data
    return [bytes(data[3 * start : 3 * start + size]) for start, size in zip(starts, sizes, strict=False)]


class _Stretch:
    def __init__(self, blob: Blob, starts: Sequence[int], first: int) -> None:
        self._blob, self._starts, self._first = blob, starts, first
        self.width, self.data = min(MOST_FLOATS, starts[-1] - first), b""

    def compute(self, node: Span, out: Floats) -> None:
        out[:] = 0
        for shard in range(*node):
            start = self._starts[shard]
            first, end = max(start, self._first), min(self._starts[shard + 1], self._first + self.width)
            if first < end:
                part = self._blob(shard)[3 * (first - start) : 3 * (end - start)].ljust(
                    3 * (end - first), b"\0"
                )
                words = np.zeros((end - first, 4), np.uint8)
                words[:, :3] = np.frombuffer(part, np.uint8).reshape(-1, 3)
                out[first - self._first : end - self._first] = words.view(np.uint32)[:, 0]

    def finish(self, total: Total | None) -> bool:
        floats = np.empty(self.width, np.float32)
        if total:
            total(floats)
        else:
            self.compute((0, len(self._starts) - 1), floats)
        self.data = floats.astype(np.uint32).view(np.uint8).reshape(-1, 4)[:, :3].tobytes()
        return True
