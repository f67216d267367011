"""Go out of the rounds and into them, without making anybody wait.

A peer that leaves, or only slows the others, first gets no shards. Once an audit has confirmed all that it
sent, it becomes a spare. A spare copies a recent base now and then, and measures its speed. If it would help,
it follows the others by their totals until it is level with them, and enters.
"""

import math
from collections.abc import Mapping

from mesh.control.contacts import BEHIND
from mesh.core.parts import Parts
from mesh.exchange.balance import Offer, would_help
from mesh.exchange.meter import Load, Work
from mesh.exchange.totals import LONGEST_GAP
from mesh.messages import Phase, Progress

_STILL = frozenset({Phase.PAUSED, Phase.FINISHED, Phase.HALTED, Phase.WAITING})
# A follower that has not got level after so many timeouts, or copies, enters all the same and is waited for.
_FOLLOWING_TIMEOUTS, _MOST_COPIES = 12, 3
# A spare measures its speed again after so many timeouts, and then ever more seldom.
_FIRST_REST_TIMEOUTS, _LONGEST_REST_TIMEOUTS = 2, 120
_PROBING_SHARE = 0.05
# A lone peer's steps are tried whole if they take less than this: one shard's time would be all overhead.
_QUICK_STEP_S = 0.05


class Standby:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._contacts, self._outbox = parts, parts.contacts, parts.outbox
        self._replica, self._rounds, self._follower = parts.replica, parts.rounds, parts.follower
        self._rank, self._timeout_s = parts.settings.rank, parts.settings.timeout_s
        self._probe_due_s = self._copy_due_s = self._out_until_s = -math.inf
        self._probed_from_s, self._rest_s = 0.0, _FIRST_REST_TIMEOUTS * self._timeout_s
        self._probe_until, self._probes_whole_steps = 0, False
        self._patient_until_s, self._copies = math.inf, 0

    def poll(self, peers: Mapping[int, Progress], now_s: float) -> None:
        if self._contacts.is_spare(self._rank):
            self._stand_by(peers, now_s)
        elif self._rank in self._rounds.assignment.retiring:
            self._retire(peers, now_s)

    def note_copy(self, now_s: float) -> None:
        self._copies, self._patient_until_s = self._copies + 1, math.inf
        self._copy_due_s = now_s + self._copy_interval_s

    def note_round(self) -> None:
        """We have ended a round with the others."""
        self._declare(None)

    def probe(self, reach: int) -> bool:
        """Compute a little, only to be measured. Return False if that is not due."""
        replica, meter = self._replica, self._rounds.meter
        if not meter.is_probing or replica.step >= self._probe_until:
            return False
        meter.doing = Work.COMPUTING
        if self._probes_whole_steps:
            meter.count(replica.run_alone(min(reach, self._probe_until)), Load(replica.shards))
        elif not replica.begin():
            replica.compute((0, 1))
            meter.count(1, Load(1))
        return True

    def _retire(self, peers: Mapping[int, Progress], now_s: float) -> None:
        rounds, auditor = self._rounds, self._parts.auditor
        assignment, until = rounds.assignment, rounds.contributed_until
        others = [peers.get(rank) for rank in assignment.partners]
        # Nobody who rests has applied what we may have sent for the next step.
        if all(peer and peer.digest and peer.step == self._replica.step for peer in others):
            until = min(until, self._replica.step)
        is_confirmed = all(peer and peer.base_step >= until and peer.phase not in BEHIND for peer in others)
        if auditor.base.step < until or not is_confirmed:
            # If only a partner lacks the audit, its heartbeat may be on its way.
            due_s = now_s if auditor.base.step < until else auditor.based_s + self._timeout_s / 4
            auditor.due_s = min(auditor.due_s, due_s)
            return
        # A follower holds totals with our gradients in them, and is audited only once it has entered.
        if any(self._contacts.standing(rank).follows for rank in peers.keys() - assignment.spans.keys()):
            return
        if not self._contacts.own.is_leaving:
            self._out_until_s = now_s + _FIRST_REST_TIMEOUTS * self._timeout_s
            self._outbox.warnings.append(
                f"standing by from step {self._replica.step}, since this peer would only slow the others"
            )
        self._contacts.declare(is_spare=True)
        self._schedule_probe(0.0, now_s)
        self._copy_due_s = now_s + self._copy_interval_s
        rounds.skip()
        self._declare(None)

    def _stand_by(self, peers: Mapping[int, Progress], now_s: float) -> None:
        parts, contacts, rounds = self._parts, self._contacts, self._rounds
        if self._rank not in parts.storage.members or parts.storage.is_leaver:
            self._do_nothing(now_s)
            return
        rounds.cover([rank for rank in rounds.assignment.partners if contacts.is_gone(rank, now_s)])
        donors = [
            rank
            for rank in rounds.assignment.partners
            if rank in peers and peers[rank].phase not in BEHIND and not peers[rank].is_stuck
        ]
        if not donors or (contacts.own.is_leaving and rounds.offers):
            self._do_nothing(now_s)
            if not rounds.offers and contacts.has_listened(now_s):
                self._enter(now_s)
            return
        donor = contacts.own.donor if contacts.own.donor in donors else donors[self._rank % len(donors)]
        assert donor is not None
        if self._is_probing(peers[donor], now_s):
            self._do_nothing(now_s, keeps_probing=True)
        elif self._is_wanted(now_s):
            self._approach(donor, peers[donor], now_s)
        else:
            self._keep_a_copy(donor, peers[donor], now_s)

    def _is_wanted(self, now_s: float) -> bool:
        """Spares that enter together may send each other out again, so each then rests for a while."""
        offers = self._rounds.offers
        if now_s < self._out_until_s and not all(offer.is_leaving for offer in offers):
            return False
        return would_help(self._replica.shards, offers, Offer(self._rank, self._contacts.own.pace))

    def _is_probing(self, donor: Progress, now_s: float) -> bool:
        meter, offers, own = self._rounds.meter, self._rounds.offers, self._contacts.own
        paces = [offer.pace for offer in offers if offer.pace and not offer.is_leaving]
        is_possible = donor.step > self._replica.step and donor.phase not in _STILL
        self._probe_until = donor.step
        if self._probe_due_s <= now_s and not (meter.is_probing or own.donor is not None):
            if is_possible and self._parts.settings.balances and len(paces) == len(offers):
                step_s = paces[0].shard_s * self._replica.shards
                self._probes_whole_steps = len(paces) == 1 and step_s < _QUICK_STEP_S
                self._probed_from_s, self._probe_due_s = now_s, math.inf
                meter.probe()
        elif self._probe_due_s == math.inf and not (meter.is_probing and is_possible):
            meter.is_probing = False
            self._schedule_probe(now_s - self._probed_from_s, now_s)
        return meter.is_probing

    def _schedule_probe(self, spent_s: float, now_s: float) -> None:
        self._probe_due_s = now_s + max(self._rest_s, spent_s / _PROBING_SHARE)
        self._rest_s = min(2 * self._rest_s, _LONGEST_REST_TIMEOUTS * self._timeout_s)

    def _approach(self, rank: int, donor: Progress, now_s: float) -> None:
        step, follower, transfer = self._replica.step, self._follower, self._parts.transfer
        if not self._contacts.own.follows:
            self._copies, self._patient_until_s = 0, math.inf
            self._outbox.events.append(f"catching up with rank {rank}, while the others train on")
        if transfer.donor is None:
            self._patient_until_s = min(self._patient_until_s, now_s + _FOLLOWING_TIMEOUTS * self._timeout_s)
        needed = None
        if not follower.can_advance:
            first = follower.first_step
            if first is not None and first > step + LONGEST_GAP:
                needed = first
            elif donor.phase in _STILL and donor.step > step:
                needed = donor.step
        self._copy(rank, donor, needed, now_s, follows=True)
        is_level = step >= donor.step and follower.first_step is None
        if transfer.donor is None and (
            is_level or now_s >= self._patient_until_s or self._copies > _MOST_COPIES
        ):
            self._enter(now_s)

    def _keep_a_copy(self, rank: int, donor: Progress, now_s: float) -> None:
        step, needed = self._replica.step, None
        if donor.step > step and donor.phase in _STILL:
            needed = donor.step
        elif donor.step > step and now_s >= self._copy_due_s:
            needed = step + 1
        self._copy(rank, donor, needed, now_s, follows=False)

    def _copy(self, rank: int, donor: Progress, needed: int | None, now_s: float, follows: bool) -> None:
        """Copy the donor's base, once that is of the step `needed` or later."""
        transfer, own = self._parts.transfer, self._contacts.own
        if transfer.donor == rank:
            needed = own.wants_base
        elif needed is not None and transfer.is_spoilt(rank, donor.base_step):
            needed = max(needed, donor.base_step + 1)
        is_there = needed is not None and needed <= donor.base_step
        if is_there and transfer.donor != rank:
            needed = donor.base_step
            self._follower.drop_before(needed)
        transfer.copy_from(rank if is_there else None, now_s)
        self._declare(rank if follows or needed is not None else None, needed, follows)

    def _do_nothing(self, now_s: float, keeps_probing: bool = False) -> None:
        self._rounds.meter.is_probing &= keeps_probing
        self._parts.transfer.copy_from(None, now_s)
        self._declare(None)

    def _enter(self, now_s: float) -> None:
        """The first rounds are slow enough without an audit."""
        auditor = self._parts.auditor
        auditor.due_s = max(auditor.due_s, now_s + min(auditor.interval_s, self._timeout_s))
        self._outbox.events.append(f"taking part from step {self._replica.step}")
        self._contacts.declare(is_spare=False, wants_base=None)
        self._rounds.meter.is_probing = False
        self._rounds.skip()

    def _declare(self, donor: int | None, wants_base: int | None = None, follows: bool = False) -> None:
        if not follows or donor != self._contacts.own.donor:
            self._follower.clear()
        self._contacts.declare(donor=donor, wants_base=wants_base, follows=follows)

    @property
    def _copy_interval_s(self) -> float:
        return max(self._parts.settings.checkpoint_s, self._parts.auditor.interval_s)
