"""Fused steps over `--link shm`, in one kernel of the program's."""

import struct
from collections.abc import Mapping

import numpy as np
from xxhash import xxh3_64_intdigest

from mesh.core import Era, Record
from mesh.page import PAGE_BYTES
from mesh.peers.net.shared_memory import SharedPages
from mesh.tree import Span, subtrees
from mesh.views.spec.workload import FusedLoop, Post, Workload

# Each subtree's words have a cache line, and each parity half of the page.
_LINE_WORDS, _HALF_WORDS = 8, PAGE_BYTES // 16


class SharedMemorySteps:
    """Each 64-bit word of the first page holds a stamp of the step, and a value."""

    def __init__(self, rank: int, shared: SharedPages, program: Workload, loop: FusedLoop) -> None:
        assert program.width <= _LINE_WORDS
        self._rank, self._pages, self._program, self._loop = rank, shared.pages, program, loop
        self._mapped: dict[int, tuple[object, int, object]] = {}
        self._route: object = None
        self._is_open = False
        # Compile now, so that no round's wait has to cover it.
        self._open({rank: (0, 1)}, (0, 0))

    def run(
        self, step: int, count: int, spans: Mapping[int, Span], era: Era, record: Record
    ) -> tuple[int, bool]:
        """The kernel is too quick to keep a record."""
        route = spans, era, [rank in self._pages and self._address(rank) for rank in spans]
        if route != self._route:
            self._route, self._is_open = route, all(route[2]) and self._open(spans, era)
        if not self._is_open:
            return 0, True
        done = self._loop.trade(step, count)
        return done, done < count

    def peek(self, rank: int, step: int, span: Span, era: Era) -> bytes | None:
        if rank not in self._pages or span[0] == span[1]:
            return None
        words, values = self._pages[rank][:PAGE_BYTES].view(np.uint64), []
        for place, node in enumerate(subtrees(self._loop.shards, span)):
            start = step % 2 * _HALF_WORDS + place * _LINE_WORDS
            for word in words[start : start + self._program.width].tolist():
                if word >> 32 != (step + _salt(era, node)) % 2**32:
                    return None
                values.append(word % 2**32)
        return struct.pack(f"<{len(values)}I", *values)

    def forget(self) -> None:
        self._pages[self._rank][:PAGE_BYTES] = 0

    def _open(self, spans: Mapping[int, Span], era: Era) -> bool:
        posts = [
            Post(
                even, even + 8 * _HALF_WORDS, node[0], node[1] - node[0], _salt(era, node), rank == self._rank
            )
            for rank in sorted(spans, key=lambda rank: rank != self._rank)
            for place, node in enumerate(subtrees(self._loop.shards, spans[rank]))
            for even in [self._address(rank) + 8 * place * _LINE_WORDS]
        ]
        # A peer with no shards would write nothing, and the others would leave it behind.
        return all(first < end for first, end in spans.values()) and self._loop.open_trade(posts)

    def _address(self, rank: int) -> int:
        """Of a rank's words, as the program's device sees them."""
        page = self._pages[rank]
        if rank not in self._mapped or self._mapped[rank][0] is not page:
            tensor = self._loop.backend.share(page[:PAGE_BYTES])
            self._mapped[rank] = page, tensor.address, tensor
        return self._mapped[rank][1]


def _salt(era: Era, node: Span) -> int:
    return xxh3_64_intdigest(struct.pack("<4Q", *era, *node)) >> 32
