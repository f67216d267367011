"""What tasks tell each other. Each message is the sender's whole state, so only the latest matters."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from mesh.errors import BadValue
from mesh.schema import Range, parse, plain

T = TypeVar("T")


@dataclass(frozen=True)
class Report:
    """From a task to the coordinator."""

    rank: int
    #: Random, so that it tells this process from one of an earlier start.
    boot: str
    #: For each of the coordinator's addresses, this task's own on that network; empty if it is unreachable.
    #: A report with none only asks whether the coordinator is there.
    endpoints: tuple[str, ...] = ()
    #: How often it has started its peer; and the latest one's process, and how that ended.
    starts: int = 0
    pid: int = 0
    status: Annotated[int, Range(-255, 255)] | None = None
    cause: str = ""
    #: Whether its peer has let go of its state folder for good.
    is_closed: bool = False
    #: The `out` of a script that has reached its loop.
    out: str | None = None
    #: Whether its script's peer has left the group in good order, so that the others go on.
    has_left: bool = False
    #: Why it leaves.
    farewell: str = ""


@dataclass(frozen=True)
class Plan:
    """From the coordinator to every task. Its lists go by rank."""

    #: The processes that it has admitted.
    boots: tuple[str, ...]
    #: Why a task is no longer there, or else empty.
    gone: tuple[str, ...]
    #: How often each task is to have started its peer.
    starts: tuple[int, ...]
    endpoints: tuple[str, ...] = ()
    #: The name of the folder that holds the peers' state folders.
    generation: str = ""
    shards: int | None = None
    #: At `release`, peers checkpoint, and scripts go on past their loops. At `close`, they must exit.
    stage: Literal["train", "release", "close"] = "train"
    #: Whether task 0 is stopping the group at one step, which takes every peer.
    is_stopping: bool = False
    #: The `main_first` blocks that task 0 has finished.
    blocks: int = 0
    #: Once the coordinator is done: empty, or why it failed.
    outcome: str | None = None


def encode(message: Report | Plan) -> bytes:
    return json.dumps(plain(message)).encode()


def decode(kind: type[T], frame: bytes) -> T:
    try:
        return parse(kind, json.loads(frame))
    except (ValueError, BadValue) as error:
        raise BadValue(f"another task seems to have another release of lockstep-mesh: {error}") from error
