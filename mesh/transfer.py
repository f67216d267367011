"""Copy the state from a peer that is ahead."""

from mesh.contacts import Contacts
from mesh.context import Context
from mesh.limits import CHUNK_BYTES
from mesh.messages import Chunk, WantState
from mesh.replica import Replica, Snapshot


class Transfer:
    """The receiver pulls one chunk at a time, so a slow or dead one costs its donor no queue."""

    chunk_bytes = CHUNK_BYTES

    def __init__(self, context: Context, contacts: Contacts, replica: Replica) -> None:
        self._context, self._contacts, self._replica = context, contacts, replica
        #: Whom we are copying from.
        self.donor: int | None = None
        self._last_donor = -1
        self._deadline_s = 0.0
        self._digest = b""
        self._data = bytearray()
        self._offers: dict[int, Snapshot] = {}

    def cancel(self) -> None:
        """Forget both directions, because the history that they belong to is over."""
        self._offers.clear()
        self._stop()

    def poll(self, epoch: int, hold: int, now_s: float) -> None:
        """Start a copy if rounds cannot close the gap, and move on from a donor that has gone quiet."""
        # One step behind is normal in lockstep.
        ahead = [
            rank
            for rank, beacon in self._contacts.comparable(epoch, now_s).items()
            if self._replica.step + 1 < beacon.step <= hold and beacon.hears
        ]
        if self.donor in ahead and now_s < self._deadline_s:
            return
        self._stop()
        if ahead:
            self.donor = self._last_donor = min(ahead, key=lambda rank: (rank <= self._last_donor, rank))
            self._context.news = True
            self._request(now_s)

    def serve(self, rank: int, want: WantState, epoch: int) -> None:
        offer, offset = self._offers.pop(rank, None), want.offset
        if offer is None or offer.digest != want.digest or offset >= len(offer.data):
            offer, offset = self._replica.snapshot(), 0
        end = offset + self.chunk_bytes
        if end < len(offer.data):
            self._offers[rank] = offer
        chunk = Chunk(offer.step, offer.tag, epoch, offer.digest, offset, offer.data[offset:end])
        self._context.messages.append(((rank,), chunk))

    def take(self, rank: int, chunk: Chunk, hold: int, now_s: float) -> Snapshot | None:
        """Add a chunk. Return the state once it is whole, checked and of use."""
        if rank != self.donor:
            return None
        if chunk.offset == 0 and chunk.digest != self._digest:
            self._digest, self._data = chunk.digest, bytearray()
        if chunk.digest != self._digest or chunk.offset != len(self._data):
            return None
        self._data += chunk.data
        size = len(self._replica.latest.data)
        if len(self._data) < size:
            self._request(now_s)
            return None
        snapshot = Snapshot(chunk.step, chunk.tag, bytes(self._data), chunk.digest)
        self._stop()
        if len(snapshot.data) != size or not snapshot.intact:
            self._context.notes.append(f"the state copied from rank {rank} fails its digest; trying again")
            return None
        usable = self._replica.step < chunk.step <= hold and self._context.log.supports(chunk.tag, chunk.step)
        return snapshot if usable else None

    def _request(self, now_s: float) -> None:
        assert self.donor is not None
        self._deadline_s = now_s + self._context.settings.timeout_s
        self._context.messages.append(((self.donor,), WantState(self._digest, len(self._data))))

    def _stop(self) -> None:
        self.donor, self._digest, self._data = None, b"", bytearray()
