"""`--link shm`: gradients travel through memory that the peers of one host share.

Each daemon writes one anonymous file of its own, and maps the others' through /proc. So only their user can
reach them, and nothing outlasts the processes. A file has a page of stamped words for a fused loop,
and then a slot for each parity. A ZeroMQ frame announces a slot, with a checksum that exposes a torn read.
"""

import mmap
import os
import struct
from dataclasses import replace

import numpy as np
from xxhash import xxh3_64_intdigest

from mesh.errors import BadMessage, MeshError
from mesh.messages import Gradients, Hello
from mesh.page import PAGE_BYTES

_REFERENCE = struct.Struct("<QQ")
_SMALLEST_SHARED_BYTES = 4096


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
        #: How many messages have gone through the file.
        self.deposits = 0
        self.pages = {rank: np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)}

    def close(self) -> None:
        os.close(self.descriptor)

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

    def buffer(self, step: int, size: int) -> memoryview:
        """Gradients that are computed here need no copy."""
        return self._slot(self._rank, step, size).data

    def deposit(self, gradients: Gradients) -> Gradients:
        """The message to send in place of large gradients."""
        if len(gradients.payload) < _SMALLEST_SHARED_BYTES:
            return gradients
        payload = np.frombuffer(gradients.payload, np.uint8)
        slot = self._slot(self._rank, gradients.step, len(payload))
        if not np.may_share_memory(slot, payload):
            slot[:] = payload
        self.deposits += 1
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
