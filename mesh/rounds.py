"""The round loop: publish our sums, wait a bounded time for the others', and apply them all."""

import random
from dataclasses import dataclass

import numpy as np

from mesh.audit import Auditor
from mesh.contacts import Contacts
from mesh.context import Context, name_ranks
from mesh.exchange import ExchangePage
from mesh.messages import Sums, WantSums
from mesh.page import STEPS_PER_TASK
from mesh.program import Floats
from mesh.replica import Replica
from mesh.tree import Span, share


@dataclass
class Counters:
    steps: int = 0
    timeouts: int = 0
    inits: int = 0


class Rounds:
    """Peers need not agree on who is lost: each slot names its shards, and any gap is computed here."""

    def __init__(
        self, context: Context, contacts: Contacts, replica: Replica, auditor: Auditor, rng: random.Random
    ) -> None:
        self._context, self._contacts, self._replica, self._auditor = context, contacts, replica, auditor
        self._rng, self._rank = rng, context.rank
        self.counters = Counters()
        #: Members whose shards the rest of us are covering.
        self.lost: set[int] = set()
        #: Whose sums the open round lacks, and since when.
        self.missing: list[int] = []
        self.waiting_since_s: float | None = None
        #: While set, a round that has timed out stays open without counting further timeouts.
        self.patient = False
        self._deadline_s = 0.0
        self._counted = False
        self._clean_steps = 0
        self.restart()

    @property
    def frontier(self) -> int:
        """The first step that we have not begun."""
        return self._replica.step + self._published

    def restart(self) -> None:
        """Begin afresh, because the state did not reach its step through the last round."""
        replica = self._replica
        self.exchange = ExchangePage(self._context.settings.peers, replica.shards, replica.program.width)
        self._published = False
        self._audit_now = True
        self.missing, self.waiting_since_s = [], None
        self.replan()

    def follow_log(self) -> None:
        """Sums that came before a new entry may have been refused, or may no longer hold."""
        for rank in self._contacts.all:
            self.exchange.forget(rank)
        self.replan()

    def replan(self) -> None:
        members = self._context.members
        self.lost.intersection_update(members)
        active = [rank for rank in members if rank not in self.lost]
        self.partners = [rank for rank in active if rank != self._rank]
        place = active.index(self._rank) if self._rank in active else None
        self.span = (0, 0) if place is None else share(self._replica.shards, len(active), place)
        self._ask = True

    def begin_task(self, now_s: float) -> None:
        """Resume a pending round with a whole new wait."""
        self._clean_steps, self._counted = 0, False
        if self._published:
            self._deadline_s = now_s + self._context.settings.timeout_s
            self._resend(self.missing)

    def welcome(self, rank: int) -> None:
        """Count on a peer again, or on one that has started anew."""
        if rank in self.lost:
            self.lost.remove(rank)
            self._context.notes.append(f"rank {rank} is back at step {self._replica.step}")
            self.replan()
        self._resend([rank])

    def take(self, rank: int, sums: Sums) -> None:
        log = self._context.log
        if (
            0 <= sums.step - self._replica.step <= 1
            and sums.epoch == self._auditor.alarm.epoch
            and (sums.tag == log.tag or log.supports(sums.tag, sums.step))
        ):
            self.exchange.put(rank, sums)

    def serve(self, rank: int, want: WantSums) -> None:
        for step in (want.step, want.step + 1):
            sums = self.exchange.get(self._rank, step)
            if sums is None and step < self._replica.step:
                # An empty slot tells a peer one step behind to stop waiting, and compute our part itself.
                sums = Sums(step, self._context.log.tag, self._auditor.alarm.epoch, (0, 0), False, b"", b"")
            if sums is not None:
                self._context.messages.append(((rank,), sums))

    def work(self, limit: int, now_s: float) -> bool:
        """Make one move towards `limit`. Return False if that takes a message or more time."""
        if not self._published:
            if self.partners or not self._contacts.is_admitted(self._rank):
                self._publish(now_s)
            else:
                if now_s >= self._auditor.due_s:
                    self._auditor.compare({}, now_s)
                self._count(self._replica.run_alone(limit), limit)
            return True
        step, get = self._replica.step, self.exchange.get
        self.missing = [rank for rank in self.partners if get(rank, step) is None]
        if self.missing:
            return self._wait(now_s)
        return self._finish(limit, now_s)

    def _publish(self, now_s: float) -> None:
        replica, auditor, step = self._replica, self._auditor, self._replica.step
        digest = replica.snapshot().digest if self._audit_now or not auditor.settled else b""
        payload, parts, frame = self.exchange.claim(self._rank, step, self.span)
        for node, out in parts.items():
            replica.program.compute(step, node, out)
        auditor.record(step, self.span, payload)
        audit_next = not digest and now_s >= auditor.due_s
        sums = Sums(step, replica.tag, auditor.alarm.epoch, self.span, audit_next, digest, payload, frame)
        self.exchange.seal(self._rank, sums)
        self._context.messages.append((self.partners, sums))
        self._published = True

    def _wait(self, now_s: float) -> bool:
        context = self._context
        if self.waiting_since_s is None:
            self.waiting_since_s, self._counted = now_s, False
            self._deadline_s = now_s + context.settings.timeout_s
        if self._ask:
            self._ask = False
            context.messages.append((self.missing, WantSums(self._replica.step)))
        if now_s < self._deadline_s:
            return False
        self._deadline_s = now_s + context.settings.timeout_s
        self._time_out(now_s)
        return True

    def _time_out(self, now_s: float) -> None:
        context, page, step = self._context, self._replica.page, self._replica.step
        if not page.pending:
            causes = "; ".join(self._contacts.describe(rank, now_s) for rank in self.missing)
            context.notes.append(f"step {step} timed out awaiting {name_ranks(self.missing)}: {causes}")
        if not (self.patient and self._counted):
            self.counters.timeouts += 1
        page.flag_timeout(step)
        self._clean_steps, self._counted, context.news = 0, True, True
        self._resend(self.missing)
        gone = [rank for rank in self.missing if not self._contacts.takes_part(rank, now_s)]
        if gone and context.settings.cover:
            context.notes.append(f"covering for {name_ranks(gone)} from step {step}")
            self.lost.update(gone)
            self.replan()

    def _resend(self, ranks: list[int]) -> None:
        self._ask = True
        if sums := self.exchange.get(self._rank, self._replica.step):
            self._context.messages.append((ranks, sums))

    def _finish(self, limit: int, now_s: float) -> bool:
        exchange, step = self.exchange, self._replica.step
        # A peer that lost its folder may have forgotten a promise, so it follows one that cannot have.
        if self.lost and not any(map(self._contacts.is_admitted, [self._rank, *self.partners])):
            self.missing = sorted(self.lost)
            return False
        own = exchange.get(self._rank, step)
        assert own is not None
        known = dict(exchange.parts(self._rank, step))
        audit_next, digests = own.audit_next, {}
        for rank in self.partners:
            sums = exchange.get(rank, step)
            assert sums is not None
            known.update(exchange.parts(rank, step))
            audit_next |= sums.audit_next
            if sums.digest:
                digests[rank] = sums.digest
        recheck = self._context.settings.recheck
        if recheck and self._rng.random() < recheck and not self._recheck(self.partners, now_s):
            return True
        if digests or own.digest:
            if not self._auditor.compare(digests, now_s):
                return True
            self._auditor.record(step, own.span, memoryview(own.payload))
        self._audit_now = audit_next
        self._apply(known, limit, now_s)
        return True

    def _recheck(self, ranks: list[int], now_s: float) -> bool:
        for rank in ranks:
            for node, sums in self.exchange.parts(rank, self._replica.step).items():
                if not _alike(self._replica.compute(node), sums):
                    self._auditor.sound(f"the sums of rank {rank} differ from our recomputation", now_s)
                    return False
        return True

    def _apply(self, known: dict[Span, Floats], limit: int, now_s: float) -> None:
        done = self._replica.apply(known)
        if not done:
            # Training has diverged only if the sums were right. If they were not, the replay lifts the halt.
            self._recheck([self._rank, *self.partners], now_s)
        self._published, self.waiting_since_s = not done, None
        self._count(done, limit)

    def _count(self, done: int, limit: int) -> None:
        self.counters.steps += done
        page = self._replica.page
        if page.err:
            page.clear_pending()
            self._clean_steps += done
            if self._clean_steps >= STEPS_PER_TASK or self._replica.step >= limit:
                page.clear_err()


def _alike(ours: Floats, theirs: Floats) -> bool:
    """Equal bits, but for those inside a NaN, which devices fill differently."""
    return bool(((ours.view(np.uint32) == theirs.view(np.uint32)) | np.isnan(ours) & np.isnan(theirs)).all())
