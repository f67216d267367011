"""What a peer must remember through a crash, and the rule that it is stored before it is believed."""

import random
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from mesh.control.outbox import Outbox
from mesh.errors import StorageError
from mesh.log import VACANT, ControlLog, Entry
from mesh.messages import Address, PausePoint, Proposal
from mesh.schema import added
from mesh.snapshot import Content, Snapshot


@dataclass(frozen=True)
class HardState:
    """All that is stored beside the log, as in Raft."""

    #: Random and never VACANT. A peer that loses its folder comes back as somebody else.
    identity: int
    serial: int = 0
    #: Proposals recorded for the log's next place, whose outcome is not known.
    promises: tuple[Proposal, ...] = ()
    gate: PausePoint = field(default_factory=PausePoint)
    #: How often it has been stored. A number that goes back shows a folder from a backup.
    writes: int = added(0)
    #: Whether the peer stays out of the rounds.
    is_spare: bool = added(False)
    #: Of the ranks that have joined or moved, by rank.
    addresses: tuple[Address, ...] = added(())


def new_identity(rng: random.Random) -> int:
    return 1 + rng.getrandbits(63)


class Store(Protocol):
    """The disk."""

    def read(self) -> tuple[HardState, list[Entry]]: ...

    def write(self, hard_state: HardState, kept: int, entries: Sequence[Entry]) -> None:
        """Replace the hard state and all entries but the first `kept`, durably and as one.

        A write that raises StorageError may have happened all the same.
        """

    def checkpoints(self, run: int) -> Iterator[Snapshot]:
        """The run's intact checkpoints, newest first."""

    def checkpoint(self, run: int, snapshot: Snapshot) -> None:
        """Begin to save a checkpoint."""

    def hold(self, size: int, pieces: Iterable[bytes | memoryview], may_wait: bool) -> Content:
        """Keep a large state while anybody refers to it. If the pieces `may_wait`, they are taken later."""

    def discard_after(self, run: int, step: int) -> None:
        """Drop the run's checkpoints of later steps, which are suspect."""


class StableStorage:
    def __init__(self, store: Store, peers: int, outbox: Outbox) -> None:
        self.store, self._peers, self._outbox = store, peers, outbox
        self.hard_state, entries = store.read()
        self.log = ControlLog(entries)
        #: How many of the log's entries are on disk.
        self.stored = len(entries)
        self.opened_at = self.hard_state.writes
        self.members = self._members()
        #: Why the latest write failed, if it did.
        self.trouble = ""

    @property
    def is_leaver(self) -> bool:
        """Whether the log says that we leave, or have left."""
        return self.hard_state.identity in self.log.leavers

    def stayers(self, but: Container[int]) -> list[int]:
        """The members that do not leave."""
        return [rank for rank in self.members if rank not in but and not self.log.is_leaver(rank)]

    def keep(self, entries: Sequence[Entry] = (), **changes: Any) -> bool:
        """Store entries and changed hard state, and only then believe them. Return whether that worked."""
        hard_state = replace(self.hard_state, writes=self.hard_state.writes + 1, **changes)
        try:
            self.store.write(hard_state, self.stored, [*self.log.entries[self.stored :], *entries])
        except StorageError as error:
            if not self.trouble:
                self._outbox.warnings.append(str(error))
            self.trouble = str(error)
            return False
        self._take(hard_state, entries)
        self.stored, self.trouble = len(self.log), ""
        return True

    def believe(self, entries: Sequence[Entry] = (), **changes: Any) -> None:
        """Take what is safe to forget, and so must work on a full disk too. The next write stores it."""
        if not self.keep(entries, **changes):
            self._take(replace(self.hard_state, **changes), entries)

    def _take(self, hard_state: HardState, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.log.append(entry)
        self.hard_state, self.members, self._outbox.news = hard_state, self._members(), True

    def _members(self) -> list[int]:
        roster = self.log.roster
        return [rank for rank, who in enumerate(roster) if who != VACANT] or list(range(self._peers))
