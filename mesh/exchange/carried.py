"""`--link nccl`: a carrier takes the gradients from device to device, and only their headers are messages.

The first of the peers that take part puts a ticket into its heartbeats, and all connect in the background
while rounds go through the host. They change over after a round in which every header says that they may. A
total counts only once every header names the same connection, round and assignment. At any trouble, a peer
aborts, and computes that round again for the host.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from xxhash import xxh3_64_intdigest

from mesh.carrier import Carrier
from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.errors import MeshError
from mesh.exchange.interface import Assignment, Gathered, Path
from mesh.messages import Connection, Gradients, Linking, Phase, WantGradients
from mesh.state.replica import ON_DEVICE, Replica

# How long connecting may take, and a round once everybody has computed; and the longest rest after failures.
_PATIENCE_TIMEOUTS, _LONGEST_REST_TIMEOUTS = 12, 64


class Carried:
    """An Exchange, and the connection beneath it."""

    def __init__(self, context: Context, contacts: Contacts, replica: Replica, carrier: Carrier) -> None:
        self._settings, _, self._outbox = context
        self._rank, self._contacts, self._replica = context.settings.rank, contacts, replica
        self.carrier, self.connection = carrier, Connection()
        #: Why gradients go through the host, if that will not mend itself soon.
        self.trouble = ""
        self._assignment = Assignment({}, (), (0, 0))
        self._retry_s, self._rest_s, self._deadline_s = -math.inf, 0.0, math.inf
        self._reset()

    def _reset(self) -> None:
        #: Whether rounds go through the carrier.
        self.is_in_use = False
        self._is_ready = self._is_open = self._has_headers = self._has_total = self._may_have_lost = False
        self._rounds, self._deadline_s = 0, math.inf
        # By rank and round; and the rounds for which a partner has sent gradients through the host.
        self._headers: dict[tuple[int, int], Gradients] = {}
        self._host_rounds: set[int] = set()

    @property
    def is_ready(self) -> bool:
        """Whether all are connected, as far as we have heard."""
        return self._is_ready

    @property
    def linking(self) -> Linking:
        """Of the connection as a whole."""
        is_early = self.connection.state is Linking.UP and not self._is_ready
        return Linking.CONNECTING if is_early else self.connection.state

    @property
    def is_under_way(self) -> bool:
        """Whether the open round lacks nothing but the carrier's total."""
        return self._is_open and self._has_headers

    def takes_round(self) -> bool:
        """Whether the round that is about to begin is ours."""
        if not (self.is_in_use and self.carrier.carries_round):
            return False
        if self._replica.serial in self._host_rounds:
            self.drop()
        return self.is_in_use

    def note_host_round(self, own: Gradients, gathered: Gathered) -> None:
        """Everybody who ends this round has seen the same headers."""
        headers = [own, *gathered.headers.values()]
        self.is_in_use |= self._is_ready and all(header.is_connected for header in headers)

    def follow(self, assignment: Assignment) -> None:
        """Peers change over to a new assignment at different rounds, which no connection survives."""
        if assignment != self._assignment:
            self.drop()
            self._assignment = assignment

    def review(self, is_fit: bool, now_s: float) -> None:
        """Connect, or give a connection up. If we are not `is_fit`, no round of ours is near."""
        if not is_fit:
            self.drop()
        self.watch(now_s)
        if self.connection.state is Linking.DOWN and is_fit:
            self._connect(now_s)
        if self.connection.state is Linking.CONNECTING and self.carrier.is_connected:
            self._announce(replace(self.connection, state=Linking.UP))
        if self.connection.state is Linking.UP and not self._is_ready:
            self._is_ready = all(theirs == self.connection for theirs in self._theirs(now_s))
            self._deadline_s = math.inf if self._is_ready else self._deadline_s

    def watch(self, now_s: float) -> None:
        """Abort if the connection cannot serve. Either thread may, since a call may be waiting for it."""
        ours = self.connection
        if ours.state is Linking.DOWN or self._has_total:
            return
        if self.is_under_way:
            latest_s = now_s + _PATIENCE_TIMEOUTS * self._settings.timeout_s
            self._deadline_s = latest_s if self._partner_computes(now_s) else min(self._deadline_s, latest_s)
        theirs = self._theirs(now_s)
        is_broken = any(
            other is None
            or (other.ticket == ours.ticket and other.state is Linking.DOWN)
            or (other.ticket != ours.ticket and (self._is_ready or rank == ours.ranks[0]))
            for rank, other in zip(self._assignment.partners, theirs, strict=True)
        )
        failure = self.carrier.failure or "it did not finish in time" * (now_s > self._deadline_s)
        if failure and not is_broken:
            self._complain(f"NCCL failed: {failure}")
        if failure or is_broken:
            self._back_off(now_s)
            self.drop()

    def drop(self) -> None:
        if self.connection.state is not Linking.DOWN:
            self.carrier.abort()
            self._announce(replace(self.connection, state=Linking.DOWN))
            self._reset()

    def note_restart(self, rank: int) -> None:
        if rank in self.connection.ranks and not self._has_total:
            self.drop()

    def answer(self, rank: int, want: WantGradients) -> bool:
        """Return False if the request is for the host's exchange."""
        was_carried = (self._rank, want.step) in self._headers
        if want.is_carried and self.is_in_use and (was_carried or want.step >= self._replica.serial):
            self.serve(rank, want)
            return True
        if was_carried and rank in self.connection.ranks:
            self.drop()
        return False

    def finish(self) -> int:
        """Apply the total. Return the steps done."""
        self._rest_s, self.trouble, self._deadline_s, self._is_open = 0.0, "", math.inf, False
        try:
            return self._replica.apply_with(self.carrier.apply)
        finally:
            # After a total that is not finite, our caller reads it again.
            self._has_total = bool(self._replica.fault)

    # As an Exchange.

    def publish(self, own: Gradients) -> None:
        self._rounds, self._is_open, self._has_headers = self._rounds + 1, True, False
        name = repr((self.connection.ticket, self._rounds, self._assignment.layout))
        own.layout, spans = xxh3_64_intdigest(name.encode()) | 1, list(self._assignment.spans.values())
        self._headers = {key: held for key, held in self._headers.items() if held.step >= own.step - 1}
        self._headers[self._rank, own.step] = own
        self._host_rounds = {serial for serial in self._host_rounds if serial > own.step}
        self._outbox.send(self._assignment.partners, own)
        self._replica.compute_with(lambda step: self.carrier.start(step, spans), own.span)

    def take(self, rank: int, gradients: Gradients) -> None:
        """Any message of a round, whichever way its payload travels."""
        if rank not in self.connection.ranks or self.connection.state is Linking.DOWN:
            return
        if gradients.is_carried:
            self._headers[rank, gradients.step] = gradients
        else:
            recent = {serial for serial in self._host_rounds if serial >= self._replica.serial}
            self._host_rounds = {gradients.step, *recent}

    def poll(self, own: Gradients) -> Gathered | list[int]:
        partners = self._assignment.partners
        headers = {rank: header for rank in partners if (header := self._headers.get((rank, own.step)))}
        self._has_headers = len(headers) == len(partners)
        if any(header.layout != own.layout for header in headers.values()):
            self.drop()
        elif self._has_headers and self.carrier.is_done():
            self._has_total = True
            return Gathered({}, headers, Path.CARRIED, partners)
        elif own.step in self._host_rounds:
            self.drop()
        return [rank for rank in partners if rank not in headers] or list(partners)

    def ask_again(self, missing: Sequence[int]) -> bool:
        if self.is_in_use and self._may_have_lost and not self._has_headers:
            self._may_have_lost = False
            self._outbox.send(missing, WantGradients(self._replica.serial, is_carried=True))
        return not self.is_in_use

    def serve(self, rank: int, want: WantGradients) -> None:
        for serial in (want.step, want.step + 1):
            if own := self._headers.get((self._rank, serial)):
                self._outbox.send((rank,), own)

    def blockers(self, missing: Sequence[int]) -> Sequence[int]:
        return missing

    def expect_losses(self) -> None:
        self._may_have_lost = True

    def _theirs(self, now_s: float) -> list[Connection | None]:
        """None for a partner that has no carrier, or is in no state to use it."""
        heartbeats = (self._contacts.live(rank, now_s) for rank in self._assignment.partners)
        return [b.progress.connection if b and not b.progress.is_stuck else None for b in heartbeats]

    def _connect(self, now_s: float) -> None:
        assignment, contacts = self._assignment, self._contacts
        ranks, theirs = tuple(assignment.spans), self._theirs(now_s)
        # Everybody adds a slice, and the audit would then need a peer that is about to go.
        if self._rank not in ranks or not theirs or assignment.retiring:
            return
        for rank in assignment.partners:
            if (heartbeat := contacts.live(rank, now_s)) is None or heartbeat.progress.phase in _UNFIT:
                return
            if heartbeat.progress.connection is None:
                self._complain(f"rank {rank} has no --link nccl")
                return
        if self._rank == ranks[0]:
            ticket = self._new_ticket(now_s) if now_s >= self._retry_s else b""
        else:
            first = theirs[0]
            is_open = first and first.state is not Linking.DOWN and first.ranks == ranks
            ticket = first.ticket if first and is_open else b""
        if ticket and ticket != self.connection.ticket:
            self.carrier.connect(ticket, ranks.index(self._rank), len(ranks))
            self._announce(Connection(Linking.CONNECTING, ticket, ranks))
            self._deadline_s = now_s + _PATIENCE_TIMEOUTS * self._settings.timeout_s

    def _new_ticket(self, now_s: float) -> bytes:
        try:
            return self.carrier.new_ticket()
        except MeshError as error:
            self._complain(f"NCCL failed: {error}")
            self._back_off(now_s)
            return b""

    def _back_off(self, now_s: float) -> None:
        timeout_s = self._settings.timeout_s
        self._retry_s = now_s + self._rest_s
        self._rest_s = min(2 * self._rest_s or timeout_s / 4, _LONGEST_REST_TIMEOUTS * timeout_s)

    def _partner_computes(self, now_s: float) -> bool:
        """A header leaves before its gradients are computed."""
        heartbeats = (self._contacts.live(rank, now_s) for rank in self._assignment.partners)
        return any(heartbeat and heartbeat.progress.activity.endswith(ON_DEVICE) for heartbeat in heartbeats)

    def _announce(self, connection: Connection) -> None:
        self.connection, self._outbox.news = connection, True

    def _complain(self, cause: str) -> None:
        if (trouble := f"gradients go through the host, because {cause}") != self.trouble:
            self._outbox.warnings.append(trouble)
        self.trouble = trouble


_UNFIT = frozenset(Phase) - {Phase.RUNNING, Phase.WAITING, Phase.HOLDING, Phase.PAUSED}
