"""`mesh leave`: hand the shards over, have the log record the leaving, and answer once we are dropped."""

from mesh.control.agreement import LAST_MEMBER
from mesh.core.parts import Parts
from mesh.errors import Refused
from mesh.log import Entry
from mesh.messages import Reply
from mesh.ops import Op


class Departure:
    """Until the log has it, a failure leaves the peer as it was."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._contacts, self._rank = parts, parts.contacts, parts.settings.rank
        self._requests: list[str] = []
        # Under which the agreement has our entry.
        self._proposed = ""
        self._deadline_s = 0.0

    def ask(self, request: str, now_s: float) -> None:
        parts = self._parts
        if parts.settings.must_stay:
            raise Refused(f"rank {self._rank} cannot leave, because {parts.settings.must_stay}")
        if not parts.storage.is_leaver:
            if not self._contacts.is_admitted(self._rank):
                raise Refused(f"rank {self._rank} has yet to be admitted, so it cannot leave; try again soon")
            if not self._others():
                raise Refused(LAST_MEMBER.format(rank=self._rank))
        self._requests.append(request)
        self._deadline_s = now_s + parts.settings.timeout_s
        self._contacts.declare(is_leaving=True)

    def poll(self, is_busy: bool, now_s: float) -> None:
        """`is_busy` says that we take steps, or catch up, which ends by itself."""
        if not self._requests:
            return
        parts, contacts, timeout_s = self._parts, self._contacts, self._parts.settings.timeout_s
        refusal = self._take_reply()
        away = [rank for rank in self._others() if not self._is_there(rank, now_s)]
        if parts.heartbeats.evicted:
            self._answer("" if parts.storage.is_leaver else f"rank {self._rank} was evicted meanwhile")
        elif parts.agreement.is_pending(self._proposed):
            self._deadline_s = now_s + timeout_s
        elif parts.storage.is_leaver:
            if now_s >= self._deadline_s:
                causes = "; ".join(contacts.describe(rank, now_s) for rank in away or self._others())
                self._answer(f"the leaving is recorded, and ends once every member can store it: {causes}")
        elif refusal or not self._others():
            self._answer(refusal or LAST_MEMBER.format(rank=self._rank))
        elif contacts.own.is_spare and parts.rounds.offers:
            self._proposed = f"leave {self._requests[0]}"[:64]
            entry = Entry(Op.ROSTER, request=self._proposed, leaver=parts.storage.hard_state.identity)
            parts.agreement.submit(entry, now_s, False, ())
        elif self._is_outranked():
            self._answer(f"every other member is leaving, so rank {self._rank} stays")
        elif not away and (is_busy or now_s < contacts.patience_s(self._others(), now_s) - timeout_s / 2):
            self._deadline_s = now_s + timeout_s
        elif now_s >= self._deadline_s:
            causes = "; ".join(contacts.describe(rank, now_s) for rank in away or self._others())
            self._answer(f"rank {self._rank} stays, because it could not hand its shards over: {causes}")

    def _others(self) -> list[int]:
        return self._parts.storage.stayers(but={self._rank})

    def _is_there(self, rank: int, now_s: float) -> bool:
        heartbeat = self._contacts.live(rank, now_s)
        return bool(heartbeat and heartbeat.hears and not heartbeat.progress.is_stuck)

    def _is_outranked(self) -> bool:
        return all(rank < self._rank and self._contacts.standing(rank).is_leaving for rank in self._others())

    def _take_reply(self) -> str:
        """The agreement's is for us alone. Return its error."""
        replies = self._parts.outbox.replies
        ours = [reply for reply in replies if reply.id == self._proposed]
        replies[:] = [reply for reply in replies if reply.id != self._proposed]
        return ours[0].error if ours else ""

    def _answer(self, error: str) -> None:
        result = {} if error else {"rank": self._rank, "step": self._parts.replica.step}
        self._parts.outbox.replies += [Reply(request, result, error) for request in self._requests]
        self._requests, self._proposed = [], ""
        self._contacts.declare(is_leaving=self._parts.storage.is_leaver)
