"""Take many routine steps, rounds and all, in one compiled loop."""

from collections.abc import Callable, Mapping
from typing import Protocol

from mesh.exchange.interface import Assignment
from mesh.state.audit import Auditor, Era
from mesh.state.replica import Replica
from mesh.tree import Span

#: Told the step, the span and the gradients of each message that a loop has sent.
Record = Callable[[int, Span, memoryview], None]

_POOR_RUN_STEPS, _LONGEST_REST_STEPS = 4, 256


class FusedSteps(Protocol):
    def run(
        self, step: int, count: int, spans: Mapping[int, Span], era: Era, record: Record
    ) -> tuple[int, bool]:
        """Take up to `count` steps with the peers that own `spans`, each wait brief.

        Return the steps done, and whether the next one must now be an ordinary round.
        """

    def peek(self, rank: int, step: int, span: Span, era: Era) -> bytes | None:
        """The gradients that a rank left for a step during its own `run`, if it did."""

    def forget(self) -> None:
        """Withdraw the gradients that we left, since the state that they came from may have been wrong."""


class FusedRunner:
    def __init__(self, steps: FusedSteps, replica: Replica, auditor: Auditor) -> None:
        self._steps, self._replica, self._auditor = steps, replica, auditor
        self.forget = steps.forget
        #: Peers that are far apart, or share a core or a card, cannot answer in time. They try it seldom.
        self.interval = 1

    def run(self, assignment: Assignment, limit: int) -> tuple[int, bool]:
        """As `FusedSteps.run`."""
        replica, auditor = self._replica, self._auditor
        count = replica.burst(limit)
        done, needs_round = self._steps.run(
            replica.step, count, assignment.spans, auditor.era, auditor.record
        )
        if done:
            auditor.rely_on(assignment.partners)
        is_poor = needs_round and done < _POOR_RUN_STEPS
        self.interval = min(2 * self.interval, _LONGEST_REST_STEPS) if is_poor else 1
        return replica.advance(done, done), needs_round

    def peek(self, rank: int, span: Span) -> bytes | None:
        return self._steps.peek(rank, self._replica.step, span, self._auditor.era)
