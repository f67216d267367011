"""The `mesh` command. Each command imports what it needs, so that control commands start quickly."""

import io
import json
import logging
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from mesh import __version__
from mesh.errors import BadValue, MeshError
from mesh.kernels import DeviceError
from mesh.limits import MAX_PEERS, MAX_SHARDS, MAX_STEP
from mesh.ops import UNKNOWN_OP_RESULT
from mesh.peers.client import Client
from mesh.peers.text import printable
from mesh.schema import Range, parse

app = typer.Typer(
    help="The same weights, bit for bit, on any number of peers, on CPU or GPU, through any crash.",
    epilog="Example: mesh run --steps 10000",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"
    AUTO = "auto"


class OnLoss(StrEnum):
    WAIT = "wait"
    COVER = "cover"


class LinkKind(StrEnum):
    ZMQ = "zmq"


JobFile = Annotated[Path | None, Argument(help="A job file. Without one, the program is the cubic.")]
To = Annotated[str, Option(metavar="EP", help="Any peer's address, such as tcp://127.0.0.1:7700.")]
KeysDir = Annotated[Path | None, Option("--keys", metavar="DIR", help="A folder of keys from `mesh keygen`.")]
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
    Device, Option(case_sensitive=False, help="Where to compute. auto takes a GPU if one is usable.")
]
Timeout = Annotated[
    float, Option(metavar="SECONDS", help="The bound on a round's wait. Keep it above a step's time.")
]
Loss = Annotated[OnLoss, Option(help="Wait for a lost peer, or compute its shards until it returns.")]
CheckpointEvery = Annotated[float, Option(metavar="SECONDS", help="The time between checkpoints.")]
AuditEvery = Annotated[float, Option(metavar="SECONDS", help="The time between comparisons of digests.")]
Recheck = Annotated[
    float, Option(metavar="SHARE", help="Recompute other peers' sums in this share of rounds, 0 to 1.")
]

# So that a negative number reaches our own check, and is not taken for an option.
_NUMBERS = {"ignore_unknown_options": True}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lockstep-mesh {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    _configure_log("%(message)s", logging.WARNING)


@app.command(epilog="Example: mesh run examples/spirals.toml --peers 3 --out runs/spirals")
def run(
    job: JobFile = None,
    peers: Annotated[int | None, Option(min=1, max=MAX_PEERS, metavar="N", help="Default: 2.")] = None,
    steps: Steps = None,
    shards: Shards = None,
    device: Annotated[
        str, Option(metavar="D[,D...]", help="cpu, cuda or auto; or one for each peer.")
    ] = "cpu",
    link: Annotated[LinkKind, Option(help="What carries the rounds.")] = LinkKind.ZMQ,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the results here, or resume the run there.")
    ] = None,
    port: Annotated[
        int | None,
        Option(min=1, max=65535 - MAX_PEERS, metavar="N", help="Use loopback TCP from this port on."),
    ] = None,
    restarts: Annotated[int, Option(min=0, metavar="N", help="How often one peer may crash.")] = 3,
    timeout: Timeout = 5.0,
    on_loss: Loss = OnLoss.WAIT,
    checkpoint_every: CheckpointEvery = 10.0,
    audit_every: AuditEvery = 1.0,
    recheck: Recheck = 0.0,
    as_json: Json = False,
) -> None:
    """Start daemons on this host, train to the end, and stop them."""
    from mesh.peers.run import RunOptions, devices_for, run_job

    passed = {"timeout": timeout, "on-loss": on_loss, "checkpoint-every": checkpoint_every}
    passed |= {"audit-every": audit_every, "recheck": recheck}
    arguments = [f"--{name}={value}" for name, value in passed.items()]
    result = run_job(
        RunOptions(job, devices_for(device, peers), steps, shards, out, port, restarts, arguments)
    )
    if not as_json:
        result["peers"] = ", ".join(status["device"] for status in result["peers"])
        result["steps_per_s"] = round(result["steps_per_s"], 1)
    _print(result, as_json)


@app.command(
    epilog="Example: mesh peer --rank 0 --peers tcp://127.0.0.1:7700,tcp://127.0.0.1:7701 --state runs/0"
)
def peer(
    rank: Annotated[int, Option(min=0, metavar="K", help="This peer's place in --peers.")],
    peers: Annotated[str, Option(metavar="EP0,EP1,...", help="Every rank's address, in order.")],
    state: Annotated[
        Path, Option(metavar="DIR", help="This peer's own folder, for its log and checkpoints.")
    ],
    job: JobFile = None,
    device: OneDevice = Device.CPU,
    bind: Annotated[
        str | None, Option(metavar="EP", help="Listen here, if not at the address in --peers.")
    ] = None,
    timeout: Timeout = 5.0,
    on_loss: Loss = OnLoss.WAIT,
    checkpoint_every: CheckpointEvery = 10.0,
    audit_every: AuditEvery = 1.0,
    recheck: Recheck = 0.0,
    keys: KeysDir = None,
    insecure: Annotated[bool, Option("--insecure", help="Listen beyond loopback without keys.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Log only faults and their repair.")] = False,
    tethered: Annotated[bool, Option("--tethered", hidden=True)] = False,
) -> None:
    """Run one daemon. A fresh one waits for OP_INIT; a restarted one goes on by itself."""
    from mesh.context import Settings
    from mesh.peers.addresses import split_endpoints
    from mesh.peers.daemon import Options, run_daemon

    endpoints = split_endpoints(peers)
    if rank >= len(endpoints):
        raise BadValue(f"--rank is {rank}, but --peers lists ranks 0 to {len(endpoints) - 1}")
    settings = Settings(
        rank,
        len(endpoints),
        _within(timeout, 0.02, 86400, "--timeout"),
        on_loss is OnLoss.COVER,
        _within(checkpoint_every, 0, 1e9, "--checkpoint-every"),
        _within(audit_every, 0, 3600, "--audit-every"),
        _within(recheck, 0, 1, "--recheck"),
    )
    _configure_log(f"%(asctime)s rank {rank}: %(message)s", logging.WARNING if quiet else logging.INFO)
    run_daemon(Options(settings, endpoints, state, job, device.value, bind, keys, insecure, tethered))


