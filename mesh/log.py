"""The control log: the committed ops that, with the job, decide a run's bits."""

import hashlib
import struct
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import msgpack

from mesh.errors import BadValue
from mesh.limits import MAX_PEERS, NEVER, Rank, RequestId, Shards, Step
from mesh.ops import Op, rate_from_bits
from mesh.schema import Range, added, plain

#: In a roster, the place of a rank that has gone, or has yet to be admitted.
VACANT = 0


@dataclass(frozen=True)
class Entry:
    op: Op
    #: The first step for which the entry holds.
    step: Step = 0
    #: For each rank, the identity of the state folder that recorded the entry.
    roster: Annotated[tuple[int, ...], Range(0, MAX_PEERS)] = ()
    request: RequestId = ""
    rate_bits: Annotated[int, Range(0, 2**32 - 1)] = 0
    shards: Shards = 1
    end: Step | None = None
    paused: bool = False
    #: Whether the group chose the step of an OP_SET_LR, as the earliest that it could.
    is_immediate: bool = added(False)
    #: The rank that it sets aside for a newcomer, whom a later entry admits.
    joiner: Rank | None = added(None)
    #: The identity of a member that leaves. It proposes nothing after this, and the next entry drops it.
    leaver: int = added(VACANT)

    def __post_init__(self) -> None:
        if self.op is Op.TASK:
            raise BadValue("OP_TASK is not an entry of the control log")
        rate_from_bits(self.rate_bits)


#: The fields that a tag packs by place. Any other counts by its name, once it is set.
_PACKED = {"op", "step", "roster", "request", "rate_bits", "shards", "end", "paused", "is_immediate"}


def next_tag(tag: int, entry: Entry) -> int:
    """Chain an entry onto a log's tag, so that equal tags mean equal logs."""
    end = NEVER - 1 if entry.end is None else entry.end
    numbers = (tag, entry.op, entry.step, entry.rate_bits, entry.shards, end, entry.paused, *entry.roster)
    packed = struct.pack(f"<B{len(numbers)}Q", len(numbers), *numbers) + entry.request.encode()
    # No text has this byte, and without it the tags of stored logs stay as they are.
    packed += b"\xff" * entry.is_immediate
    if others := {key: value for key, value in plain(entry).items() if key not in _PACKED}:
        packed += b"\xfe" + msgpack.packb(others)
    return int.from_bytes(hashlib.sha256(packed).digest()[:8], "little")


def identity_at(roster: tuple[int, ...], rank: int) -> int:
    return roster[rank] if rank < len(roster) else VACANT


class ControlLog:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries: list[Entry] = []
        #: tags[n] names the first n entries.
        self.tags = [0]
        self.tag = 0
        #: The log's length just after its latest OP_INIT, which numbers the run; 0 before any.
        self.run = 0
        self.end = NEVER
        self.roster: tuple[int, ...] = ()
        #: A rate for an earlier step than this would be overridden by an older one that was meant for "now".
        self.rate_floor = 0
        #: The identities that have left, or are about to be dropped for that.
        self.leavers: set[int] = set()
        self._lengths = {0: 0}
        self._requests: dict[str, int] = {}
        self._identities: set[int] = set()
        self._rate_steps: list[int] = []
        self._rates: list[float] = []
        for entry in entries:
            self.append(entry)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def init(self) -> Entry:
        return self.entries[self.run - 1]

    @property
    def steps(self) -> int | None:
        """The latest run's length, if it has an end."""
        return None if self.init.end is None else self.init.end - self.init.step

    @property
    def group(self) -> int:
        """Tells unrelated logs apart; 0 for an empty one."""
        return self.tags[1] if self.entries else 0

    def append(self, entry: Entry) -> None:
        if entry.request:
            self._requests[entry.request] = len(self)
        self.entries.append(entry)
        self.tag = next_tag(self.tag, entry)
        self.tags.append(self.tag)
        self._lengths[self.tag] = len(self)
        self.roster = entry.roster
        self._identities.update(entry.roster)
        if entry.leaver:
            self.leavers.add(entry.leaver)
        if entry.op is Op.INIT:
            self.run = len(self)
            self._rate_steps, self._rates, self.rate_floor = [], [], 0
            self.end = NEVER if entry.end is None else entry.end
        if entry.op is Op.SET_LR:
            place = bisect_right(self._rate_steps, entry.step)
            self._rate_steps.insert(place, entry.step)
            self._rates.insert(place, rate_from_bits(entry.rate_bits))
            self.rate_floor = max(self.rate_floor, entry.step * entry.is_immediate)

    def index_of(self, request: str) -> int | None:
        return self._requests.get(request)

    def is_leaver(self, rank: int) -> bool:
        """Whether the rank's member is about to be dropped, at its own wish."""
        return bool(self.leavers) and identity_at(self.roster, rank) in self.leavers

    def has_admitted(self, identity: int) -> bool:
        return identity in self._identities

    def free_rank(self) -> int | None:
        """A new one while any is left, and then the one that has been vacant for longest."""
        if len(self.roster) < MAX_PEERS:
            return len(self.roster)
        vacant = [rank for rank, identity in enumerate(self.roster) if identity == VACANT]
        for entry in reversed(self.entries):
            idle = [
                rank for rank in vacant if rank != entry.joiner and not any(entry.roster[rank : rank + 1])
            ]
            if not idle:
                break
            vacant = idle
        return min(vacant, default=None)

    def conflicts(self, length: int, tag: int) -> bool:
        """Whether another log is known not to start as this one does."""
        return length <= len(self) and tag != self.tags[length]

    def has_retired(self, identity: int) -> bool:
        return identity in self._identities and identity not in self.roster

    def rate_at(self, step: int, initial: float) -> tuple[float, int]:
        """The rate of `step`, and the next step at which it may change."""
        place = bisect_right(self._rate_steps, step)
        until = self._rate_steps[place] if place < len(self._rates) else NEVER
        return self._rates[place - 1] if place else initial, until

    def supports(self, tag: int, step: int) -> bool:
        """Whether the state that the log named `tag` gives at `step` is this log's state there too."""
        length = self._lengths.get(tag, -1)
        if not 0 < self.run <= length:
            return False
        if tag == self.tag:
            return True
        return all(entry.step >= step for entry in self.entries[length:] if entry.op.changes_bits)
