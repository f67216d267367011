"""How a peer stands in its run: its phase, how far it may go, and what its heartbeats say of that."""

from mesh.core.parts import Parts
from mesh.core.recovery import Recovery
from mesh.messages import Phase, Progress

AT_REST = (Phase.PAUSED, Phase.FINISHED)


class Position:
    def __init__(self, parts: Parts, recovery: Recovery) -> None:
        self._parts, self._recovery, self._outbox, self._log = parts, recovery, parts.outbox, parts.log
        self._replica, self._auditor, self._rounds = parts.replica, parts.auditor, parts.rounds
        #: The step at which to rest, and the one up to which we may go now.
        self.limit = self.reach = 0
        self._announced = Phase.STARTING, False, False

    @property
    def phase(self) -> Phase:
        parts, replica = self._parts, self._replica
        if parts.heartbeats.evicted:
            return Phase.LEFT if parts.storage.is_leaver else Phase.EVICTED
        if self._recovery.run != self._log.run:
            return Phase.STARTING
        if not replica.run:
            return Phase.IDLE
        if self._auditor.suspect:
            return Phase.REPLAYING
        if replica.fault:
            return Phase.HALTED
        if parts.transfer.donor is not None:
            return Phase.COPYING
        if parts.transfer.target is not None:
            return Phase.CATCHING_UP
        if replica.step >= replica.end:
            return Phase.FINISHED
        if replica.step >= self.limit:
            return Phase.PAUSED
        if replica.step >= self.reach:
            return Phase.HOLDING
        if parts.contacts.own.is_spare:
            return Phase.CATCHING_UP if parts.contacts.own.follows else Phase.STANDBY
        if replica.page.pending:
            is_paused = parts.run_control.pause_at is not None and not parts.run_control.in_task
            return Phase.PAUSED if is_paused else Phase.WAITING
        return Phase.RUNNING

    @property
    def leads(self) -> bool:
        """Whether this is the first of the peers that take part, and is not computing old steps.

        After the run's end, it is the first of the members that have reached it, spares among them.
        """
        parts = self._parts
        if self.phase is Phase.FINISHED:
            earlier = (
                parts.contacts.all[rank] for rank in parts.storage.members if rank < parts.settings.rank
            )
            return not any(c.heartbeat and c.heartbeat.progress.phase is Phase.FINISHED for c in earlier)
        is_first = next(iter(self._rounds.assignment.spans), None) == self._parts.settings.rank
        return is_first and self.phase not in (Phase.REPLAYING, Phase.CATCHING_UP)

    @property
    def is_at_rest(self) -> bool:
        return self._replica.step >= self.limit and self.phase in AT_REST

    @property
    def frontier(self) -> int:
        if self._replica.run != self._log.run:
            return self._log.init.step
        suspect = self._auditor.suspect
        return max(suspect.step if suspect else 0, self._rounds.frontier)

    def note_restore(self) -> None:
        self.limit = self.reach = self._parts.run_control.limit(0)

    def set_limits(self, furthest: int) -> None:
        parts = self._parts
        self.limit = parts.run_control.limit(furthest)
        is_member = not parts.heartbeats.evicted and parts.settings.rank in parts.storage.members
        may_step = is_member and self._replica.run and parts.transfer.donor is None
        self.reach = min(self.limit, parts.agreement.hold) if may_step else 0

    def announce(self, now_s: float) -> None:
        outbox, replica, phase = self._outbox, self._replica, self.phase
        shows_digest = replica.current is not None and phase in AT_REST
        news = phase, shows_digest, shows_digest and self._auditor.base.step == replica.step
        if news != self._announced:
            if phase is Phase.HALTED:
                outbox.warnings.append(replica.fault)
            elif phase is Phase.FINISHED and phase is not self._announced[0]:
                outbox.events.append(f"finished at step {replica.step}")
            self._announced, outbox.news = news, True
        self._parts.heartbeats.announce(self._progress, self._parts.run_control.stop_at, now_s)

    def _progress(self) -> Progress:
        replica, auditor, activity, phase = self._replica, self._auditor, self._parts.activity, self.phase
        feeder = self._rounds.feeder
        return Progress(
            phase=phase,
            step=replica.step,
            frontier=self.frontier,
            tag=0 if phase is Phase.STARTING else replica.tag,
            digest=replica.current.mark if replica.current and self.is_at_rest else b"",
            alarm=auditor.alarm,
            finding=auditor.finding,
            is_settled=auditor.settled,
            base_step=auditor.base.step,
            unaudited=auditor.base.unaudited,
            has_sources=bool(auditor.sources) or not replica.has_state,
            activity=activity.name
            or "sending its gradients" * self._outbox.is_sending
            or "waiting for a newcomer" * bool(feeder.followers and feeder.waits_for()),
            is_stuck=activity.is_stuck,
            fault=replica.fault[:2000],
            serial=replica.serial,
            connection=self._rounds.carried.connection if self._rounds.carried else None,
        )