@app.command(epilog="Example: mesh init --to tcp://127.0.0.1:7700 --steps 100000")
def init(
    to: To,
    steps: Steps = None,
    shards: Shards = None,
    paused: Annotated[bool, Option("--paused", help="Wait for `mesh task` or `mesh resume`.")] = False,
    first_step: Annotated[
        int, Option(min=0, max=MAX_STEP, metavar="N", help="Number the steps from here.")
    ] = 0,
    keys: KeysDir = None,
) -> None:
    """OP_INIT: begin a new run on every member."""
    Client(to, keys=keys).init(steps=steps, shards=shards, paused=paused, first_step=first_step)
    print(f"the run {'is paused' if paused else 'begins'} at step {first_step}")


@app.command(epilog="Example: mesh set-lr 0.001 --to tcp://127.0.0.1:7700", context_settings=_NUMBERS)
def set_lr(
    rate: Annotated[float, Argument(help="Finite, and not negative.")],
    to: To,
    at_step: Annotated[
        int | None, Option(min=0, max=MAX_STEP, metavar="N", help="Default: as soon as all can.")
    ] = None,
    keys: KeysDir = None,
    as_json: Json = False,
) -> None:
    """OP_SET_LR: change the rate at one step on every member."""
    step = Client(to, keys=keys).set_lr(rate, at_step=at_step)
    print(json.dumps({"step": step}) if as_json else f"the rate is {rate:g} from step {step}")


@app.command(epilog="Example: mesh task --to tcp://127.0.0.1:7700")
def task(to: To, keys: KeysDir = None) -> None:
    """OP_TASK: run 64 steps of a paused run, and print how many were done."""
    client = Client(to, keys=keys)
    print(client.task())
    if (now := client.status(digest=False))["pending"]:
        raise MeshError(
            f"round {now['round']} timed out awaiting ranks {now['waiting_on']}; the next task resumes it"
        )


@app.command(epilog="Example: mesh op 3 0x3a83126f --to tcp://127.0.0.1:7700")
def op(
    code: Annotated[int, Argument(help="0 is OP_TASK, 1 is OP_INIT and 3 is OP_SET_LR.")],
    to: To,
    argument: Annotated[int, Argument(parser=lambda text: int(str(text), 0), metavar="[ARGUMENT]")] = 0,
    keys: KeysDir = None,
) -> None:
    """Send an op by its code, and print its result."""
    result = Client(to, keys=keys).op(code, argument)
    print(result)
    if result == UNKNOWN_OP_RESULT:
        raise MeshError(f"unknown op {code}; the ops are 0 (OP_TASK), 1 (OP_INIT) and 3 (OP_SET_LR)")


@app.command(epilog="Example: mesh pause --to tcp://127.0.0.1:7700")
def pause(to: To, keys: KeysDir = None) -> None:
    """Pause every member at one step."""
    print(f"paused at step {Client(to, keys=keys).pause()}")


@app.command(epilog="Example: mesh resume --to tcp://127.0.0.1:7700")
def resume(
    to: To,
    until: Annotated[
        int | None, Option(min=0, max=MAX_STEP, metavar="N", help="Pause again at this step.")
    ] = None,
    keys: KeysDir = None,
) -> None:
    """Let a paused run go on."""
    Client(to, keys=keys).resume(until=until)
    print("resumed")


@app.command(epilog="Example: mesh stop --to tcp://127.0.0.1:7700")
def stop(to: To, keys: KeysDir = None) -> None:
    """Have every daemon of the group checkpoint and exit."""
    Client(to, keys=keys).stop()
    print("stopping")


@app.command(epilog="Example: mesh status --to tcp://127.0.0.1:7700 --json")
def status(to: To, keys: KeysDir = None, as_json: Json = False) -> None:
    """Print one peer's state."""
    fields = Client(to, keys=keys).status()
    _print(fields if as_json else {key: value for key, value in fields.items() if key != "audits"}, as_json)


