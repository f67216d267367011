"""Compare states, and after a mismatch replay to find and repair whoever went wrong."""

import math
from dataclasses import replace

from xxhash import xxh3_64_intdigest

from mesh.contacts import Contacts
from mesh.context import Context, name_ranks
from mesh.messages import Alarm, Finding
from mesh.replica import Replica, Snapshot
from mesh.tree import Span, subtrees

# Hashing runs at about 1 GB/s, so spacing audits by this keeps a large model's under 1% of the time.
_AUDITED_BYTES_PER_S = 10e6
_MAX_STRIKES = 3


class Auditor:
    def __init__(self, context: Context, contacts: Contacts, replica: Replica) -> None:
        self._context, self._contacts, self._replica = context, contacts, replica
        self.alarm = Alarm()
        #: Where a replay starts.
        self.base = replica.latest
        #: When to ask for the next audit.
        self.due_s = -math.inf
        #: The state that the running replay is checking.
        self.suspect: Snapshot | None = None
        self.finding: Finding | None = None
        #: The outcome of the latest mismatch, in words.
        self.verdict = ""
        #: False from an alarm until peers agree again.
        self.settled = True
        self._first_wrong_sums: int | None = None
        self._published: dict[int, tuple[Span, int]] = {}

    def rebase(self, snapshot: Snapshot, agreed: bool, now_s: float) -> None:
        self.base = replace(snapshot, agreed=agreed)
        self.settled |= agreed
        self.suspect = None
        self._published.clear()
        self.due_s = now_s + max(self._context.settings.audit_s, len(snapshot.data) / _AUDITED_BYTES_PER_S)

    def record(self, step: int, span: Span, payload: memoryview) -> None:
        """Remember what we published. One wrong peer misleads all, so states cannot show who was first."""
        self._published[step] = span, xxh3_64_intdigest(payload)

    def compare(self, digests: dict[int, bytes], now_s: float, complete: bool = True) -> bool:
        """Check others' digests of the current step. Return whether the run may go on.

        Until they are `complete`, the base stays: those who agree may all have been misled by the last one.
        """
        own = self._replica.snapshot()
        if differing := [rank for rank, digest in digests.items() if digest != own.digest]:
            self.sound(f"our state differs from that of {name_ranks(differing)}", now_s)
            return False
        if complete:
            self.rebase(own, bool(digests), now_s)
        return True

    def sound(self, cause: str, now_s: float) -> None:
        strikes = 1 if self.settled else self.alarm.strikes + 1
        self._begin(Alarm(self.alarm.epoch + 1, self._replica.step, strikes), cause, now_s)

    def hear(self, rank: int, alarm: Alarm, now_s: float) -> None:
        if alarm.epoch <= self.alarm.epoch:
            return
        if self._replica.step == self.base.step and not self._published and not self.suspect:
            # We have just arrived, and have done nothing that could be replayed.
            self.alarm, self.finding = alarm, Finding(None, False)
            self._context.news = True
        else:
            self._begin(alarm, f"rank {rank} found a mismatch", now_s)

    def _begin(self, alarm: Alarm, cause: str, now_s: float) -> None:
        context, replica = self._context, self._replica
        self.alarm, self.settled, self.finding, self.verdict = alarm, False, None, ""
        context.news = True
        if alarm.strikes >= _MAX_STRIKES:
            self.suspect = None
            replica.fault = (
                f"peers still differ at step {alarm.step} after replaying: a device computes wrongly "
                "every time, or no good checkpoint is left. `mesh verify` on each device tells which"
            )
            return
        self.suspect = self.suspect or replica.snapshot()
        self._first_wrong_sums = None
        others = self._contacts.everyone_live(now_s).values()
        if alarm.strikes > 1 and not self.base.agreed and any(beacon.base_agreed for beacon in others):
            context.notes.append(f"audit at step {alarm.step}: {cause} again; copying a confirmed state")
            replica.reset()
            self.rebase(replica.snapshot(), False, now_s)
            self.finding = Finding(None, True)
        else:
            context.notes.append(f"audit at step {alarm.step}: {cause}; replaying from step {self.base.step}")
            replica.load(self.base)
        context.store.discard_after(replica.run, self.base.step)

    def replay(self) -> None:
        """Redo one step with every shard computed here, or finish the replay."""
        replica, suspect = self._replica, self.suspect
        assert suspect is not None
        known = {}
        if replica.step in self._published:
            span, checksum = self._published.pop(replica.step)
            known = {node: replica.compute(node) for node in subtrees(replica.shards, span)}
            payload = b"".join(sums.tobytes() for sums in known.values())
            if self._first_wrong_sums is None and xxh3_64_intdigest(payload) != checksum:
                self._first_wrong_sums = replica.step
        if replica.step < suspect.step and replica.apply(known):
            return
        self.finding = Finding(self._first_wrong_sums, replica.snapshot().digest != suspect.digest)
        self.suspect = None
        self._context.news = True

    def judge(self, now_s: float) -> None:
        """Once all who are present have replayed, name who went wrong first."""
        if self.verdict or self.finding is None:
            return
        findings = {self._context.rank: self.finding}
        for rank, beacon in self._contacts.everyone_live(now_s).items():
            if beacon.alarm.epoch != self.alarm.epoch or beacon.finding is None:
                return
            findings[rank] = beacon.finding
        wrong_at = {
            rank: f.first_wrong_sums for rank, f in findings.items() if f.first_wrong_sums is not None
        }
        if wrong_at:
            first = min(wrong_at.values())
            culprits = [rank for rank, step in wrong_at.items() if step == first]
            blame = f"{name_ranks(culprits)} sent wrong sums at step {first}"
        elif culprits := [rank for rank, finding in findings.items() if finding.state_was_wrong]:
            blame = f"{name_ranks(culprits)} held a wrong state"
        else:
            blame = "no peer that is present was wrong"
        self.verdict = f"mismatch at step {self.alarm.step} repaired: {blame}"
        self._context.notes.append(self.verdict)
