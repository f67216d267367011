"""Commit entries to the control log, without a leader.

The peer that received a request proposes it for the log's next place, with a roster. The entry commits
once everyone on that roster has promised it, and only its origin may commit or withdraw it. A peer
promises one proposal at a time, so no place is filled twice. The exception is a proposal whose roster
lacks an earlier one's origin: that origin is gone for good, and from then on is not listened to.
A member that leaves first commits an entry that says so, and is then dropped like one that is evicted.
docs/protocol.md has the invariants.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.errors import name_ranks
from mesh.limits import MAX_PEERS, MAX_STEP, NEVER
from mesh.log import VACANT, Entry, identity_at
from mesh.messages import Heartbeat, Proposal, Reply
from mesh.ops import Op

LAST_MEMBER = "rank {rank} is the last member that stays, so it cannot leave; `mesh stop` ends the group"


@dataclass
class _Pending:
    entry: Entry
    deadline_s: float
    #: Whether the user chose the entry's step.
    pinned: bool = False
    #: The ranks to evict, each with the identity that it had when the request came.
    evict: dict[int, int] = field(default_factory=dict)
    #: Steps of head start that a proposal gets; it grows each time that somebody outran one.
    lead: int = 1


class Agreement:
    def __init__(self, context: Context, contacts: Contacts) -> None:
        self._settings, self._storage, self._outbox = context
        self._rank = context.settings.rank
        self._contacts, self._log = contacts, self._storage.log
        self._pending: dict[str, _Pending] = {}
        self._expires_s = 0.0
        # A commit is stored before anyone hears of it, so whatever we left open did not commit.
        self._withdraw()

    @property
    def hold(self) -> int:
        """The first step that must not begin until an outcome is known."""
        promises = self._storage.hard_state.promises
        return min((p.entry.step for p in promises if p.entry.op.changes_bits), default=NEVER)

    @property
    def has_request(self) -> bool:
        return any(self._log.index_of(request) is None for request in self._pending)

    def is_pending(self, request: str) -> bool:
        return request in self._pending

    def submit(self, entry: Entry, now_s: float, pinned: bool, evict: Collection[int]) -> None:
        deadline_s = now_s + self._settings.timeout_s
        identities = {rank: self._log.roster[rank] for rank in evict}
        self._pending.setdefault(entry.request, _Pending(entry, deadline_s, pinned, identities))

    def hear(self, heartbeat: Heartbeat) -> None:
        """Learn outcomes from a heartbeat."""
        log = self._log
        promises = self._storage.hard_state.promises
        if heartbeat.tail and heartbeat.tail_after == log.tag:
            # Somebody outside a roster that we promised may be passing on the commit of a peer that it drops.
            if (
                all(heartbeat.identity in p.entry.roster for p in promises)
                or heartbeat.tail[0] == promises[-1].entry
            ):
                # Our promise stays on disk until the entry does, so a full disk need not hold the group.
                self._storage.believe(heartbeat.tail, promises=())
        elif promises and heartbeat.tag == log.tag:
            still_open = tuple(
                promise
                for promise in promises
                if promise.identity != heartbeat.identity or promise in heartbeat.promises
            )
            if still_open != promises:
                self._storage.believe(promises=still_open)

    def poll(self, now_s: float, frontier: int, at_rest: bool) -> None:
        """Promise, propose, commit and answer, as far as is possible now."""
        live, hard_state = self._contacts.everyone_live(now_s), self._storage.hard_state
        if not (
            self._pending
            or hard_state.promises
            or any(b.promises for b in live.values())
            or self._has_newcomer(live)
            or not self._log.leavers.isdisjoint(self._log.roster)
        ):
            return
        self._decide(live, now_s)
        if not self._may_be_outdated(live, now_s):
            self._promise(live, frontier)
        self._answer(live, frontier, now_s)
        self._propose(live, frontier, at_rest, now_s)

    def _has_newcomer(self, live: dict[int, Heartbeat]) -> bool:
        roster = self._log.roster
        return self._storage.hard_state.identity not in roster or any(
            b.identity not in roster for b in live.values()
        )

    def _may_be_outdated(self, live: dict[int, Heartbeat], now_s: float) -> bool:
        """Folders from backups could admit each other, while the group lives on in peers that joined later.

        Those would call, so one that is not admitted first listens, unless a member vouches for its log.
        """
        log, contacts = self._log, self._contacts
        if not log.run or contacts.is_admitted(self._rank):
            return False
        if any(
            b.is_admitted and b.length > len(log) and not log.has_admitted(b.identity) for b in live.values()
        ):
            return True
        is_early = now_s < contacts.started_s + self._settings.timeout_s / 4
        return is_early and not any(map(contacts.is_admitted, live))

    def _is_wanted(self, live: dict[int, Heartbeat]) -> bool:
        """Whether a client's op waits somewhere. It admits newcomers too, so a mere admission gives way."""
        return self.has_request or any(heartbeat.has_request for heartbeat in live.values())

    def _own(self) -> Proposal | None:
        hard_state = self._storage.hard_state
        return next(
            (promise for promise in hard_state.promises if promise.identity == hard_state.identity), None
        )

    def _withdraw(self) -> None:
        if own := self._own():
            self._storage.believe(promises=tuple(p for p in self._storage.hard_state.promises if p != own))

    def _others(self, roster: tuple[int, ...]) -> list[int]:
        return [rank for rank, who in enumerate(roster) if who != VACANT and rank != self._rank]

    def _present(self, roster: tuple[int, ...], live: dict[int, Heartbeat]) -> bool:
        """Whether we hear exactly the roster's folders. Once so, no earlier one of theirs can speak."""
        return identity_at(roster, self._rank) == self._storage.hard_state.identity and all(
            rank in live and live[rank].identity == roster[rank] for rank in self._others(roster)
        )

    def _free_for(self, roster: tuple[int, ...]) -> bool:
        return all(promise.identity not in roster for promise in self._storage.hard_state.promises)

    def _decide(self, live: dict[int, Heartbeat], now_s: float) -> None:
        own = self._own()
        if own is None:
            return
        is_in_the_way = not own.entry.request and self._is_wanted(live)
        if not self._present(own.entry.roster, live) or now_s > self._expires_s or is_in_the_way:
            self._withdraw()
            return
        lacking = [live[rank] for rank in self._others(own.entry.roster) if own not in live[rank].promises]
        if not lacking:
            self._storage.keep([own.entry], promises=())
        elif own.entry.op.changes_bits and any(
            heartbeat.tag == self._log.tag and heartbeat.progress.frontier > own.entry.step
            for heartbeat in lacking
        ):
            if pending := self._pending.get(own.entry.request):
                pending.lead = min(pending.lead * 4, 1 << 20)
            self._withdraw()

    def _promise(self, live: dict[int, Heartbeat], frontier: int) -> None:
        for rank, heartbeat in sorted(live.items()):
            proposal = next((p for p in heartbeat.promises if p.identity == heartbeat.identity), None)
            if (
                proposal is None
                or heartbeat.tag != self._log.tag
                or proposal in self._storage.hard_state.promises
            ):
                continue
            entry = proposal.entry
            if not self._present(entry.roster, live) or (entry.op.changes_bits and frontier > entry.step):
                continue
            if any(
                self._drops(promise.entry, rank, heartbeat.identity)
                for promise in self._storage.hard_state.promises
            ):
                continue
            if rank < self._rank:
                self._withdraw()
            if self._free_for(entry.roster):
                self._storage.keep(promises=(*self._storage.hard_state.promises, proposal))

    def _drops(self, entry: Entry, rank: int, identity: int) -> bool:
        is_replaced = identity in self._log.roster and identity not in entry.roster
        return identity_at(entry.roster, rank) == VACANT or is_replaced

    def _roster(self, pending: _Pending, live: dict[int, Heartbeat]) -> tuple[int, ...] | None:
        """The members as we hear them now, with any newcomer; None while one is away or knows more."""
        log, length = self._log, len(self._log)
        identities = {
            rank: heartbeat.identity
            for rank, heartbeat in live.items()
            if heartbeat.hears and heartbeat.length <= length and heartbeat.identity not in log.leavers
        }
        identities[self._rank] = self._storage.hard_state.identity
        if any(rank not in identities for rank in self._staying(pending)):
            return None
        # A newcomer that does not reach all the others could never promise, and would hold every op up.
        chosen = {rank for rank in self._storage.members if rank in identities and rank not in pending.evict}
        for rank in sorted(identities.keys() - {*self._storage.members, *pending.evict}):
            if all(_hear_each_other(live, rank, other) for other in chosen - {self._rank}):
                chosen.add(rank)
        ranks = range(len(log.roster) or self._settings.peers)
        return tuple(identities[rank] if rank in chosen else VACANT for rank in ranks)

    def _staying(self, pending: _Pending) -> list[int]:
        """The other members, but for those that the request evicts and those that leave."""
        return self._storage.stayers(but={self._rank, *pending.evict})

    def _obstacle(self, pending: _Pending) -> str:
        """Why the request cannot be proposed, however long it waits."""
        if self._storage.is_leaver:
            return f"rank {self._rank} is leaving; send this to a member that stays"
        if pending.entry.leaver and not self._staying(pending):
            return LAST_MEMBER.format(rank=self._rank)
        if pending.entry.joiner is not None and self._log.free_rank() is None:
            return f"the group has {MAX_PEERS} members, which is the limit"
        return ""

    def _propose(self, live: dict[int, Heartbeat], frontier: int, at_rest: bool, now_s: float) -> None:
        log = self._log
        if self._own() or self._rank not in self._storage.members or self._may_be_outdated(live, now_s):
            return
        # With nothing asked, a roster entry admits whoever came back with a new folder.
        undecided = [pending for request, pending in self._pending.items() if log.index_of(request) is None]
        for pending in [*undecided, _Pending(Entry(Op.ROSTER), now_s)]:
            roster = self._roster(pending, live)
            if roster is None or not self._free_for(roster) or self._obstacle(pending):
                continue
            if not pending.entry.request and (not log.run or roster == log.roster or self._is_wanted(live)):
                continue
            step = pending.entry.step
            if pending.entry.op is not Op.INIT and not pending.pinned:
                lead = 0 if at_rest and pending.lead == 1 else pending.lead
                step = min(max(self._group_frontier(live, frontier) + lead, log.rate_floor), MAX_STEP)
            is_immediate = pending.entry.op is Op.SET_LR and not pending.pinned
            serial = self._storage.hard_state.serial + 1
            entry = replace(pending.entry, step=step, roster=roster, is_immediate=is_immediate)
            if entry.leaver:
                entry = replace(entry, leaver=self._storage.hard_state.identity)
            if entry.joiner is not None and (rank := log.free_rank()) is not None:
                entry = replace(entry, joiner=rank, roster=(*roster[:rank], VACANT, *roster[rank + 1 :]))
            proposal = Proposal(self._rank, serial, entry)
            if self._storage.keep(serial=serial, promises=(*self._storage.hard_state.promises, proposal)):
                self._expires_s = now_s + self._settings.timeout_s
                self._decide(live, now_s)
            return

    def _group_frontier(self, live: dict[int, Heartbeat], frontier: int) -> int:
        return max([frontier, *(b.progress.frontier for b in live.values() if self._log.supports(b.tag, 0))])

    def _answer(self, live: dict[int, Heartbeat], frontier: int, now_s: float) -> None:
        for request, pending in list(self._pending.items()):
            index = self._log.index_of(request)
            if index is None:
                reply = self._refusal(pending, live, frontier, now_s)
            else:
                reply = self._receipt(pending, index, now_s)
            if reply:
                del self._pending[request]
                self._outbox.replies.append(reply)

    def _receipt(self, pending: _Pending, index: int, now_s: float) -> Reply | None:
        """Success is reported only once every member has the commit, so that no eviction can undo it."""
        entry = self._log.entries[index]
        heartbeats = {rank: self._contacts.all[rank].heartbeat for rank in self._others(self._log.roster)}
        unconfirmed = [
            rank
            for rank, heartbeat in heartbeats.items()
            if heartbeat is None
            or not index < heartbeat.stored <= heartbeat.length <= len(self._log)
            or heartbeat.tag != self._log.tags[heartbeat.length]
        ] + [self._rank] * (self._storage.stored <= index)
        if not unconfirmed:
            rank = {} if entry.joiner is None else {"rank": entry.joiner}
            return Reply(entry.request, {"value": 0, "step": entry.step, **rank})
        if now_s < pending.deadline_s + self._settings.timeout_s:
            return None
        error = f"the op committed for step {entry.step}, but {name_ranks(unconfirmed)} did not confirm it"
        causes = [self._contacts.describe(rank, now_s) for rank in unconfirmed if rank in heartbeats]
        return Reply(entry.request, error=f"{error}: {'; '.join(causes) or self._storage.trouble}")

    def _refusal(
        self, pending: _Pending, live: dict[int, Heartbeat], frontier: int, now_s: float
    ) -> Reply | None:
        request, own = pending.entry.request, self._own()
        proposed = own is not None and own.entry.request == request
        if not proposed and (obstacle := self._obstacle(pending)):
            return Reply(request, error=obstacle)
        if pending.pinned and not proposed:
            step, reached = pending.entry.step, self._group_frontier(live, frontier)
            if step < (earliest := max(reached, self._log.rate_floor)):
                cause = "has begun" if step < reached else "lies before the last change of rate"
                return Reply(request, error=f"step {step} {cause}; the earliest is now {earliest}")
        if changed := [
            rank for rank, identity in pending.evict.items() if self._log.roster[rank] != identity
        ]:
            return Reply(request, error=f"{name_ranks(changed)} was evicted or replaced in the meantime")
        others = self._staying(pending)
        if not self._log.run and any(self._contacts.is_loading(rank, now_s) for rank in others):
            pending.deadline_s = now_s + self._settings.timeout_s
        if now_s < pending.deadline_s:
            return None
        if proposed:
            self._withdraw()
        suspects = [rank for rank in others if rank not in live or live[rank].trouble or not live[rank].hears]
        causes = [self._contacts.describe(rank, now_s) for rank in suspects] + [
            f"rank {rank} knows of an op whose origin is being evicted, so it must be evicted too"
            for rank in others
            if rank in live and live[rank].length > len(self._log) and self._storage.hard_state.promises
        ]
        causes += [
            f"rank {rank} holds a promise that keeps it from taking our latest op, so send this to that rank"
            for rank in others
            if rank in live and live[rank].length < len(self._log) and len(live[rank].promises) > 1
        ]
        if self._rank not in self._storage.members:
            causes.insert(0, f"rank {self._rank} has yet to be admitted, so send this to a member")
        cause = self._storage.trouble or "; ".join(causes) or "not all of them did in time"
        return Reply(request, error=f"the op was refused, because every member must record it: {cause}")


def _hear_each_other(live: dict[int, Heartbeat], one: int, other: int) -> bool:
    return bool(live[one].hearing >> other & live[other].hearing >> one & 1)
