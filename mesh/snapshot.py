"""A state as bytes, with its digest and with how far it can be trusted."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mesh.errors import StorageError
from mesh.limits import Step

STEP_BYTES = 8
STRETCH_BYTES = 32 << 20
#: From this size on, a state is audited by its checksum, and held outside the process's memory.
LARGE_STATE_BYTES = 64 << 20


@dataclass(frozen=True)
class StepRange:
    """The steps from `first` up to, and without, `end`."""

    first: Step
    end: Step

    def __str__(self) -> str:
        return f"steps {self.first} to {self.end - 1}"


def hull(*stretches: StepRange | None) -> StepRange | None:
    """The shortest stretch that holds them all."""
    filled = [stretch for stretch in stretches if stretch and stretch.first < stretch.end]
    return StepRange(min(s.first for s in filled), max(s.end for s in filled)) if filled else None


def stretches(data: bytes | memoryview, start: int = 0, end: int | None = None) -> Iterator[memoryview]:
    """If the data lies in a file, each stretch leaves the process's memory when the next is taken."""
    view = memoryview(data).cast("B")[start:end]
    for first in range(0, len(view), STRETCH_BYTES):
        yield view[first : first + STRETCH_BYTES]
        if let_go := getattr(view.obj, "let_go", None):
            let_go()


def digest_of(data: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for stretch in stretches(data):
        digest.update(stretch)
    return digest.digest()


class Content(Protocol):
    """The step, the loss ring and the program's state, with their digest."""

    @property
    def size(self) -> int: ...

    @property
    def is_ready(self) -> bool:
        """Until then, `data` and `digest` block. Both raise StorageError if they could not be made."""

    @property
    def has_failed(self) -> bool: ...

    @property
    def data(self) -> bytes | memoryview: ...

    @property
    def digest(self) -> bytes: ...


class InHand(NamedTuple):
    data: bytes | memoryview = b""
    digest: bytes = b""
    is_ready: bool = True
    has_failed: bool = False

    @property
    def size(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class Snapshot:
    step: int
    #: The control log under which the state was reached.
    tag: int
    content: Content = field(default_factory=InHand)
    #: Whether any peer may start from it: an audit confirmed it, or `unaudited` says what none did.
    #: Any other state is only for the peer that reached it.
    is_base: bool = False
    #: Steps before the base that one peer computed, and no other checked.
    unaudited: StepRange | None = None
    #: The ranks whose gradients went into it since the base.
    sources: frozenset[int] = frozenset()
    #: A large state's, once a program has held it.
    checksum: bytes = b""

    @property
    def data(self) -> bytes | memoryview:
        return self.content.data

    @property
    def digest(self) -> bytes:
        return self.content.digest

    @property
    def known_digest(self) -> bytes:
        """Empty while it is being taken."""
        return self.digest if self.content.is_ready else b""

    def wait_for_digest(self) -> bytes:
        """Empty if the state could not be kept."""
        with suppress(StorageError):
            return self.digest
        return b""

    @property
    def mark(self) -> bytes:
        """What an audit compares."""
        return self.checksum or self.digest

    @property
    def intact(self) -> bool:
        digest = self.wait_for_digest()
        return (
            bool(digest)
            and self.data[:STEP_BYTES] == self.step.to_bytes(STEP_BYTES, "little")
            and digest_of(self.data) == digest
        )
