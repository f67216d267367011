"""`mesh peer --join`: ask a member of a running group for a rank, and for the others' addresses."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mesh import wire
from mesh.errors import BadValue, Refused, Unreachable
from mesh.limits import Endpoint, Rank
from mesh.peers.client import Client
from mesh.peers.net.addresses import bindable, is_elsewhere
from mesh.peers.net.keys import Role
from mesh.peers.store.folder import StateFolder
from mesh.schema import parse

# How long a peer that already has its place waits for the member, which may have gone since.
_RESTART_WAIT_S = 1.0


class Place(NamedTuple):
    rank: int
    #: How many ranks the group began with.
    peers: int
    #: By rank; empty for one that is no member.
    endpoints: tuple[str, ...]
    is_new: bool
    #: The rank that has just answered at `--join`.
    sponsor: int | None = None


@dataclass(frozen=True)
class Roll:
    """A member's answer to `members`."""

    rank: Rank
    peers: int
    group: int
    endpoints: tuple[Endpoint, ...]


class Sponsor(Client):
    """The member through which a peer joins."""

    _roles = (Role.PEER,)

    def __init__(self, endpoint: str, keys: Path | None, timeout_s: float) -> None:
        super().__init__(endpoint, keys=keys, timeout=timeout_s)

    def find_place(self, address: str, folder: StateFolder, facts: Callable[[], Mapping[str, str]]) -> Place:
        """A folder that is a member keeps its rank. `facts` loads the job, after the quick refusals."""
        try:
            return self._find_place(address, folder, facts)
        except (Refused, Unreachable) as error:
            is_old = "unknown command" in str(error)
            cause = "it runs an earlier release, which cannot take newcomers" if is_old else error
            raise type(error)(f"cannot join the peer at {self.endpoint}: {cause}") from error

    def _find_place(self, address: str, folder: StateFolder, facts: Callable[[], Mapping[str, str]]) -> Place:
        stored = folder.membership()
        if stored and not stored.has_left and folder.listed:
            self.timeout = _RESTART_WAIT_S
            with suppress(Unreachable, Refused):
                if (roll := self._roll()).group == stored.group:
                    return Place(stored.rank, stored.peers, self._endpoints(roll), False, roll.rank)
            return Place(stored.rank, stored.peers, folder.listed, False)
        roll = self._roll()
        if stored and stored.group != roll.group:
            raise Refused(f"{folder.path} holds another group's run; give this peer an empty --state folder")
        if stored and not stored.has_left:
            return Place(stored.rank, stored.peers, self._endpoints(roll), False, roll.rank)
        if is_elsewhere(self.endpoint) and (address.startswith("ipc://") or _is_loopback(address)):
            raise BadValue(f"the peer at {self.endpoint} is on another host, and cannot reach {address}")
        rank = int(self._call("join", address=address, facts=dict(facts()))["rank"])
        return Place(rank, roll.peers, self._endpoints(self._roll()), True)

    def _roll(self) -> Roll:
        return parse(Roll, self._call("members", protocol=wire.PROTOCOL_VERSION))

    def _endpoints(self, roll: Roll) -> tuple[str, ...]:
        """The sponsor's own idea of its address may not hold from here."""
        return tuple(self.endpoint if rank == roll.rank else ep for rank, ep in enumerate(roll.endpoints))


def _is_loopback(address: str) -> bool:
    try:
        return bindable(address)[1]
    except BadValue:
        return False
