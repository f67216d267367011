"""Compare states, keep the last one that was confirmed, and after a mismatch replay to find who was wrong.

A peer whose state is corrupt sends wrong gradients, and so misleads all the others alike. So equal digests
confirm a state only if they include one from each of its sources: the peers whose gradients went into it.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.errors import name_ranks
from mesh.messages import Alarm, Finding, Progress
from mesh.program import Floats
from mesh.snapshot import Snapshot, StepRange, hull
from mesh.state.replica import HASHING, Replica
from mesh.state.restore import discard_checkpoints, read_checkpoints
from mesh.tree import Span, subtrees

# Each audit keeps a copy of the state. Spacing them by this spares the disk, and costs about 1% of the time.
_AUDITED_BYTES_PER_S = 10e6
_MAX_STRIKES = 3
_LARGE_BYTES = 1 << 20


#: The control log's tag and the alarm's epoch. Gradients hold only under one of each.
Era = tuple[int, int]


class PeerDigest(NamedTuple):
    digest: bytes
    #: Whether that state has unaudited steps before its base, and so may be a copy of another peer's.
    is_marked: bool


class Auditor:
    def __init__(self, context: Context, contacts: Contacts, replica: Replica) -> None:
        self._settings, self._storage, self._outbox = context
        self._rank = context.settings.rank
        self._contacts, self._replica = contacts, replica
        self.alarm = Alarm()
        #: The newest state that any peer may start from, and when it became that.
        self.base = Snapshot(0, 0)
        self.based_s = -math.inf
        #: The ranks whose gradients we have applied since.
        self.sources: set[int] = set()
        #: When to ask for the next audit.
        self.due_s = -math.inf
        #: The state that the running replay is checking. It is empty if a step had begun to change it.
        self.suspect: Snapshot | None = None
        self.finding: Finding | None = None
        #: The outcome of the latest mismatch, in words.
        self.verdict = ""
        #: False from an alarm until peers agree again.
        self.settled = True
        # Our last state without sources, if it is past the base.
        self._unaided: Snapshot | None = None
        # The steps that we took alone before a restart. We may have let a peer copy them, and forgotten it.
        self._resumed: StepRange | None = None
        # Shorter than `interval_s` after a loss, so that frequent losses do not undo all progress.
        self._spacing_s = math.inf
        # By round.
        self._published: dict[int, tuple[Span, int]] = {}
        # Whether `_published` has all that the others may have taken from this rank since their base.
        self._has_record = False
        self._first_wrong_sums: int | None = None
        self._suspect_sources: tuple[int, ...] = ()

    @property
    def interval_s(self) -> float:
        return max(self._settings.audit_s, self._replica.state_bytes / _AUDITED_BYTES_PER_S)

    @property
    def is_halted(self) -> bool:
        return self.alarm.strikes >= _MAX_STRIKES

    @property
    def era(self) -> Era:
        return self._replica.tag, self.alarm.epoch

    @property
    def unaudited(self) -> StepRange | None:
        """The steps behind the present state that no second peer has confirmed."""
        return hull(self.base.unaudited, StepRange(self.base.step, self._replica.step))

    def open_run(self) -> None:
        self.alarm, self.settled, self.finding, self.verdict = Alarm(run=self._replica.run), True, None, ""

    def adopt(self, base: Snapshot, now_s: float, own: Snapshot | None = None) -> None:
        """The replica has been given `base`, or a later state of our own."""
        self._rebase(base, now_s)
        if own:
            self.sources.update(own.sources)
            self._resumed = None if own.sources else StepRange(base.step, own.step)
        self.suspect, self._has_record, self.due_s = None, False, now_s

    def own_state(self) -> Snapshot:
        """The present state, for a checkpoint."""
        snapshot = self._replica.snapshot()
        return replace(snapshot, unaudited=self.base.unaudited, sources=frozenset(self.sources))

    def record(self, serial: int, span: Span, payload: bytes | memoryview) -> None:
        """Remember what we published. One wrong peer misleads all, so states cannot show who was first."""
        is_small = len(payload) < _LARGE_BYTES
        self._published[serial] = span, xxh3_64_intdigest(payload) if is_small else self._checksum([payload])

    def rely_on(self, ranks: Iterable[int]) -> None:
        """Call before their gradients are applied."""
        if not self.sources:
            self._unaided = self._replica.current or self._unaided
        self.sources.update(ranks)

    def compare(self, digests: Mapping[int, PeerDigest], now_s: float) -> bool:
        """Check others' digests of the current step. Return whether the run may go on."""
        own = self._replica.snapshot()
        if differing := [rank for rank, theirs in digests.items() if theirs.digest != own.mark]:
            self.sound(f"our state differs from that of {name_ranks(differing)}", now_s)
            return False
        if digests and self.sources <= digests.keys():
            doubt = self._resumed if all(theirs.is_marked for theirs in digests.values()) else None
            self._rebase(replace(own, is_base=True, unaudited=hull(self.base.unaudited, doubt)), now_s)
            self.settled = self._has_record = True
        return True

    def recheck(self, claims: Iterable[tuple[Span, Floats]], now_s: float) -> bool:
        """Compute some of this step's gradients again. Return whether the run may go on."""
        replica = self._replica
        for node, claimed in claims:
            if not replica.activity.call("comparing gradients", _alike, replica.compute(node), claimed):
                shards = f"shards {node[0]} to {node[1] - 1}"
                self.sound(f"the sums of {shards} differ from our recomputation", now_s)
                return False
        return True

    def concede(self, rank: int, now_s: float) -> None:
        """Let a peer start from our present state, which it would take too long to compute again."""
        is_news = not (self.base.unaudited and self._contacts.is_spare(rank))
        if not self.sources and self._replica.step > self.base.step and self._replica.has_state:
            stretch = StepRange(self.base.step, self._replica.step)
            if is_news:
                self._outbox.warnings.append(f"{stretch} stay unaudited: rank {rank} copies their result")
            self._rebase(replace(self._replica.snapshot(), is_base=True, unaudited=self.unaudited), now_s)

    def fall_back(self, ranks: list[int], now_s: float) -> None:
        """Drop the steps that rest on the gradients of peers whose state can no longer be compared."""
        left = self._replica.step
        self._spacing_s = max(self._settings.audit_s, (now_s - self.based_s) / 4)
        self.due_s = min(self.due_s, now_s + self._spacing_s)
        self._go_back(self._unaided or self.base, now_s)
        self._published = {at: sent for at, sent in self._published.items() if at < self._replica.serial}
        self._has_record = False
        (self._outbox.events if self._contacts.own.is_spare else self._outbox.warnings).append(
            f"going back from step {left} to step {self._replica.step}, "
            f"because no audit can now confirm the gradients of {name_ranks(ranks)}"
        )

    def sound(self, cause: str, now_s: float) -> None:
        strikes = 1 if self.settled else self.alarm.strikes + 1
        replica = self._replica
        self._begin(Alarm(self.alarm.epoch + 1, replica.step, strikes, replica.run), cause, now_s)

    def hear(self, rank: int, progress: Progress, now_s: float) -> None:
        alarm = progress.alarm
        # Two peers may sound an alarm at once, after different numbers of strikes. Then a halt wins.
        if alarm.epoch == self.alarm.epoch and alarm.strikes >= _MAX_STRIKES and not self.is_halted:
            alarm = replace(alarm, epoch=alarm.epoch + 1)
        if alarm.epoch <= self.alarm.epoch or alarm.run != self.alarm.run:
            return
        has_just_come = self._replica.step == self.base.step and not self._published and alarm.strikes == 1
        if (has_just_come or progress.is_settled) and not (self.sources or self.suspect or self.is_halted):
            # The mismatch was between others, and nothing of theirs is in our state.
            self.alarm, self.settled, self.verdict = alarm, progress.is_settled, ""
            self.finding, self._outbox.news = Finding(None, False, (), self._has_record), True
        else:
            self._begin(alarm, f"rank {rank} found a mismatch", now_s)

    def replay(self) -> None:
        """Redo some steps with every shard computed here, or finish the replay."""
        replica, suspect = self._replica, self.suspect
        assert suspect is not None
        is_behind = replica.step < min(suspect.step, replica.end)
        if is_behind and replica.begin():
            return
        # The suspect's own step is not begun, if that may change the state.
        if replica.serial in self._published and (is_behind or not replica.stepwise):
            span, checksum = self._published.pop(replica.serial)
            known = {node: replica.compute(node) for node in subtrees(replica.shards, span)}
            is_wrong = self._checksum([part.data for part in known.values()]) != checksum
            if is_wrong and self._first_wrong_sums is None:
                self._first_wrong_sums = replica.step
            if is_behind:
                replica.apply(known)
        elif is_behind:
            replica.run_alone(min([suspect.step, *(s for s in self._published if s > replica.step)]))
        if is_behind and not replica.fault:
            return
        was_wrong = bool(suspect.mark) and not (replica.has_state and replica.snapshot().mark == suspect.mark)
        self.finding = Finding(self._first_wrong_sums, was_wrong, self._suspect_sources, self._has_record)
        self.suspect, self._has_record, self._outbox.news = None, True, True
        self._published.clear()

    def judge(self, now_s: float) -> None:
        """Once all who are present have replayed, name who went wrong first."""
        if self.verdict or self.finding is None:
            return
        findings = {self._rank: self.finding}
        for rank, heartbeat in self._contacts.everyone_live(now_s).items():
            if heartbeat.progress.alarm.epoch != self.alarm.epoch or heartbeat.progress.finding is None:
                return
            findings[rank] = heartbeat.progress.finding
        self.verdict = f"mismatch at step {self.alarm.step} repaired: {_blame(findings)}"
        self._outbox.warnings.append(self.verdict)

    def _checksum(self, parts: list[bytes | memoryview]) -> int:
        checksum = xxh3_64()
        for part in parts:
            self._replica.activity.call_once("hashing its gradients", checksum.update, part)
        return checksum.intdigest()

    def _rebase(self, base: Snapshot, now_s: float) -> None:
        has_lasted = now_s - self.based_s >= self._spacing_s
        self.base, self.based_s, self._unaided, self._resumed = base, now_s, None, None
        self._spacing_s = min(self._spacing_s * (1 + has_lasted), self.interval_s)
        self.due_s = now_s + self._spacing_s
        self.sources.clear()
        self._published.clear()

    def _begin(self, alarm: Alarm, cause: str, now_s: float) -> None:
        replica = self._replica
        suspect = self.suspect or (
            replica.snapshot() if replica.has_state else Snapshot(replica.step, replica.tag)
        )
        if not self.suspect:
            self._suspect_sources, self._first_wrong_sums = tuple(sorted(self.sources)), None
        self.alarm, self.settled, self.finding, self.verdict = alarm, False, None, ""
        self.suspect, self._unaided, self._outbox.news = suspect, None, True
        if self.is_halted:
            self._go_back(self.base, now_s)
            self.suspect = None
            replica.fault = (
                f"peers still differ at step {alarm.step} after replaying: a device computes wrongly "
                "every time, or no good checkpoint is left. `mesh verify` on each device tells which"
            )
        elif alarm.strikes > 1 and self._another_is_better_audited(now_s):
            self._outbox.warnings.append(
                f"audit at step {alarm.step}: {cause} again; dropping unaudited steps"
            )
            self._start_over(now_s, audited=True)
            self.suspect, self.finding = None, Finding(None, True, (), self._has_record)
        else:
            self._go_back(self.base, now_s)
            self._outbox.warnings.append(
                f"audit at step {alarm.step}: {cause}; replaying from step {replica.step}"
            )

    def _another_is_better_audited(self, now_s: float) -> bool:
        """Whether a peer has come through the steps that are unaudited here, with no such doubt."""
        doubt, live = self.base.unaudited, self._contacts.everyone_live(now_s).values()
        return doubt is not None and any(
            peer.alarm.run == self.alarm.run and not peer.unaudited and peer.frontier >= doubt.end
            for peer in (heartbeat.progress for heartbeat in live)
        )

    def _go_back(self, snapshot: Snapshot, now_s: float) -> None:
        replica = self._replica
        # The initial state was never compared, and a fault of memory may have struck any snapshot since.
        is_initial = snapshot.step == replica.log.init.step
        if is_initial or not replica.activity.call_once(HASHING, lambda: snapshot.intact):
            self._start_over(now_s, audited=False)
            return
        replica.load(snapshot)
        self.sources.clear()
        discard_checkpoints(self._storage.store, self._replica, self._replica.step)

    def _start_over(self, now_s: float, audited: bool) -> None:
        """Take the newest base on disk, or the initial state. With `audited`, none with unaudited steps."""
        published, newest = dict(self._published), self.base.step
        base, _ = read_checkpoints(
            self._storage.store,
            self._replica,
            lambda stored: stored.is_base and stored.step <= newest and not (audited and stored.unaudited),
        )
        self._rebase(base, now_s)
        self._published = published
        discard_checkpoints(self._storage.store, self._replica, self._replica.step)


def _alike(ours: Floats, theirs: Floats) -> bool:
    """Equal bits, but for those inside a NaN, which devices fill differently."""
    return bool(((ours.view(np.uint32) == theirs.view(np.uint32)) | np.isnan(ours) & np.isnan(theirs)).all())


def _blame(findings: Mapping[int, Finding]) -> str:
    sources = {rank for finding in findings.values() for rank in finding.sources}
    if not all(rank in findings and findings[rank].has_record for rank in sources):
        return "a peer that took part is away or has restarted, so nobody can be named"
    wrong_at = {rank: f.first_wrong_sums for rank, f in findings.items() if f.first_wrong_sums is not None}
    if wrong_at:
        first = min(wrong_at.values())
        culprits = [rank for rank, step in wrong_at.items() if step == first]
        return f"{name_ranks(culprits)} sent wrong sums at step {first}"
    if culprits := [rank for rank, finding in findings.items() if finding.state_was_wrong]:
        return f"{name_ranks(culprits)} held a wrong state"
    return "no peer that is present was wrong"
