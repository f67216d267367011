"""`--link shm`: gradients travel through memory that the peers of one host share.

Each daemon writes one anonymous file of its own, and maps the others' through /proc. So only their user can
reach them, and nothing outlasts the processes. A file has a page of stamped words for the compiled loop,
and then a slot for each parity. A ZeroMQ frame announces a slot, with a checksum that exposes a torn read.
"""

import mmap
import os
import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_64_intdigest

from mesh.errors import BadMessage, MeshError
from mesh.exchange.fused import Era
from mesh.messages import Gradients, Hello
from mesh.page import PAGE_BYTES
from mesh.tree import Span, subtrees

if TYPE_CHECKING:
    from mesh.views.cubic import Cubic

_REFERENCE = struct.Struct("<QQ")
_SMALLEST_SHARED_BYTES = 4096
# Each subtree's words have a cache line, and each parity half of the page.
_LINE_WORDS, _HALF_WORDS = 8, PAGE_BYTES // 16


def _name(boot: int) -> str:
    return f"lockstep-mesh-{boot:016x}"


class SharedPages:
    def __init__(self, rank: int, boot: int, slot_bytes: int) -> None:
        self._rank, self._slot_bytes = rank, slot_bytes + -slot_bytes % PAGE_BYTES
        if not hasattr(os, "memfd_create"):
            raise MeshError("--link shm needs Linux")
        self.descriptor = os.memfd_create(_name(boot))
        os.fchmod(self.descriptor, 0o600)
        # The file is sparse: it takes only as much memory as the gradients do.
        os.ftruncate(self.descriptor, PAGE_BYTES + 2 * self._slot_bytes)
        self.pages = {rank: np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)}

    def attach(self, hello: Hello) -> str:
        """Map a peer's file. Return why that cannot be done, if so."""
        path = f"/proc/{hello.pid}/fd/{hello.page}"
        try:
            if os.readlink(path) != f"/memfd:{_name(hello.boot)} (deleted)":
                raise FileNotFoundError
            with open(path, "r+b") as file:
                self.pages[hello.rank] = np.frombuffer(
                    mmap.mmap(file.fileno(), len(self.pages[self._rank])), np.uint8
                )
        except (OSError, ValueError):
            return "--link shm needs all peers on one host, under one user and in one process namespace"
        return ""

    def room(self, step: int, size: int) -> memoryview:
        """Sums that are computed here need no copy."""
        return self._slot(self._rank, step, size).data

    def deposit(self, gradients: Gradients) -> Gradients:
        """The message to send in place of large gradients."""
        if len(gradients.payload) < _SMALLEST_SHARED_BYTES:
            return gradients
        payload = np.frombuffer(gradients.payload, np.uint8)
        slot = self._slot(self._rank, gradients.step, len(payload))
        if not np.may_share_memory(slot, payload):
            slot[:] = payload
        reference = _REFERENCE.pack(len(gradients.payload), xxh3_64_intdigest(gradients.payload))
        return replace(gradients, payload=reference, is_shared=True)

    def collect(self, rank: int, gradients: Gradients) -> Gradients | None:
        """The inverse. None if the sender has since moved on, and used the slot again."""
        if len(gradients.payload) != _REFERENCE.size or rank not in self.pages:
            raise BadMessage("malformed message: it names no slot of shared memory")
        size, checksum = _REFERENCE.unpack(gradients.payload)
        payload = self._slot(rank, gradients.step, size).copy().data
        return (
            replace(gradients, payload=payload, is_shared=False)
            if xxh3_64_intdigest(payload) == checksum
            else None
        )

    def _slot(self, rank: int, step: int, size: int) -> "np.typing.NDArray[np.uint8]":
        start = PAGE_BYTES + step % 2 * self._slot_bytes
        return self.pages[rank][start : start + min(size, self._slot_bytes)]


class SharedMemorySteps:
    """The express through the pages' words, for the cubic."""

    def __init__(self, rank: int, shared: SharedPages, program: "Cubic") -> None:
        self._rank, self._pages, self._program = rank, shared.pages, program
        self._mapped: dict[int, tuple[object, int, object]] = {}
        self._route: object = None
        self._is_open = False
        # Compile now, so that no round's wait has to cover it.
        self._open({rank: (0, 1)}, (0, 0))

    def run(self, step: int, count: int, spans: Mapping[int, Span], era: Era) -> tuple[int, bool]:
        route = spans, era, [rank in self._pages and self._address(rank) for rank in spans]
        if route != self._route:
            self._route, self._is_open = route, all(route[2]) and self._open(spans, era)
        if not self._is_open:
            return 0, True
        done = self._program.trade(step, count)
        return done, done < count

    def peek(self, rank: int, step: int, span: Span, era: Era) -> bytes | None:
        if rank not in self._pages or span[0] == span[1]:
            return None
        words, values = self._pages[rank][:PAGE_BYTES].view(np.uint64), []
        for place, node in enumerate(subtrees(self._program.shards, span)):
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
            (even, even + 8 * _HALF_WORDS, node[0], node[1] - node[0], _salt(era, node), rank == self._rank)
            for rank in sorted(spans, key=lambda rank: rank != self._rank)
            for place, node in enumerate(subtrees(self._program.shards, spans[rank]))
            for even in [self._address(rank) + 8 * place * _LINE_WORDS]
        ]
        # A peer with no shards would write nothing, and the others would leave it behind.
        return all(first < end for first, end in spans.values()) and self._program.open_trade(posts)

    def _address(self, rank: int) -> int:
        """Of a rank's words, as the program's device sees them."""
        page = self._pages[rank]
        if rank not in self._mapped or self._mapped[rank][0] is not page:
            tensor = self._program.backend.share(page[:PAGE_BYTES])
            self._mapped[rank] = page, tensor.address, tensor
        return self._mapped[rank][1]


def _salt(era: Era, node: Span) -> int:
    return xxh3_64_intdigest(struct.pack("<4Q", *era, *node)) >> 32
