"""What the round loop needs from a link that can take many routine steps in one tight loop."""

from collections.abc import Mapping
from typing import Protocol

from mesh.tree import Span

#: The control log's tag and the audit's epoch. Gradients hold only under one of each.
Era = tuple[int, int]


class FusedSteps(Protocol):
    def run(self, step: int, count: int, spans: Mapping[int, Span], era: Era) -> tuple[int, bool]:
        """Take up to `count` steps with the peers that own `spans`, each wait brief.

        Return the steps done, and whether the next one must now be published in the ordinary way.
        """

    def peek(self, rank: int, step: int, span: Span, era: Era) -> bytes | None:
        """The slot that a rank left for a step during its own `run`, if it did."""

    def forget(self) -> None:
        """Withdraw the slots that we left, since the state that they came from may have been wrong."""
