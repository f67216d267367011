"""The round loop: publish our gradients, wait a bounded time for the others', and apply them all."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from mesh.control.contacts import Contacts
from mesh.control.context import Context, name_ranks
from mesh.exchange.fused import FusedSteps
from mesh.exchange.page import ExchangePage
from mesh.exchange.reduce_scatter import ReduceScatter
from mesh.messages import Gradients, WantGradients
from mesh.page import STEPS_PER_TASK
from mesh.program import Floats
from mesh.state.audit import Auditor, PeerDigest
from mesh.state.replica import Replica
from mesh.tree import Span, share

_POOR_RUN_STEPS, _LONGEST_REST_STEPS = 4, 256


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
        self.fused: FusedSteps | None = None
        # Peers that are far apart, or share a core or a card, cannot answer in time. They try it seldom.
        self._fused_interval = 1
        #: Members whose shards the rest of us are covering.
        self.lost: set[int] = set()
        #: Whose gradients the open round lacks, and since when.
        self.missing: list[int] = []
        self.waiting_since_s: float | None = None
        #: While set, a round that has timed out stays open without counting further timeouts.
        self.patient = False
        self._deadline_s = 0.0
        self._counted = False
        self._clean_steps = 0
        self._asked_at: int | None = None
        self.restart()

    @property
    def frontier(self) -> int:
        """The first step that we have not begun."""
        return max(self._replica.step + (self._own is not None), self._replica.heading)

    def restart(self) -> None:
        """Begin afresh, because the state did not reach its step through the last round."""
        replica = self._replica
        self.exchange = ExchangePage(self._context.settings.peers, replica.shards, replica.program.width)
        if self.fused:
            self.fused.forget()
        # What we published for the open round.
        self._own: Gradients | None = None
        self._audit_now = True
        # Rounds up to this step trade whole slots, not slices.
        self._whole_until = -1
        self.missing, self.waiting_since_s = [], None
        self.replan()

    def follow_log(self) -> None:
        """Sums that came before a new entry may have been refused, or may no longer hold."""
        for rank in self._contacts.all:
            self.exchange.forget(rank)
        self.replan()

    def replan(self) -> None:
        members, settings, replica = self._context.members, self._context.settings, self._replica
        self.lost.intersection_update(members)
        active = [rank for rank in members if rank not in self.lost]
        self.partners = [rank for rank in active if rank != self._rank]
        self._spans = {rank: share(replica.shards, len(active), place) for place, rank in enumerate(active)}
        self.span = self._spans.get(self._rank, (0, 0))
        slicing = ReduceScatter.pays(replica.program.width, len(active)) and not settings.shares_memory
        self._slices = ReduceScatter(replica, settings.peers, active) if slicing else None
        self._ask_for_slots()

    def begin_task(self, now_s: float) -> None:
        """Resume a pending round with a whole new wait."""
        self._clean_steps, self._counted = 0, False
        if self._own:
            self._deadline_s = now_s + self._context.settings.timeout_s
            self._resend(self.missing)

    def welcome(self, rank: int) -> None:
        """Count on a peer again, or on one that has started anew."""
        if rank in self.lost:
            self.lost.remove(rank)
            self._context.notes.append(f"rank {rank} is back at step {self._replica.step}")
            self._audit_now = True
            self.replan()
        self._resend([rank])

    def cover(self, ranks: list[int]) -> bool:
        """Go on without some partners, if the settings allow. Return whether any are dropped."""
        gone = [rank for rank in ranks if rank in self.partners] if self._context.settings.cover else []
        if gone:
            self._context.notes.append(f"covering for {name_ranks(gone)} from step {self._replica.step}")
            self.lost.update(gone)
            self.replan()
        return bool(gone)

    def take(self, rank: int, gradients: Gradients) -> None:
        log = self._replica.log
        if (
            0 <= gradients.step - self._replica.step <= 1
            and gradients.epoch == self._auditor.alarm.epoch
            and (gradients.tag == log.tag or log.supports(gradients.tag, gradients.step))
        ):
            if gradients.piece is None:
                self.exchange.put(rank, gradients)
            elif self._slices:
                self._slices.take(rank, gradients)

    def serve(self, rank: int, want: WantGradients) -> None:
        # Whoever asks may finish its round without reducing its slices, so we must not wait for those.
        if self._slices and self._whole_until < want.step <= self._replica.step + 1:
            self._whole_until = want.step
        for step in (want.step, want.step + 1):
            gradients = self.exchange.get(self._rank, step)
            if gradients is None and step < self._replica.step:
                # An empty slot tells a peer one step behind to stop waiting, and compute our part itself.
                gradients = Gradients(
                    step, self._replica.tag, self._auditor.alarm.epoch, (0, 0), False, b"", b""
                )
            if gradients is not None and (step == want.step or not self._slices):
                self._context.messages.append(((rank,), gradients))

    def work(self, limit: int, now_s: float) -> bool:
        """Make one move towards `limit`. Return False if that takes a message or more time."""
        if self._own is None:
            self._begin(limit, now_s)
            return True
        step, get = self._replica.step, self.exchange.get
        if self._slices and step > self._whole_until:
            return self._work_on_slices(self._own, self._slices, limit, now_s)
        if self.fused and not self._own.digest:
            self._peek(self.fused)
        self.missing = [rank for rank in self.partners if get(rank, step) is None]
        if self.missing:
            return self._wait(now_s)
        known, others = dict(self.exchange.parts(self._rank, step)), {}
        for rank in self.partners:
            known.update(self.exchange.parts(rank, step))
            others[rank] = get(rank, step)
        return self._finish(self._own, known, others, limit, now_s)

    def _begin(self, limit: int, now_s: float) -> None:
        replica, auditor = self._replica, self._auditor
        if not self.partners and self._contacts.is_admitted(self._rank):
            self._count(replica.run_alone(limit), limit)
            return
        is_routine = auditor.settled and not self._audit_now and now_s < auditor.due_s
        if not (self.fused and is_routine and self._take_fused(self.fused, limit)):
            self._publish(now_s)

    def _take_fused(self, fused: FusedSteps, limit: int) -> bool:
        """Return False if the next step must be published in the ordinary way."""
        replica, step = self._replica, self._replica.step
        if step % self._fused_interval or not self._contacts.is_admitted(self._rank):
            return False
        if any(self.exchange.get(rank, step) for rank in self.partners):
            return False
        era = replica.tag, self._auditor.alarm.epoch
        done, must_publish = fused.run(step, replica.burst(limit), self._spans, era)
        if done:
            self._auditor.rely_on(self.partners)
        self._count(replica.advance(done, done), limit)
        is_poor = must_publish and done < _POOR_RUN_STEPS
        self._fused_interval = min(2 * self._fused_interval, _LONGEST_REST_STEPS) if is_poor else 1
        return not must_publish

    def _publish(self, now_s: float) -> None:
        replica, auditor, step = self._replica, self._auditor, self._replica.step
        replica.heading = step + 1
        digest = replica.snapshot().digest if self._audit_now or not auditor.settled else b""
        payload, parts = self.exchange.claim(self._rank, step, self.span, self._context.room)
        audit_next = not digest and now_s >= auditor.due_s
        own = Gradients(step, replica.tag, auditor.alarm.epoch, self.span, audit_next, digest, payload)
        own.is_marked = bool(digest and auditor.base.unaudited)
        if self._slices and step > self._whole_until:
            for node, out in parts.items():
                self._scatter(own, self._slices, node, out)
        else:
            if self.fused and (sent := self.fused.peek(self._rank, step, self.span, (own.tag, own.epoch))):
                payload[:] = sent
            else:
                for node, out in parts.items():
                    replica.compute(node, out)
            self._context.messages.append((self.partners, own))
        auditor.record(step, self.span, payload)
        self.exchange.seal(self._rank, own)
        self._own = own

    def _scatter(self, own: Gradients, slices: ReduceScatter, node: Span, out: Floats) -> None:
        """Compute a subtree, and send each piece to its owner while the backward pass goes on."""
        sent_from = len(out)

        def ready(start: int) -> None:
            nonlocal sent_from
            for owner, piece, values in slices.cut(out, start, sent_from):
                if owner == self._rank:
                    slices.add(own.step, piece, node, values)
                else:
                    self._context.messages.append(((owner,), own.slice(node, piece, values.data.cast("B"))))
            sent_from = start
            self._context.flush()

        self._replica.compute(node, out, ready)
        ready(0)

    def _work_on_slices(self, own: Gradients, slices: ReduceScatter, limit: int, now_s: float) -> bool:
        everything = 0, self._replica.shards
        for piece, total in slices.reduce(own.step, self._rank):
            self._context.messages.append((self.partners, own.slice(everything, piece, total.data.cast("B"))))
            self._context.flush()
        self.missing = slices.missing(own.step, self._rank)
        if self.missing:
            return self._wait(now_s)
        total, others = slices.result(own.step)
        return self._finish(own, {everything: total}, others, limit, now_s)

    def _peek(self, fused: FusedSteps) -> None:
        """A partner that took our words in its compiled loop sends no frame for that step."""
        step, era = self._replica.step, (self._replica.tag, self._auditor.alarm.epoch)
        for rank in self.partners:
            span = self._spans[rank]
            if self.exchange.get(rank, step) is None and (payload := fused.peek(rank, step, span, era)):
                self.exchange.put(rank, Gradients(step, *era, span, False, b"", payload))

    def _wait(self, now_s: float) -> bool:
        context = self._context
        if self.waiting_since_s is None:
            self.waiting_since_s, self._counted = now_s, False
            self._deadline_s = now_s + context.settings.timeout_s
        step = self._replica.step
        if self._asked_at != step and (step <= self._whole_until or self._asked_at is None):
            self._asked_at, self._whole_until = step, max(self._whole_until, step)
            context.messages.append((self.partners if self._slices else self.missing, WantGradients(step)))
            if self._slices:
                return True
        if now_s < self._deadline_s:
            return False
        # With slices, whoever owns a piece may itself be waiting for any of the others.
        awaited = self.partners if self._slices else self.missing
        self._deadline_s = self._contacts.patience_s(awaited, now_s)
        if now_s < self._deadline_s:
            return False
        self._deadline_s = now_s + context.settings.timeout_s
        self._time_out(awaited, now_s)
        return True

    def _time_out(self, awaited: list[int], now_s: float) -> None:
        context, page, step = self._context, self._replica.page, self._replica.step
        if not page.pending:
            causes = "; ".join(self._contacts.describe(rank, now_s) for rank in self.missing)
            context.notes.append(f"step {step} timed out awaiting {name_ranks(self.missing)}: {causes}")
        if not (self.patient and self._counted):
            self.counters.timeouts += 1
        page.flag_timeout(step)
        self._clean_steps, self._counted, context.news = 0, True, True
        self._resend(self.missing)
        self.cover([rank for rank in awaited if not self._contacts.takes_part(rank, now_s)])

    def _ask_for_slots(self) -> None:
        """What was sent to us for this round and the next may have been lost or refused."""
        self._asked_at = None
        self._whole_until = max(self._whole_until, self._replica.step + 1)

    def _resend(self, ranks: list[int]) -> None:
        self._ask_for_slots()
        if self._own:
            self._context.messages.append((ranks, self._own))

    def _finish(
        self,
        own: Gradients,
        known: dict[Span, Floats],
        others: Mapping[int, Gradients | None],
        limit: int,
        now_s: float,
    ) -> bool:
        # A peer that lost its folder may have forgotten a promise, so it follows one that cannot have.
        if self.lost and not any(map(self._contacts.is_admitted, [self._rank, *self.partners])):
            self.missing = sorted(self.lost)
            return False
        audit_next = own.audit_next
        digests: dict[int, PeerDigest] = {}
        for rank, gradients in others.items():
            if gradients and (gradients.audit_next or gradients.digest):
                audit_next |= gradients.audit_next
                digests |= (
                    {rank: PeerDigest(gradients.digest, gradients.is_marked)} if gradients.digest else {}
                )
        recheck = self._context.settings.recheck
        if recheck and self._rng.random() < recheck:
            mine = self.exchange.parts(self._rank, own.step)
            if not self._recheck(
                ((n, gradients) for n, gradients in known.items() if mine.get(n) is not gradients), now_s
            ):
                return True
        if digests:
            if not self._auditor.compare(digests, now_s):
                return True
            self._auditor.record(own.step, own.span, memoryview(own.payload))
        self._audit_now = audit_next
        self._auditor.rely_on(self.partners)
        done = self._replica.apply(known)
        if done:
            self._own = None
        else:
            # Training has diverged only if the gradients were right. If they were not, the replay lifts the halt.
            self._recheck(known.items(), now_s)
        self.waiting_since_s = None
        self._count(done, limit)
        return True

    def _recheck(self, claims: Iterable[tuple[Span, Floats]], now_s: float) -> bool:
        for node, gradients in claims:
            if not self._replica.activity.call(
                "comparing sums", _alike, self._replica.compute(node), gradients
            ):
                shards = f"shards {node[0]} to {node[1] - 1}"
                self._auditor.sound(f"the sums of {shards} differ from our recomputation", now_s)
                return False
        return True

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
