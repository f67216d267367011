"""The round loop: publish our gradients, wait a bounded time for the others', and apply them all."""

import random
from collections.abc import Sequence

from mesh.carrier import Carrier
from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.errors import BadMessage, OutOfStep, name_ranks
from mesh.exchange.all_gather import AllGather
from mesh.exchange.balance import Offer, assign, exchange_cost
from mesh.exchange.carried import Carried
from mesh.exchange.digests import RoundDigests
from mesh.exchange.fused import FusedRunner, FusedSteps
from mesh.exchange.interface import Assignment, Exchange, Gathered, Path
from mesh.exchange.meter import Load, Meter, Work
from mesh.exchange.reduce_scatter import ReduceScatter
from mesh.exchange.timer import RoundTimer
from mesh.exchange.totals import Feeder
from mesh.messages import Gradients, WantGradients
from mesh.program import Floats
from mesh.state.audit import Auditor
from mesh.state.replica import Replica
from mesh.tree import Span


class Rounds:
    """Peers need not agree on the assignment: each message names its shards, and any gap is computed here."""

    def __init__(
        self,
        context: Context,
        contacts: Contacts,
        replica: Replica,
        auditor: Auditor,
        fused: FusedSteps | None,
        carrier: Carrier | None,
        rng: random.Random,
    ) -> None:
        self._settings, self._storage, self._outbox = self._context = context
        self._contacts, self._replica, self._auditor = contacts, replica, auditor
        self._rank, self._rng = context.settings.rank, rng
        self._fused = FusedRunner(fused, replica, auditor) if fused else None
        self.carried = Carried(context, contacts, replica, carrier) if carrier else None
        self.timer, self.meter = RoundTimer(context, contacts, replica), Meter(context, contacts)
        self.feeder = Feeder(context, contacts, replica, auditor)
        self._digests = RoundDigests(replica, auditor)
        self.steps, self._step_path = dict.fromkeys(Path, 0), Path.ALL_GATHER
        #: Members whose shards the rest of us are covering.
        self.lost: set[int] = set()
        # By rank, the round that it has asked for before we had published it.
        self._owed: dict[int, int] = {}
        self.restart()

    @property
    def frontier(self) -> int:
        """The first step that we have not begun."""
        return max(self._replica.step + (self._own is not None), self._replica.heading)

    @property
    def offers(self) -> tuple[Offer, ...]:
        """Those of the members that take part."""
        contacts = self._contacts
        ranks = (rank for rank in self._storage.members if not (rank in self.lost or contacts.is_spare(rank)))
        return tuple(Offer(rank, (own := contacts.standing(rank)).pace, own.is_leaving) for rank in ranks)

    @property
    def needs_voucher(self) -> list[int]:
        """A peer that lost its folder may have forgotten a promise, so it follows one that cannot have.

        If none of those takes part, return the members that do not.
        """
        if any(map(self._contacts.is_admitted, [self._rank, *self.assignment.partners])):
            return []
        return [rank for rank in self._storage.members if rank not in self.assignment.spans]

    def restart(self) -> None:
        """Begin afresh, because the state did not reach its step through the last round."""
        fused = self._fused
        if fused:
            fused.forget()
        if self.carried:
            self.carried.drop()
        self._all_gather = AllGather(
            self._context, self._replica, self._auditor, fused.peek if fused else None
        )
        # What we published for the open round.
        self._own: Gradients | None = None
        # A stepwise program's messages for rounds that it has yet to reach, and whose width is so unknown.
        self._early: dict[tuple[object, ...], tuple[int, Gradients | WantGradients]] = {}
        #: Whose gradients the open round lacks.
        self.missing: list[int] = []
        self._digests.is_asked, self.timer.since_s = True, None
        #: Whether the partners had our assignment in the latest round.
        self.is_counted_on = False
        #: The step after the last in which others may have taken gradients of ours.
        self.contributed_until = self._replica.step
        self._assign()

    def skip(self) -> None:
        """Give up the open round, if there is one, and any audit that we asked for."""
        if self._own and self._own.is_carried and self.carried:
            self.carried.drop()
        self._own, self.missing, self._digests.is_asked, self.timer.since_s = None, [], False, None
        self._expect_losses()

    def follow_log(self) -> None:
        """Gradients that came before a new entry may have been refused, or may no longer hold."""
        self._assign()
        for rank in range(self._all_gather.page.peers):
            if rank != self._rank:
                self._all_gather.page.forget(rank)

    def review(self, is_fit: bool, now_s: float) -> None:
        """Act on the members' standings. A new split waits for the next step, unless somebody is out."""
        self.lost = {rank for rank in self.lost if not self._contacts.is_spare(rank)}
        due = assign(self._replica.shards, self.offers, self._rank)
        self._is_stale = due != self.assignment
        is_between_steps = not (self._own or self._replica.is_past_first_round)
        if self._is_stale and (is_between_steps or not self.assignment.spans.keys() <= due.spans.keys()):
            self._assign()
        self.feeder.review(self.assignment.partners, now_s)
        if is_fit:
            self.feeder.provide_base(bool(self.assignment.partners), now_s)
        if self.carried:
            self.carried.review(is_fit, now_s)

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
            self._digests.is_asked = True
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
        if rank >= self._all_gather.page.peers:
            return
        if (
            replica.stepwise
            and replica.step >= replica.end
            and gradients.tag == log.tag
            and (gradients.payload or gradients.is_carried)
        ):
            raise OutOfStep.at(replica.step - 1)
        if ahead and rank in self.missing and replica.serial <= self._all_gather.ask_until:
            # It has ended this round without us, and may have done so after we asked.
            self._all_gather.ask_once_more(rank)
        if replica.stepwise and (ahead or not self._own):
            self._early[rank, gradients.step, gradients.span, gradients.piece] = rank, gradients
        elif gradients.tag == log.tag or replica.accepts(gradients.tag, replica.step + ahead):
            if self.carried:
                self.carried.take(rank, gradients)
            try:
                if not gradients.is_carried:
                    self._on_host.take(rank, gradients)
            except BadMessage as error:
                if replica.stepwise:
                    raise OutOfStep.at(replica.step) from error
                raise

    def serve(self, rank: int, want: WantGradients) -> None:
        if want.step >= self._replica.serial + bool(self._own):
            self._owed[rank] = want.step
        if want.step > self._replica.serial:
            self._all_gather.ask_once_more(rank)
        if self._replica.stepwise and bool(self._own) <= want.step - self._replica.serial <= 1:
            self._early[rank, want.step] = rank, want
            return
        if not (self.carried and self.carried.answer(rank, want)):
            self._on_host.serve(rank, want)

    def answer_early_requests(self) -> None:
        """Their senders would wait in vain, if we have passed the round or have published it to others."""
        serial = self._replica.serial
        for rank, step in list(self._owed.items()):
            if step < serial + bool(self._own):
                del self._owed[rank]
                if step < serial or rank not in self.assignment.partners:
                    self._all_gather.resend(rank, step)

    def work(self, limit: int, now_s: float) -> bool:
        """Make one move towards `limit`. Return False if that takes a message or more time."""
        meter = self.meter
        if self._own and self._own.is_carried and not (self.carried and self.carried.is_in_use):
            self._own = None
            self._expect_losses()
        if self._own is None:
            if self.feeder.followers and self.feeder.waits_for():
                return False
            meter.doing = Work.COMPUTING
            self._begin(limit, now_s)
            return True
        outcome = self._exchange.poll(self._own)
        if isinstance(outcome, list):
            self.missing = outcome
            meter.doing = Work.SENDING if self._is_sending() else Work.WAITING
            return self._wait(now_s)
        self.missing = self.needs_voucher
        if self.missing:
            return False
        meter.doing = Work.UPDATING
        own = self._own
        if self._passes_recheck(own, outcome, now_s) and self._digests.agree(own, outcome.headers, now_s):
            self._apply(own, outcome, limit, now_s)
        return True

    def _assign(self) -> None:
        """Share the shards out among the members that take part, and choose the exchange."""
        members, replica, all_gather = self._storage.members, self._replica, self._all_gather
        self.lost.intersection_update(members)
        all_gather.page.make_room(max(self._rank, *members) + 1)
        self.assignment: Assignment = assign(replica.shards, self.offers, self._rank)
        all_gather.assignment, self._is_stale = self.assignment, False
        spans, (first, end) = list(self.assignment.spans.values()), self.assignment.own
        cost = exchange_cost(replica.shards, spans) if self.assignment.partners else 0.0
        self._load, self._alone = Load(end - first, cost), Load(replica.shards)
        self.feeder.leave_out(self.assignment.partners)
        if self.carried:
            self.carried.follow(self.assignment)
        self._choose_exchange()
        self._expect_losses()

    def _expect_losses(self) -> None:
        self._all_gather.expect_losses()
        if self.carried:
            self.carried.expect_losses()

    @property
    def _exchange(self) -> Exchange:
        """That of the open round."""
        return self.carried if self.carried and self._own and self._own.is_carried else self._on_host

    def _is_sending(self) -> bool:
        return bool(self.carried and self.carried.is_under_way) or bool(self._outbox.backlog())

    def _choose_exchange(self) -> None:
        replica, all_gather, peers = self._replica, self._all_gather, len(self.assignment.spans)
        scatters = ReduceScatter.pays(replica.program.width, peers) and not self._settings.shares_memory
        self._on_host: Exchange = (
            ReduceScatter(self._context, replica, all_gather) if scatters else all_gather
        )

    def _begin(self, limit: int, now_s: float) -> None:
        if self._is_stale and not (self._replica.is_past_first_round and self.assignment.partners):
            self._assign()
        if self.feeder.followers:
            self.feeder.provide_base(bool(self.assignment.partners), now_s)
        elif not self.assignment.partners and self._contacts.is_admitted(self._rank):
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
        is_unaided = not auditor.sources and self.assignment.own != (0, replica.shards)
        if not replica.is_in_step and (self._digests.is_wanted(self.assignment) or is_unaided):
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
            and not (self._digests.is_asked or self.feeder.followers or self.assignment.retiring)
            and now_s < auditor.due_s
            and self._contacts.is_admitted(self._rank)
            and not any(page.get(rank, step) for rank in self.assignment.partners)
        )

    def _publish(self, now_s: float) -> None:
        replica, carried = self._replica, self.carried
        replica.heading = replica.step + 1
        own = self._digests.header(self.assignment, now_s)
        if self._rank not in self.assignment.retiring:
            self.contributed_until = replica.heading
        own.is_connected = bool(carried and carried.is_ready)
        (carried if carried and carried.takes_round() else self._on_host).publish(own)
        if self.assignment.partners:
            self._digests.record(own)
        self._own = own

    def _wait(self, now_s: float) -> bool:
        if self.timer.since_s is None:
            self.timer.start(now_s)
        if self._replica.step <= self._all_gather.unsure_until:
            for rank in self.missing:
                if self._contacts.has_stopped_past(rank, self._replica.serial, now_s):
                    self._all_gather.ask_once_more(rank)
        if self._exchange.ask_again(self.missing):
            return True
        blockers = self._exchange.blockers(self.missing)
        if not self.timer.expires(self.missing, blockers, now_s):
            return False
        self._resend(self.missing)
        self.cover([rank for rank in blockers if not self._contacts.takes_part(rank, now_s)])
        return True

    def _resend(self, ranks: Sequence[int]) -> None:
        self._expect_losses()
        if self._own:
            self._outbox.send(ranks, self._own)

    def _passes_recheck(self, own: Gradients, gathered: Gathered, now_s: float) -> bool:
        if not (self._settings.recheck and self._rng.random() < self._settings.recheck):
            return True
        ours = self._all_gather.own_parts(own.step)
        theirs = ((node, part) for node, part in self._parts(gathered).items() if ours.get(node) is not part)
        return self._auditor.recheck(theirs, now_s)

    def _parts(self, gathered: Gathered) -> dict[Span, Floats]:
        """On the host."""
        if self.carried and gathered.path is Path.CARRIED:
            total = self._replica.activity.call("copying gradients", self.carried.carrier.total)
            return {(0, self._replica.shards): total}
        return gathered.parts

    def _apply(self, own: Gradients, gathered: Gathered, limit: int, now_s: float) -> None:
        replica, carried, parts, spans = self._replica, self.carried, gathered.parts, self.assignment.spans
        was_past_first_round = replica.is_past_first_round
        self._auditor.rely_on(gathered.sources)
        if self.feeder.followers:
            self.feeder.feed(total := replica.total(self._parts(gathered)), now_s)
            parts, self.contributed_until = {(0, replica.shards): total}, replica.step + 1
        if carried and gathered.path is Path.CARRIED:
            done = carried.finish()
        else:
            if carried:
                carried.note_host_round(own, gathered)
            done = replica.apply(parts)
        if not self._replica.fault:
            self._own = None
            if self._replica.stepwise and any(h.span != spans[r] for r, h in gathered.headers.items()):
                # A partner that is several rounds ahead sends nothing unless it is asked.
                self._all_gather.expect_losses()
        else:
            # Training has diverged only if the gradients were right. If not, the replay lifts the halt.
            self._auditor.recheck(self._parts(gathered).items(), now_s)
        self.is_counted_on = gathered.path is not Path.ALL_GATHER or all(
            header.span == spans[rank] for rank, header in gathered.headers.items()
        )
        self.timer.since_s = None
        # A loop's small rounds take the plain path, and its step counts by the one that its gradients took.
        if gathered.path is not Path.ALL_GATHER or not was_past_first_round:
            self._step_path = gathered.path
        self._count(self._step_path, done, limit)

    def _count(self, path: Path, done: int, limit: int) -> None:
        self.steps[path] += done
        if path is Path.ALONE and not self.assignment.partners:
            self.contributed_until = self._replica.step
            # Feeding a follower slows us down only for a while.
            self.meter.count(done, None if self.feeder.followers else self._alone)
        elif path is Path.FUSED:
            self.contributed_until = self._replica.step + 1
            self.meter.count(done, None)
        elif done:
            self.meter.count(done, None if self._fused else self._load)
        if self._replica.page.err:
            self.timer.note_steps(done, limit)
