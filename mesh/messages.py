"""Everything that peers and clients say to each other."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from mesh.limits import (
    CHUNK_BYTES,
    MAX_LOG_TAIL,
    MAX_PEERS,
    REMEMBERED_MOVES,
    TICKET_BYTES,
    Endpoint,
    Rank,
    RequestId,
    Step,
)
from mesh.log import Entry
from mesh.schema import Range, added
from mesh.snapshot import StepRange
from mesh.tree import Span

Digest = Annotated[bytes, Range(0, 32)]
Sentence = Annotated[str, Range(0, 2000)]
Seconds = Annotated[float, Range(0, 1e9)]


class Phase(StrEnum):
    STARTING = "starting"
    IDLE = "idle"
    RUNNING = "running"
    WAITING = "waiting"
    HOLDING = "holding"
    PAUSED = "paused"
    FINISHED = "finished"
    COPYING = "copying"
    CATCHING_UP = "catching-up"
    STANDBY = "standby"
    REPLAYING = "replaying"
    HALTED = "halted"
    EVICTED = "evicted"
    LEFT = "left"


@dataclass(frozen=True)
class Proposal:
    """An entry on its way to the end of the log. Only its origin decides the outcome."""

    origin: Rank
    serial: int
    entry: Entry

    def __post_init__(self) -> None:
        if self.origin >= len(self.entry.roster):
            raise ValueError("a proposal's origin is outside its roster")

    @property
    def identity(self) -> int:
        return self.entry.roster[self.origin]


@dataclass(frozen=True)
class Move:
    """A request that moved the pause point, and the step at which it did."""

    request: RequestId
    step: Step


@dataclass(frozen=True)
class PausePoint:
    """The step at which a paused run rests, or None to run on. The highest `order` wins."""

    run: int = 0
    version: Step = 0
    rank: Rank = 0
    limit: Step | None = None
    #: The latest ones, so that a request that is sent again applies once.
    moves: Annotated[tuple[Move, ...], Range(0, REMEMBERED_MOVES)] = added(())

    @property
    def order(self) -> tuple[int, ...]:
        return self.run, self.version, self.rank, -1 if self.limit is None else self.limit


@dataclass(frozen=True)
class Alarm:
    """The latest mismatch. Gradients and states from an earlier epoch are void."""

    epoch: Annotated[int, Range(0, 2**32 - 2)] = 0
    step: Step = 0
    #: Mismatches in a row with no agreement between them.
    strikes: Step = 0
    run: int = 0


@dataclass(frozen=True)
class Finding:
    """What a peer's replay showed about its own past."""

    first_wrong_sums: Step | None
    state_was_wrong: bool
    #: The ranks whose gradients it had applied, and which may have misled it.
    sources: Annotated[tuple[Rank, ...], Range(0, MAX_PEERS)] = ()
    #: Whether it still knew all the gradients that it had sent.
    has_record: bool = False


@dataclass(frozen=True, order=True)
class Address:
    """Where a rank has said that it listens. The number rises at each move, and the highest wins."""

    rank: Rank
    number: Step
    endpoint: Endpoint


@dataclass(frozen=True)
class Pace:
    """A peer's measured speed. It is declared anew only after a marked change."""

    shard_s: Seconds
    #: For each step: the time to apply it, and to trade gradients if every peer had one subtree.
    update_s: Seconds = 0.0
    exchange_s: Seconds = 0.0
    #: Whether it was measured outside rounds, where a small model is far quicker.
    is_alone: bool = False


@dataclass(frozen=True)
class Standing:
    """What a member says of its part in the rounds. Peers that have heard the same derive the same split."""

    #: Whether it stays out of them, so that nobody waits for it.
    is_spare: bool = False
    is_leaving: bool = False
    pace: Pace | None = None
    #: The rank whose base it copies, and the earliest step of a base that it waits for.
    donor: Rank | None = None
    wants_base: Step | None = None
    #: Whether the donor is to pass on each round's total.
    follows: bool = False


class Linking(StrEnum):
    DOWN = "down"
    CONNECTING = "connecting"
    UP = "up"


@dataclass(frozen=True)
class Connection:
    """A peer's latest connection between devices."""

    state: Linking = Linking.DOWN
    ticket: Annotated[bytes, Range(0, TICKET_BYTES)] = b""
    ranks: Annotated[tuple[Rank, ...], Range(0, MAX_PEERS)] = ()


@dataclass(slots=True, kw_only=True)
class Progress:
    """Where a peer's training stands."""

    phase: Phase
    step: Step
    #: The first step that it has not begun.
    frontier: Step
    #: The control log under which it reached `step`.
    tag: int = 0
    #: The state's digest, while it is at rest.
    digest: Digest = b""
    alarm: Alarm = Alarm()
    finding: Finding | None = None
    #: Whether an audit has passed since the alarm.
    is_settled: bool = True
    #: Of the state that it offers for copying.
    base_step: Step = 0
    unaudited: StepRange | None = None
    #: Whether others' gradients have gone into its state since the base, or a loop's step has begun to change
    #: it. Either way, it cannot give that state for copying.
    has_sources: bool = False
    #: The long call that it is inside, in words; and whether that takes far longer than it should.
    activity: Sentence = ""
    is_stuck: bool = False
    fault: Sentence = ""
    #: The number of its next round.
    serial: int = added(0)
    #: None without a carrier.
    connection: Connection | None = added(None)


