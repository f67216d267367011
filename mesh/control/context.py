"""What the parts of one peer's state machine share: settings, stable storage and the outbox."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from mesh.errors import StorageError
from mesh.exchange.page import Room, fresh_room
from mesh.log import VACANT, ControlLog, Entry
from mesh.messages import PausePoint, PeerMessage, Proposal, Reply
from mesh.schema import added
from mesh.snapshot import Snapshot


@dataclass(frozen=True)
class Settings:
    rank: int
    peers: int
    timeout_s: float = 5.0
    cover: bool = False
    checkpoint_s: float = 10.0
    audit_s: float = 1.0
    #: The share of rounds in which other peers' gradients are recomputed.
    recheck: float = 0.0
    shares_memory: bool = False
    #: The wall clock's lead on the time that the state machine is given.
    clock_offset_s: float = 0.0


@dataclass(frozen=True)
class HardState:
    """What a peer must remember through a crash, beside the log."""

    #: Random and never VACANT. A peer that loses its folder comes back as somebody else.
    identity: int
    serial: int = 0
    #: Proposals recorded for the log's next place, whose outcome is not known.
    promises: tuple[Proposal, ...] = ()
    gate: PausePoint = field(default_factory=PausePoint)
    #: How often the hard state have been stored. A number that goes back shows a folder from a backup.
    writes: int = added(0)


def new_identity(rng: random.Random) -> int:
    return 1 + rng.getrandbits(63)


class Store(Protocol):
    def read(self) -> tuple[HardState, list[Entry]]: ...

    def write(self, hard_state: HardState, kept: int, entries: Sequence[Entry]) -> None:
        """Replace the hard state, and all entries but the first `kept`, durably and as one; or raise StorageError.

        A write that raises may have happened all the same.
        """

    def checkpoints(self, run: int) -> Iterator[Snapshot]:
        """The run's intact checkpoints, newest first."""

    def checkpoint(self, run: int, snapshot: Snapshot) -> None:
        """Begin to save a checkpoint."""

    def discard_after(self, run: int, step: int) -> None:
        """Drop the run's checkpoints of later steps, which are suspect."""


class Context:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store, self.rank = settings, store, settings.rank
        self.hard_state, entries = store.read()
        self.log = ControlLog(entries)
        #: How many of the log's entries are on disk.
        self.stored = len(entries)
        self.opened_at = self.hard_state.writes
        self.members = self._members()
        #: The step at which the group's daemons exit, once somebody has asked.
        self.stop_at: int | None = None
        # The caller empties these four. Events are routine, and notes tell of faults and their repair.
        self.messages: list[tuple[Sequence[int], PeerMessage]] = []
        self.replies: list[Reply] = []
        self.events: list[str] = []
        self.notes: list[str] = []
        #: The caller may set this to send the messages so far, while a long step goes on.
        self.flush: Callable[[], None] = lambda: None
        #: The caller may set this to have gradients computed where they travel from.
        self.room: Room = fresh_room
        #: The caller may set this while large frames are on their way out to peers that are live.
        self.is_sending = False
        #: Whether the others should hear from us before the next regular heartbeat.
        self.news = True
        self.storage_trouble = ""

    def keep(self, entries: Sequence[Entry] = (), **changes: Any) -> bool:
        """Store entries and changed hard state, and only then believe them. Return whether that worked."""
        hard_state = replace(self.hard_state, writes=self.hard_state.writes + 1, **changes)
        try:
            self.store.write(hard_state, self.stored, [*self.log.entries[self.stored :], *entries])
        except StorageError as error:
            if not self.storage_trouble:
                self.notes.append(str(error))
            self.storage_trouble = str(error)
            return False
        self._take(hard_state, entries)
        self.stored, self.storage_trouble = len(self.log), ""
        return True

    def believe(self, entries: Sequence[Entry] = (), **changes: Any) -> None:
        """Take what is safe to forget, and so must work on a full disk too. The next write stores it."""
        if not self.keep(entries, **changes):
            self._take(replace(self.hard_state, **changes), entries)

    def _take(self, hard_state: HardState, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.log.append(entry)
        self.hard_state, self.members, self.news = hard_state, self._members(), True

    def _members(self) -> list[int]:
        roster = self.log.roster
        return [rank for rank in range(self.settings.peers) if not roster or roster[rank] != VACANT]


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
