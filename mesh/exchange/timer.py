"""Bound a round's wait, and keep the page's timeout flags."""

from collections.abc import Sequence

from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.errors import name_ranks
from mesh.page import STEPS_PER_TASK
from mesh.state.replica import Replica


class RoundTimer:
    def __init__(self, context: Context, contacts: Contacts, replica: Replica) -> None:
        self._timeout_s, self._outbox = context.settings.timeout_s, context.outbox
        self._contacts, self._replica = contacts, replica
        self.timeouts = 0
        #: Since when the open round has waited. Its owner clears this when the round is over.
        self.since_s: float | None = None
        #: While set, a round that has timed out stays open without counting further timeouts.
        self.is_patient = False
        self._deadline_s, self._is_counted, self._clean_steps = 0.0, False, 0

    def start(self, now_s: float) -> None:
        self.since_s, self._is_counted, self._deadline_s = now_s, False, now_s + self._timeout_s

    def renew(self, now_s: float) -> None:
        """Give a round that has timed out a whole new wait."""
        self._clean_steps, self._is_counted, self._deadline_s = 0, False, now_s + self._timeout_s

    def expires(self, missing: Sequence[int], blockers: Sequence[int], now_s: float) -> bool:
        """Whether the wait times out now. It lasts for as long as a blocker is at work."""
        if now_s >= self._deadline_s:
            self._deadline_s = self._contacts.patience_s(blockers, now_s)
        if now_s < self._deadline_s:
            return False
        page, step = self._replica.page, self._replica.step
        if not page.pending:
            causes = "; ".join(self._contacts.describe(rank, now_s) for rank in missing)
            self._outbox.warnings.append(f"step {step} timed out awaiting {name_ranks(missing)}: {causes}")
        self.timeouts += not (self.is_patient and self._is_counted)
        page.flag_timeout(step)
        self._clean_steps, self._is_counted, self._deadline_s = 0, True, now_s + self._timeout_s
        self._outbox.news = True
        return True

    def note_steps(self, done: int, limit: int) -> None:
        """Steps were taken while the page's ERR is set."""
        self._replica.page.clear_pending()
        self._clean_steps += done
        if self._clean_steps >= STEPS_PER_TASK or self._replica.step >= limit:
            self._replica.page.clear_err()