@dataclass(slots=True, kw_only=True)
class Heartbeat:
    """A peer's whole control state. Any one heartbeat makes up for all that were lost before it."""

    sequence: int
    identity: int
    #: Whether the sender has lately heard from the receiver.
    hears: bool
    #: The receiver's identity, if the sender's log has retired it.
    retired: int
    #: The receiver's identity, if its log conflicts with the sender's.
    forked: int
    #: The receiver's identity, if its folder has forgotten something that it told the sender.
    restored: int = 0
    group: int
    length: int
    #: How many of the log's entries are on the sender's disk.
    stored: int = 0
    tag: int
    #: Entries that the receiver seems to lack, and the tag of the log before them.
    tail: Annotated[tuple[Entry, ...], Range(0, MAX_LOG_TAIL)]
    tail_after: int
    #: How many proposals the sender has made.
    serial: int
    #: How often the sender's folder has been written, and how often it had been when this process opened it.
    writes: int = 0
    opened_at: int = 0
    promises: tuple[Proposal, ...]
    #: Whether a client's op waits at the sender for its turn.
    has_request: bool = False
    gate: PausePoint
    stop_at: Step | None
    #: Why the sender cannot store its hard state, if so.
    trouble: Sentence
    progress: Progress
    standing: Standing = added(Standing())
    #: A bit for each rank that the sender has lately heard from.
    hearing: int = added(0)
    #: Whether its own log has admitted it.
    is_admitted: bool = added(False)
    #: A hash of the addresses that the sender knows; and those, if the receiver's hash differs.
    addresses_tag: int = added(0)
    addresses: Annotated[tuple[Address, ...], Range(0, MAX_PEERS)] = added(())


@dataclass(slots=True)
class Gradients:
    """One peer's slot for one round: the gradients of the subtrees that tile `span`."""

    #: The round's number, which is its step unless the program is stepwise.
    step: int
    tag: int
    epoch: int
    span: Span
    #: Asks every peer to attach its digest to the next round.
    audit_next: bool
    #: The digest of the sender's state before the step, or empty.
    digest: bytes
    payload: bytes | memoryview
    #: If given, the payload is only this piece of one subtree's gradients.
    piece: int | None = None
    #: Whether the payload only says where the gradients lie in the sender's shared memory.
    is_shared: bool = False
    #: Whether the state with that digest has unaudited steps before its base.
    is_marked: bool = False
    #: Whether the sender would have later rounds carried between devices.
    is_connected: bool = False
    #: For a piece, a hash of the assignment. Without one, it names a round of a connection between devices,
    #: which carries the payload.
    layout: int = 0

    @property
    def is_carried(self) -> bool:
        return self.piece is None and bool(self.layout)


@dataclass(slots=True)
class Total:
    """The sum of all shards in one round, for a peer that follows the others to catch up with them."""

    serial: int
    step: int
    tag: int
    epoch: int
    #: The ranks whose gradients have gone into it, or into the state that it came from since the base.
    sources: frozenset[int]
    payload: bytes | memoryview


@dataclass(frozen=True)
class WantGradients:
    step: Step
    #: Whether only the header is wanted, since a carrier brings the payload.
    is_carried: bool = added(False)


@dataclass(frozen=True)
class WantState:
    """Asks for the state with `digest` from `offset` on, or else for the start of the receiver's base."""

    digest: Digest = b""
    offset: int = 0
    #: If the base is no later than this step, the receiver's unaudited state is wanted instead.
    after: Step | None = None
    #: How many bytes to send, if more than one chunk.
    length: int = added(0)


@dataclass(frozen=True)
class Chunk:
    step: Step
    tag: int
    epoch: int
    digest: Digest
    offset: int
    data: Annotated[bytes, Range(1, CHUNK_BYTES)]
    unaudited: StepRange | None = None
    #: The whole state's length, for a program whose states differ in that.
    size: Annotated[int, Range(0, 1 << 40)] = added(0)


@dataclass(frozen=True)
class Hello:
    """Introduces a daemon to the peer that it dials, and is that peer's answer too."""

    rank: Rank
    #: Random, and new at each start of the process.
    boot: int
    pid: int
    uptime_s: float
    #: Whether the sender has a run, or peers that match it.
    settled: bool
    #: The sender's fingerprint. Empty while the sender loads its job.
    facts: dict[str, str]
    #: With `--link shm`, the descriptor of the sender's shared memory.
    page: int = 0
    #: The version that the sender speaks with other peers.
    protocol: int = 1
    #: Where it listens, and whether the others are to dial that in place of any address that they were given.
    address: Endpoint = added("")
    has_moved: bool = added(False)
    #: Its control log's, if it has one.
    group: int = added(0)


@dataclass(frozen=True)
class Rejection:
    """The answer to something that could not be read, or to a second peer with one rank."""

    reason: str


@dataclass(frozen=True)
class Request:
    #: A request that is sent again with the same id applies once.
    id: RequestId
    command: Annotated[str, Range(1, 64)]
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    id: RequestId
    result: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    #: False while the peer is still working on the request.
    final: bool = True


PeerMessage = Heartbeat | Gradients | Total | WantGradients | WantState | Chunk
Message = PeerMessage | Hello | Rejection | Request | Reply
