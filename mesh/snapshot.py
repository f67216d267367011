"""A state as bytes, with its digest and with how far it can be trusted."""

import hashlib
from dataclasses import dataclass

from mesh.limits import Step

STEP_BYTES = 8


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


@dataclass(frozen=True)
class Snapshot:
    step: int
    #: The control log under which the state was reached.
    tag: int
    #: The step, the loss ring and the program's state.
    data: bytes | memoryview
    digest: bytes
    #: Whether any peer may start from it: an audit confirmed it, or `unaudited` says what none did.
    #: Any other state is only for the peer that reached it.
    is_base: bool = False
    #: Steps before the base that one peer computed, and no other checked.
    unaudited: StepRange | None = None
    #: The ranks whose gradients went into it since the base.
    sources: frozenset[int] = frozenset()

    @property
    def intact(self) -> bool:
        step = int.from_bytes(self.data[:STEP_BYTES], "little")
        return step == self.step and hashlib.sha256(self.data).digest() == self.digest
