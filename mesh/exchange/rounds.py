"""The round loop: publish our gradients, wait a bounded time for the others', and apply them all."""

import random
from collections.abc import Sequence

from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.errors import BadMessage, OutOfStep, name_ranks
from mesh.exchange.all_gather import AllGather
from mesh.exchange.fused import FusedRunner, FusedSteps
from mesh.exchange.interface import Assignment, Exchange, Gathered, Path
from mesh.exchange.reduce_scatter import ReduceScatter
from mesh.exchange.timer import RoundTimer
from mesh.messages import Gradients, WantGradients
from mesh.state.audit import Auditor, PeerDigest
from mesh.state.replica import Replica


class Rounds:
    """Peers need not agree on who is lost: each message names its shards, and any gap is computed here."""

    def __init__(
        self,
        context: Context,
        contacts: Contacts,
        replica: Replica,
        auditor: Auditor,
        fused: FusedSteps | None,
        rng: random.Random,
    ) -> None:
        self._settings, self._storage, self._outbox = self._context = context
        self._contacts, self._replica, self._auditor = contacts, replica, auditor
        self._rank, self._rng = context.settings.rank, rng
        self._fused = FusedRunner(fused, replica, auditor) if fused else None
        self.timer = RoundTimer(context, contacts, replica)
        self.steps = dict.fromkeys(Path, 0)
        #: Members whose shards the rest of us are covering.
        self.lost: set[int] = set()
        self.restart()

    @property
    def frontier(self) -> int:
        """The first step that we have not begun."""
        return max(self._replica.step + (self._own is not None), self._replica.heading)

    def restart(self) -> None:
        """Begin afresh, because the state did not reach its step through the last round."""
        fused = self._fused
        if fused:
            fused.forget()
        self._all_gather = AllGather(
            self._context, self._replica, self._auditor, fused.peek if fused else None
        )
        # What we published for the open round.
        self._own: Gradients | None = None
        # A stepwise program's messages for rounds that it has yet to reach, and whose width is so unknown.
        self._early: dict[tuple[object, ...], tuple[int, Gradients | WantGradients]] = {}
        #: Whose gradients the open round lacks.
        self.missing: list[int] = []
        self._audit_now, self.timer.since_s = True, None
        self._assign()

    def follow_log(self) -> None:
        """Gradients that came before a new entry may have been refused, or may no longer hold."""
        for rank in self._contacts.all:
            self._all_gather.page.forget(rank)
        self._assign()

    def release(self) -> None:
        """Drop our gradients of past rounds. Whoever asks for them after all computes them itself."""
        if not (self._own or self._all_gather.page.inline):
            self._all_gather.page.forget(self._rank)

    def begin_task(self, now_s: float) -> None:
        """Resume a pending round with a whole new wait."""
        self.timer.renew(now_s)
        if self._own:
            self._resend(self.missing)

    def welcome(self, rank: int) -> None:
        """Count on a peer again, or on one that has started anew."""
        if rank in self.lost:
            self.lost.remove(rank)
            self._outbox.warnings.append(f"rank {rank} is back at step {self._replica.step}")
            self._audit_now = True
            self._assign()
        self._resend([rank])

    def cover(self, ranks: list[int]) -> bool:
        """Go on without some partners, if the settings allow. Return whether any are dropped."""
        gone = [rank for rank in ranks if rank in self.assignment.partners] if self._settings.cover else []
        if gone:
            self._outbox.warnings.append(f"covering for {name_ranks(gone)} from step {self._replica.step}")
            self.lost.update(gone)
            self._assign()
        return bool(gone)

    def take(self, rank: int, gradients: Gradients) -> None:
        replica, log = self._replica, self._replica.log
        ahead = gradients.step - replica.serial
        if not (0 <= ahead <= 1 and gradients.epoch == self._auditor.alarm.epoch):
            return
        if (
            replica.stepwise
            and replica.step >= replica.end
            and gradients.tag == log.tag
            and gradients.payload
        ):
            raise OutOfStep.at(replica.step - 1)
        if replica.stepwise and (ahead or not self._own):
            self._early[rank, gradients.step, gradients.span, gradients.piece] = rank, gradients
        elif gradients.tag == log.tag or log.supports(gradients.tag, replica.step + ahead):
            try:
                self._exchange.take(rank, gradients)
            except BadMessage as error:
                if replica.stepwise:
                    raise OutOfStep.at(replica.step) from error
                raise

    def serve(self, rank: int, want: WantGradients) -> None:
        if self._replica.stepwise and bool(self._own) <= want.step - self._replica.serial <= 1:
            self._early[rank, want.step] = rank, want
        else:
            self._exchange.serve(rank, want)

    def work(self, limit: int, now_s: float) -> bool:
        """Make one move towards `limit`. Return False if that takes a message or more time."""
        if self._own is None:
            self._begin(limit, now_s)
            return True
        outcome = self._exchange.poll(self._own)
        if isinstance(outcome, list):
            self.missing = outcome
            return self._wait(now_s)
        # A peer that lost its folder may have forgotten a promise, so it follows one that cannot have.
        if self.lost and not any(map(self._contacts.is_admitted, [self._rank, *self.assignment.partners])):
            self.missing = sorted(self.lost)
            return False
        self.missing = []
        if self._passes_audit(self._own, outcome, now_s):
            self._apply(outcome, limit, now_s)
        return True

    def _assign(self) -> None:
        """Share the shards out among the members that are not lost, and choose the exchange."""
        members, replica, all_gather = self._storage.members, self._replica, self._all_gather
        self.lost.intersection_update(members)
        ranks = [rank for rank in members if rank not in self.lost]
        self.assignment = all_gather.assignment = Assignment.even(replica.shards, ranks, self._rank)
        self._choose_exchange()
        all_gather.expect_losses()

    def _choose_exchange(self) -> None:
        replica, all_gather, peers = self._replica, self._all_gather, len(self.assignment.spans)
        scatters = ReduceScatter.pays(replica.program.width, peers) and not self._settings.shares_memory
        self._exchange: Exchange = (
            ReduceScatter(self._context, replica, all_gather) if scatters else all_gather
        )

    def _begin(self, limit: int, now_s: float) -> None:
        if not self.assignment.partners and self._contacts.is_admitted(self._rank):
            self._early.clear()
            self._count(Path.ALONE, self._replica.run_alone(limit), limit)
            return
        if self._fused and not self._replica.step % self._fused.interval and self._is_routine(now_s):
            done, needs_round = self._fused.run(self.assignment, limit)
            self._count(Path.FUSED, done, limit)
            if not needs_round:
                return
        if self._replica.stepwise:
            self._open_stepwise(limit, now_s)
        else:
            self._publish(now_s)

    def _open_stepwise(self, limit: int, now_s: float) -> None:
        replica, auditor = self._replica, self._auditor
        replica.heading = replica.step + 1
        # It is the last chance for an audit, or for a peer that wants the state that we reached alone.
        if not replica.is_in_step and (self._audit_now or not (auditor.settled and auditor.sources)):
            replica.snapshot()
        if replica.begin():
            self._count(Path.ALONE, 1, limit)
            return
        self._all_gather.page.resize(replica.program.width)
        self._choose_exchange()
        self._publish(now_s)
        early, self._early = self._early, {}
        for rank, message in early.values():
            if isinstance(message, Gradients):
                self.take(rank, message)
            else:
                self.serve(rank, message)

    def _is_routine(self, now_s: float) -> bool:
        """Whether the next step needs no audit, and no partner has begun an ordinary round for it."""
        auditor, page, step = self._auditor, self._all_gather.page, self._replica.step
        return (
            auditor.settled
            and not self._audit_now
            and now_s < auditor.due_s
            and self._contacts.is_admitted(self._rank)
            and not any(page.get(rank, step) for rank in self.assignment.partners)
        )

    def _publish(self, now_s: float) -> None:
        replica, auditor, step = self._replica, self._auditor, self._replica.serial
        replica.heading = replica.step + 1
        is_wanted = self._audit_now or not auditor.settled
        digest = replica.snapshot().mark if is_wanted and self._can_audit() else b""
        audit_next = not digest and now_s >= auditor.due_s
        own = Gradients(step, replica.tag, auditor.alarm.epoch, self.assignment.own, audit_next, digest, b"")
        own.is_marked = bool(digest and auditor.base.unaudited)
        self._exchange.publish(own)
        auditor.record(step, own.span, own.payload)
        self._own = own

    def _can_audit(self) -> bool:
        return self._replica.has_state and not self._replica.is_past_first_round

    def _wait(self, now_s: float) -> bool:
        if self.timer.since_s is None:
            self.timer.start(now_s)
        if self._exchange.ask_again(self.missing):
            return True
        blockers = self._exchange.blockers(self.missing)
        if not self.timer.expires(self.missing, blockers, now_s):
            return False
        self._resend(self.missing)
        self.cover([rank for rank in blockers if not self._contacts.takes_part(rank, now_s)])
        return True

    def _resend(self, ranks: Sequence[int]) -> None:
        self._all_gather.expect_losses()
        if self._own:
            self._outbox.send(ranks, self._own)

    def _passes_audit(self, own: Gradients, gathered: Gathered, now_s: float) -> bool:
        auditor, audit_next, digests = self._auditor, own.audit_next, {}
        for rank, header in gathered.headers.items():
            audit_next |= header.audit_next
            if header.digest:
                digests[rank] = PeerDigest(header.digest, header.is_marked)
        if self._settings.recheck and self._rng.random() < self._settings.recheck:
            ours = self._all_gather.own_parts(own.step)
            if not auditor.recheck(
                ((n, g) for n, g in gathered.parts.items() if ours.get(n) is not g), now_s
            ):
                return False
        if digests and self._can_audit():
            if not auditor.compare(digests, now_s):
                return False
            auditor.record(own.step, own.span, own.payload)
        if self._replica.stepwise:
            # Whoever was asked for its digest too late gives it at the next step.
            attached = len(digests) + bool(own.digest)
            audit_next |= 0 < attached <= len(gathered.headers) or (self._audit_now and not own.digest)
        self._audit_now = audit_next
        return True

    def _apply(self, gathered: Gathered, limit: int, now_s: float) -> None:
        self._auditor.rely_on(self.assignment.partners)
        done, spans = self._replica.apply(gathered.parts), self.assignment.spans
        if not self._replica.fault:
            self._own = None
            if self._replica.stepwise and any(h.span != spans[r] for r, h in gathered.headers.items()):
                # A partner that is several rounds ahead sends nothing unless it is asked.
                self._all_gather.expect_losses()
        else:
            # Training has diverged only if the gradients were right. If not, the replay lifts the halt.
            self._auditor.recheck(gathered.parts.items(), now_s)
        self.timer.since_s = None
        self._count(gathered.path, done, limit)

    def _count(self, path: Path, done: int, limit: int) -> None:
        self.steps[path] += done
        if self._replica.page.err:
            self.timer.note_steps(done, limit)
