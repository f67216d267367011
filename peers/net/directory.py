"""Decide which ranks a peer dials, and where."""

from collections.abc import Collection, Mapping, Sequence

# A rank that is no member is dialled for so long after it has called, so that it can be admitted or told.
_CALLER_S = 5.0


class Directory:
    def __init__(self, rank: int, listed: Sequence[str], address: str) -> None:
        """`listed` has the addresses that the peer was given, by rank. An empty one is unknown."""
        self.rank, self.address = rank, address
        self._listed = {other: endpoint for other, endpoint in enumerate(listed) if endpoint}
        #: Of the ranks that have joined or moved. These come first.
        self.announced: Mapping[int, str] = {}
        self.members: Collection[int] = self._listed.keys()
        #: Until then, the log may be far behind, so every known rank is dialled.
        self.is_admitted = False
        self._called_s: dict[int, float] = {}

    def endpoint(self, rank: int) -> str:
        return self.address if rank == self.rank else self.announced.get(rank) or self._listed.get(rank, "")

    def note_call(self, rank: int, now_s: float) -> None:
        self._called_s[rank] = now_s

    def to_dial(self, now_s: float) -> dict[int, str]:
        """An address that has passed from one rank to another is dialled for the later one alone."""
        self._called_s = {rank: at_s for rank, at_s in self._called_s.items() if now_s - at_s < _CALLER_S}
        ranks = {
            *self.members,
            *self._called_s,
            *(() if self.is_admitted else (*self._listed, *self.announced)),
        }

        def claim(rank: int) -> tuple[float, ...]:
            return (
                rank in self._called_s,
                self.is_admitted and rank in self.members,
                rank in self.announced,
                rank,
            )

        holders = {self.endpoint(rank): rank for rank in sorted(ranks - {self.rank}, key=claim)}
        return {rank: endpoint for endpoint, rank in holders.items() if endpoint not in ("", self.address)}
