"""Keep the replica on the group's history: follow the log, heed alarms, go back, and catch up."""

from collections.abc import Mapping, Sequence

from mesh.control.contacts import BEHIND
from mesh.core.parts import Parts
from mesh.errors import name_ranks
from mesh.log import Entry
from mesh.messages import Phase, Progress
from mesh.ops import Op, rate_from_bits
from mesh.snapshot import Snapshot
from mesh.state.audit import PeerDigest
from mesh.state.restore import discard_checkpoints, read_checkpoints


class Recovery:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._contacts, self._outbox = parts, parts.contacts, parts.outbox
        self._replica, self._auditor, self._rounds = parts.replica, parts.auditor, parts.rounds
        #: The run whose state is in place, and the alarm that the rounds know of.
        self.run = self.epoch = 0
        #: The OP_INITs that this process has followed.
        self.inits = 0
        #: Whether something has changed that no round may go on from before a tick.
        self.needs_tick = False
        self._taking_part: set[int] = set()

    def connect(self, rank: int) -> None:
        self._taking_part.discard(rank)

    def follow_log(self, now_s: float) -> bool:
        """Give the replica the new entries. Return whether they void its state, so that it was restored."""
        replica, suspect = self._replica, self._auditor.suspect
        log = replica.log
        for entry in self._parts.log.entries[len(log) :]:
            log.append(entry)
            self._outbox.events.append(_describe(entry))
            self.inits += entry.op is Op.INIT
        # Within a run, only a peer that was outside an entry's roster can have passed its step.
        if not log.supports(replica.tag, suspect.step if suspect else replica.step):
            self.restore(now_s)
            return True
        replica.follow_log()
        self._rounds.follow_log()
        return False

    def restore(self, now_s: float) -> None:
        """Go on from our own checkpoints, or from the run's initial state."""
        parts, replica, auditor = self._parts, self._replica, self._auditor
        is_new_run, self.run = replica.run != replica.log.run, -1
        parts.activity.forget()
        base, own = read_checkpoints(parts.storage.store, replica)
        if replica.step > replica.log.init.step:
            self._outbox.events.append(f"resuming from the checkpoint of step {replica.step}")
        discard_checkpoints(parts.storage.store, replica, replica.step)
        if is_new_run:
            auditor.open_run()
        auditor.adopt(base, now_s, own)
        parts.checkpointer.note_restore(now_s)
        self.run = replica.run
        self.start_afresh()

    def adopt_copy(self, rank: int, snapshot: Snapshot, now_s: float) -> None:
        parts, replica = self._parts, self._replica
        is_ours = all(log.supports(snapshot.tag, snapshot.step) for log in (parts.log, replica.log))
        if is_ours and replica.step < snapshot.step <= parts.agreement.hold:
            replica.load(snapshot)
            doubt = f", in which {snapshot.unaudited} are unaudited" if snapshot.unaudited else ""
            lines = self._outbox.events if self._contacts.own.is_spare else self._outbox.warnings
            lines.append(f"copied the state of step {snapshot.step} from rank {rank}{doubt}")
            given_up = self._auditor.base.step
            self._auditor.adopt(snapshot, now_s)
            discard_checkpoints(parts.storage.store, replica, given_up)
            parts.checkpointer.note_copy(now_s)
            self.start_afresh(keeps_totals=True)

    def listen(self, now_s: float) -> None:
        """Act on what the latest heartbeats say of alarms, and of who is back."""
        auditor, rounds, taking_part = self._auditor, self._rounds, set()
        for rank, heartbeat in self._contacts.everyone_live(now_s).items():
            if heartbeat.tag != self._replica.log.tag:
                continue
            auditor.hear(rank, heartbeat.progress, now_s)
            if auditor.alarm.epoch != self.epoch:
                self.start_afresh()
            if self._contacts.is_spare(rank) or not self._contacts.takes_part(rank, now_s):
                continue
            taking_part.add(rank)
            if rank in rounds.lost and self._needs_a_newer_base(heartbeat.progress, now_s):
                auditor.due_s = min(auditor.due_s, now_s)
            elif rank in rounds.lost or rank not in self._taking_part:
                rounds.welcome(rank)
        self._taking_part = taking_part

    def keep_up(self, peers: Mapping[int, Progress], now_s: float) -> None:
        """Go back if a source of our state can no longer vouch for it, and forward if others are ahead."""
        replica, auditor, transfer = self._replica, self._auditor, self._parts.transfer
        void = [
            rank
            for rank in auditor.sources
            if rank not in self._rounds.assignment.partners
            or (rank in peers and peers[rank].phase in BEHIND and peers[rank].step + 1 < replica.step)
        ]
        if void:
            auditor.fall_back(void, now_s)
            self.start_afresh()
        is_over = replica.fault or replica.step >= replica.early_end
        if is_over and (ahead := [rank for rank, peer in peers.items() if peer.step > replica.step]):
            how = "diverged" if replica.fault else "ended"
            auditor.sound(f"our training {how}, and that of {name_ranks(ahead)} did not", now_s)
            self.start_afresh()
            return
        ends = {rank: peer.step for rank, peer in peers.items() if peer.phase is Phase.FINISHED}
        if early := [rank for rank, end in ends.items() if end <= replica.step and end < replica.end]:
            auditor.sound(f"the run has ended for {name_ranks(early)}, and not for us", now_s)
            self.start_afresh()
            return
        if self._contacts.is_spare(self._parts.settings.rank) or self._parts.follower.can_advance:
            return
        was_computing = transfer.target is not None
        transfer.poll(peers, self._parts.agreement.hold, now_s)
        if was_computing != (transfer.target is not None):
            if not was_computing:
                self._outbox.events.append(f"catching up from step {replica.step} to step {transfer.target}")
            self._rounds.restart()

    def rest(self, peers: Mapping[int, Progress], now_s: float) -> None:
        """No round will carry digests now, so heartbeats do."""
        replica, auditor, partners = self._replica, self._auditor, self._rounds.assignment.partners
        replica.page.clear_pending()
        replica.page.clear_err()
        digests = {
            rank: PeerDigest(peer.digest, bool(peer.unaudited))
            for rank, peer in peers.items()
            if peer.digest and peer.step == replica.step
        }
        if not auditor.compare(digests, now_s):
            self.start_afresh()
        elif auditor.base.step == replica.step or not self._are_all_live(partners, now_s):
            self._parts.checkpointer.save(True, now_s)
        if auditor.base.step == replica.step:
            self._rounds.release()
        gone = [rank for rank in auditor.sources if self._contacts.is_gone(rank, now_s)]
        self.needs_tick |= self._rounds.cover(gone)

    def start_afresh(self, keeps_totals: bool = False) -> None:
        """The state did not reach its step through the last round, or an alarm has voided that round."""
        self.epoch, self._outbox.news, self.needs_tick = self._auditor.alarm.epoch, True, True
        self._parts.checkpointer.forget()
        self._parts.transfer.cancel()
        if not keeps_totals:
            self._parts.follower.clear()
        self._rounds.restart()

    def _are_all_live(self, partners: Sequence[int], now_s: float) -> bool:
        return bool(partners) and all(self._contacts.live(rank, now_s) for rank in partners)

    def _needs_a_newer_base(self, returning: Progress, now_s: float) -> bool:
        """An audit among those who stayed spares the group a wait for the steps since the last one."""
        auditor, step, timeout_s = self._auditor, self._replica.step, self._parts.settings.timeout_s
        is_old = auditor.base.step + 2 < step and now_s - auditor.based_s > timeout_s / 2
        return is_old and bool(auditor.sources) and returning.step + 1 < step


def _describe(entry: Entry) -> str:
    if entry.op is Op.INIT:
        return f"OP_INIT: a run of {entry.shards} shards begins at step {entry.step}"
    if entry.op is Op.SET_LR:
        return f"OP_SET_LR: the rate is {rate_from_bits(entry.rate_bits):.7g} from step {entry.step}"
    if entry.joiner is not None:
        return f"rank {entry.joiner} is set aside for a newcomer"
    if entry.leaver in entry.roster and entry.leaver:
        return f"rank {entry.roster.index(entry.leaver)} leaves"
    if entry.op is Op.ROSTER:
        return f"the members are now {[rank for rank, identity in enumerate(entry.roster) if identity]}"
    return f"OP_{entry.op.name} holds from step {entry.step}"