@app.command(epilog="Example: mesh dump --to tcp://127.0.0.1:7700 --out view.bin")
def dump(
    to: To, out: Annotated[Path, Option(metavar="FILE", help="Where to write it.")], keys: KeysDir = None
) -> None:
    """Save one peer's 4096-byte view page."""
    out.write_bytes(Client(to, keys=keys).dump())


@app.command(epilog="Example: mesh export --to tcp://127.0.0.1:7700 --out runs/model")
def export(
    to: To, out: Annotated[Path, Option(metavar="DIR", help="A new folder.")], keys: KeysDir = None
) -> None:
    """Save a live peer's model, in the form that `mesh predict` and PyTorch read."""
    if (out / "weights.safetensors").exists():
        raise BadValue(f"{out} already holds a model; choose another --out")
    Client(to, keys=keys).export(out)


@app.command(epilog="Example: mesh evaluate --to tcp://127.0.0.1:7700")
def evaluate(to: To, keys: KeysDir = None, as_json: Json = False) -> None:
    """Print a live peer's loss and accuracy on the job's test set."""
    figures = Client(to, keys=keys).evaluate()
    if not figures:
        raise BadValue("the job has no test set: data.test names one")
    _print(figures, as_json)


@app.command(epilog="Example: mesh monitor tcp://127.0.0.1:7700")
def monitor(
    endpoints: Annotated[list[str], Argument(metavar="EP...", help="Peers. One stands for its whole group.")],
    once: Annotated[bool, Option("--once", help="Print one screen, and exit.")] = False,
    keys: KeysDir = None,
) -> None:
    """Watch a group. Ctrl-C leaves."""
    from mesh.peers.addresses import split_endpoints
    from mesh.peers.monitor import monitor as watch

    watch([endpoint for text in endpoints for endpoint in split_endpoints(text)], keys, once)


@app.command(epilog="Example: mesh predict runs/spirals examples/spirals_test.csv")
def predict(
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[DIR] INPUT", help="A run's --out, unless --to is given; and examples."),
    ] = None,
    to: Annotated[str | None, Option(metavar="EP", help="Ask a live peer.")] = None,
    device: OneDevice = Device.CPU,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the raw outputs to this .npy file.")
    ] = None,
    keys: KeysDir = None,
    as_json: Json = False,
) -> None:
    """Print a line for each example: its class, or its outputs. The cubic needs no INPUT."""
    import numpy as np

    from mesh.peers.predict import predict_finished, predict_live, print_predictions

    given = paths or []
    if to and len(given) <= 1:
        outputs, features = predict_live(Client(to, keys=keys), next(iter(given), None))
    elif not to and 1 <= len(given) <= 2:
        outputs, features = predict_finished(given[0], next(iter(given[1:]), None), device.value)
    else:
        raise BadValue("use `mesh predict DIR INPUT`, or `mesh predict --to EP INPUT`")
    if out:
        np.save(out, outputs)
    else:
        print_predictions(outputs, features, as_json)


@app.command(epilog="Example: mesh evict 2 --to tcp://127.0.0.1:7700")
def evict(
    ranks: Annotated[list[int], Argument(metavar="RANK...", help="Every member that is gone.")],
    to: To,
    keys: KeysDir = None,
) -> None:
    """Remove members for good, so that ops commit without them."""
    Client(to, keys=keys).evict(*ranks)
    print(f"evicted rank {', '.join(map(str, ranks))}")


@app.command(epilog="Example: mesh keygen keys")
def keygen(folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.")]) -> None:
    """Write keys for peers, operators and monitors."""
    from mesh.peers.keys import generate

    generate(folder)
    print(printable(f"wrote the peer, operator and monitor keys to {folder}"))


@app.command(epilog="Example: mesh verify runs/spirals")
def verify(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's --out, or a peer's --state.")],
    device: OneDevice = Device.CPU,
    job: Annotated[Path | None, Option(metavar="FILE", help="The job file, if its data has moved.")] = None,
    as_json: Json = False,
) -> None:
    """Replay a run from its first step, and confirm its digests."""
    from mesh.peers.verify import verify as replay

    result = replay(folder, job, device.value)
    sentence = "{confirmed} recorded digests confirmed on {device}; step {step} has {digest}"
    print(json.dumps(result) if as_json else sentence.format(**result))


def _within(value: float, low: float, high: float, option: str) -> float:
    kind: Any = Annotated[float, Range(low, high)]
    return float(parse(kind, value, option))


def _print(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields))
        return
    width = max(map(len, fields))
    for key, value in fields.items():
        if isinstance(value, dict):
            value = ", ".join(f"{name} {item}" for name, item in value.items())
        elif isinstance(value, list):
            value = ", ".join(map(str, value))
        elif isinstance(value, float):
            value = f"{value:.7g}"
        if value not in (None, ""):
            print(printable(f"{key:<{width}}  {value}"))


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _configure_log(layout: str, level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(layout, "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("mesh")
    log.handlers, log.propagate = [handler], False
    log.setLevel(level)


def main() -> None:
    # Nothing here calls BLAS, and starting its threads takes time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="mesh")
    except (MeshError, DeviceError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except MemoryError as error:
        sys.exit(f"error: out of memory: {error}")


if __name__ == "__main__":
    main()
