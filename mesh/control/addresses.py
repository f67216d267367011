"""Gossip where the ranks that have joined or moved now listen. Addresses are no part of the log."""

from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from mesh.control.context import Context
from mesh.limits import MAX_STEP
from mesh.messages import Address


class AddressBook:
    """A rank that is not in it is dialled where the peer's own options say."""

    def __init__(self, context: Context) -> None:
        self._settings, self._storage, _ = context
        self._index()
        rank = self._settings.rank
        if self._settings.has_moved or rank in self.endpoints:
            self.relocate(rank, self._settings.address)

    @property
    def addresses(self) -> tuple[Address, ...]:
        return self._storage.hard_state.addresses

    def relocate(self, rank: int, endpoint: str) -> None:
        """The rank itself has said where it is."""
        if self.endpoints.get(rank) != endpoint:
            number = self._by_rank[rank].number if rank in self._by_rank else 0
            self._keep([Address(rank, min(number + 1, MAX_STEP), endpoint)])

    def learn(self, addresses: Iterable[Address]) -> None:
        if news := [address for address in addresses if address > self._by_rank.get(address.rank, _NONE)]:
            self._keep(news)
            if self._settings.rank in self.endpoints:
                self.relocate(self._settings.rank, self._settings.address)

    def _keep(self, addresses: Iterable[Address]) -> None:
        merged = self._by_rank | {address.rank: address for address in addresses}
        self._storage.believe(addresses=tuple(sorted(merged.values())))
        self._index()

    def _index(self) -> None:
        self._by_rank = {address.rank: address for address in self.addresses}
        self.endpoints = {address.rank: address.endpoint for address in self.addresses}
        self.tag = xxh3_64_intdigest(repr(self.addresses).encode()) if self.addresses else 0


_NONE = Address(0, 0, "")
