"""The plain exchange: each peer sends all its gradients to every other, and each reduces them all."""

from collections.abc import Callable, Sequence

from mesh.control.context import Context
from mesh.exchange.interface import Assignment, Gathered, Path
from mesh.exchange.page import ExchangePage
from mesh.messages import Gradients, WantGradients
from mesh.program import Floats
from mesh.state.audit import Auditor
from mesh.state.replica import Replica
from mesh.tree import Span

#: Gives the gradients of the present step that a rank computed for a span in a fused loop, if it did.
Peek = Callable[[int, Span], bytes | None]


class AllGather:
    """It lasts while the state goes from step to step, whoever takes part."""

    def __init__(self, context: Context, replica: Replica, auditor: Auditor, peek: Peek | None) -> None:
        settings, _, outbox = context
        self._rank, self._send, self._peek = settings.rank, outbox.send, peek
        self._replica, self._auditor = replica, auditor
        self.page = ExchangePage(settings.peers, replica.shards, replica.program.width, outbox.buffer)
        self.assignment = Assignment({}, (), (0, 0))
        #: Up to this round, messages may have been lost, so a round that waits asks for them.
        self.ask_until = -1
        #: Up to this step, a partner may not count us in yet, and so may end a round without sending to us.
        self.unsure_until = -1
        self._asked_at: int | None = None
        # The round that is to ask once more, and by rank, the last round in which it has prompted that.
        self._due_at, self._prompted_at = -1, dict[int, int]()

    def publish(self, own: Gradients) -> None:
        own.payload, parts = self.page.claim(self._rank, own.step, own.span)
        if self._peek and (computed := self._peek(self._rank, own.span)):
            own.payload[:] = computed
        else:
            for node, out in parts.items():
                self._replica.compute(node, out)
        self._send(self.assignment.partners, own)
        self.page.seal(self._rank, own)

    def take(self, rank: int, gradients: Gradients) -> None:
        if gradients.piece is None:
            self.page.put(rank, gradients)

    def poll(self, own: Gradients) -> Gathered | list[int]:
        page, step, partners = self.page, own.step, self.assignment.partners
        if self._peek and not own.digest:
            self._collect(self._peek, step)
        headers = {rank: header for rank in partners if (header := page.get(rank, step))}
        if len(headers) < len(partners):
            return [rank for rank in partners if rank not in headers]
        parts = dict(page.parts(self._rank, step))
        for rank in partners:
            parts.update(page.parts(rank, step))
        sources = [rank for rank, header in headers.items() if header.span[0] < header.span[1]]
        return Gathered(parts, headers, Path.ALL_GATHER if partners else Path.ALONE, sources)

    def ask_again(self, missing: Sequence[int]) -> bool:
        self.ask(missing)
        return False

    def serve(self, rank: int, want: WantGradients) -> None:
        self.resend(rank, want.step)
        self.resend(rank, want.step + 1)

    def blockers(self, missing: Sequence[int]) -> Sequence[int]:
        return missing

    def own_parts(self, step: int) -> dict[Span, Floats]:
        return self.page.parts(self._rank, step)

    def expect_losses(self) -> None:
        """What was sent to us for this round and the next may have been lost or refused."""
        self._asked_at, self.ask_until = None, max(self.ask_until, self._replica.serial + 1)
        self.unsure_until = self._replica.step + 2

    def ask_once_more(self, rank: int) -> None:
        """That rank has passed this round. It counts once a round, or each answer could prompt it again."""
        if self._prompted_at.get(rank) != self._replica.serial:
            self._due_at = self._prompted_at[rank] = self._replica.serial

    def ask(self, ranks: Sequence[int]) -> bool:
        """Once a round after `expect_losses`, and after `ask_once_more`. Return whether we asked."""
        step = self._replica.serial
        is_needless = self._asked_at == step or (step > self.ask_until and self._asked_at is not None)
        if is_needless and self._due_at != step:
            return False
        self._asked_at, self._due_at, self.ask_until = step, -1, max(self.ask_until, step)
        self._send(ranks, WantGradients(step))
        return True

    def resend(self, rank: int, step: int) -> None:
        if own := self.page.get(self._rank, step):
            self._send((rank,), own)
        elif step < self._replica.serial:
            # An empty slot tells a peer that is behind to stop waiting, and compute our part itself.
            self._send((rank,), Gradients(step, *self._auditor.era, (0, 0), False, b"", b""))

    def _collect(self, peek: Peek, step: int) -> None:
        """A partner that read our gradients in its fused loop sends no message for that step."""
        for rank in self.assignment.partners:
            span = self.assignment.spans[rank]
            if self.page.get(rank, step) is None and (payload := peek(rank, span)):
                self.page.put(rank, Gradients(step, *self._auditor.era, span, False, b"", payload))
