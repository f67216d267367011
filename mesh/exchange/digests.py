"""Audits that ride on rounds: when a header carries our digest, and what the partners' headers show."""

from collections.abc import Mapping

from mesh.exchange.interface import Assignment
from mesh.messages import Gradients
from mesh.state.audit import Auditor, PeerDigest
from mesh.state.replica import Replica


class RoundDigests:
    def __init__(self, replica: Replica, auditor: Auditor) -> None:
        self._replica, self._auditor = replica, auditor
        #: Whether the next round is to have an audit.
        self.is_asked = True

    def is_wanted(self, assignment: Assignment) -> bool:
        return bool(assignment.partners) and (self.is_asked or not self._auditor.settled)

    def header(self, assignment: Assignment, now_s: float) -> Gradients:
        """Our message for the round that begins, as yet without gradients."""
        replica, auditor = self._replica, self._auditor
        digest = replica.snapshot().mark if self.is_wanted(assignment) and self._can_audit() else b""
        # A partner that has settled takes our digest in each round, and so is never due to give its own.
        audit_next = not auditor.settled or (not digest and now_s >= auditor.due_s)
        own = Gradients(
            replica.serial, replica.tag, auditor.alarm.epoch, assignment.own, audit_next, digest, b""
        )
        own.is_marked = bool(digest and auditor.base.unaudited)
        return own

    def record(self, own: Gradients) -> None:
        """Keep what a repair needs to tell whose gradients were wrong."""
        if not own.is_carried:
            self._auditor.record(own.step, own.span, own.payload)

    def agree(self, own: Gradients, headers: Mapping[int, Gradients], now_s: float) -> bool:
        """Return False if a partner's digest has sounded an alarm."""
        audit_next, digests = own.audit_next, {}
        for rank, header in headers.items():
            audit_next |= header.audit_next
            if header.digest:
                digests[rank] = PeerDigest(header.digest, header.is_marked)
        if digests and self._can_audit():
            if not self._auditor.compare(digests, now_s):
                return False
            self.record(own)
        if self._replica.stepwise:
            # Whoever was asked for its digest too late gives it at the next step.
            attached = len(digests) + bool(own.digest)
            audit_next |= 0 < attached <= len(headers) or (self.is_asked and not own.digest)
        self.is_asked = audit_next
        return True

    def _can_audit(self) -> bool:
        return self._replica.has_state and not self._replica.is_past_first_round
