"""What the parts of one peer's state machine share."""

from dataclasses import dataclass
from typing import NamedTuple

from mesh.control.outbox import Outbox
from mesh.control.storage import StableStorage


@dataclass(frozen=True)
class Settings:
    rank: int
    #: How many ranks the group began with. Those that have joined since have higher ones.
    peers: int
    timeout_s: float = 5.0
    cover: bool = False
    checkpoint_s: float = 10.0
    audit_s: float = 1.0
    #: The share of rounds in which other peers' gradients are recomputed.
    recheck: float = 0.0
    shares_memory: bool = False
    uses_nccl: bool = False
    #: The wall clock's lead on the time that the state machine is given.
    clock_offset_s: float = 0.0
    #: Whether it declares its speed, and so may get more shards than others, or fewer.
    balances: bool = True
    #: Where it listens, and whether it was not at that address when the others last learnt it.
    address: str = ""
    has_moved: bool = False
    #: Why it may not leave, if so.
    must_stay: str = ""


class Context(NamedTuple):
    settings: Settings
    storage: StableStorage
    outbox: Outbox
