"""The application, and the options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from mesh.limits import MAX_SHARDS, MAX_STEP
from mesh.peers.launch.cards import take_card
from mesh.schema import Range, parse

app = typer.Typer(
    help="The same weights, bit for bit, on any number of peers, on CPU or GPU, through any crash.",
    epilog="Example: mesh run examples/spirals.toml --out runs/spirals",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class ClusterKind(StrEnum):
    SLURM = "slurm"
    TORCHRUN = "torchrun"
    NONE = "none"


class OnLoss(StrEnum):
    WAIT = "wait"
    COVER = "cover"


class LinkKind(StrEnum):
    ZMQ = "zmq"
    SHM = "shm"
    NCCL = "nccl"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


JobFile = Annotated[
    Path | None,
    Argument(help="A job file, or a script that calls join. Without one, the program is the cubic."),
]
ScriptArguments = Annotated[list[str] | None, Argument(metavar="[-- ARGS]", help="For a script.")]
To = Annotated[
    str, Option(metavar="EP", envvar="MESH_TO", help="Any peer's address, such as tcp://127.0.0.1:7700.")
]
KeysDir = Annotated[
    Path | None,
    Option("--keys", metavar="DIR", envvar="MESH_KEYS", help="A folder of keys from `mesh keygen`."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Steps = Annotated[
    int | None, Option(min=0, max=MAX_STEP, metavar="N", help="Steps in all. Default: the job's, or no end.")
]
Shards = Annotated[
    int | None,
    Option(
        min=1,
        max=MAX_SHARDS,
        metavar="S",
        help="Part of the result. Default: the job's; for the cubic, one a peer.",
    ),
]
OneDevice = Annotated[
    str,
    Option(metavar="D", callback=take_card, help="cpu, cuda, cuda:N, or auto for a GPU if one is usable."),
]
Linked = Annotated[
    LinkKind,
    Option(help="What carries gradients: ZeroMQ; on one host, shared memory; or between GPUs, NCCL."),
]
Balance = Annotated[
    bool, Option(help="Give quicker peers more shards, and one that would only slow the rest none.")
]
Timeout = Annotated[
    float, Option(metavar="SECONDS", help="How long a peer may be silent. A slow step is no silence.")
]
Loss = Annotated[OnLoss, Option(help="Wait for a lost peer, or compute its shards until it returns.")]
Logs = Annotated[LogFormat, Option(help="One line an event, on standard error.")]
CheckpointEvery = Annotated[
    float, Option(metavar="SECONDS", help="The time between checkpoints, each of an audited state.")
]
AuditEvery = Annotated[float, Option(metavar="SECONDS", help="The time between comparisons of digests.")]
Recheck = Annotated[
    float, Option(metavar="SHARE", help="Recompute other peers' gradients in this share of rounds, 0 to 1.")
]

# So that a negative number reaches our own check, and is not taken for an option.
NUMBERS = {"ignore_unknown_options": True}


def within(value: float, low: float, high: float, option: str) -> float:
    kind: Any = Annotated[float, Range(low, high)]
    return float(parse(kind, value, option))
