"""Commands for a live group."""

import json
import logging
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mesh.errors import MeshError
from mesh.limits import MAX_STEP
from mesh.ops import UNKNOWN_OP_RESULT
from mesh.peers.cli.options import (
    NUMBERS,
    Json,
    KeysDir,
    Shards,
    Steps,
    To,
    app,
)
from mesh.peers.cli.output import print_fields
from mesh.peers.client import Client

# Longer than a client waits for a peer that does not answer.
_NOTICE_S = 10.0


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
    client = Client(to, keys=keys)
    client.init(steps=steps, shards=shards, paused=paused, first_step=first_step)
    if caution := client.status(digest=False).get("caution"):
        logging.getLogger("mesh").warning("%s", caution)
    print(f"the run {'is paused' if paused else 'begins'} at step {first_step}")


@app.command(epilog="Example: mesh set-lr 0.001 --to tcp://127.0.0.1:7700", context_settings=NUMBERS)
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


@app.command(epilog="Example: mesh evict 2 --to tcp://127.0.0.1:7700")
def evict(
    ranks: Annotated[list[int], Argument(metavar="RANK...", help="Every member that is gone.")],
    to: To,
    keys: KeysDir = None,
) -> None:
    """Remove members for good, so that ops commit without them."""
    Client(to, keys=keys).evict(*ranks)
    print(f"evicted rank {', '.join(map(str, ranks))}")


@app.command(epilog="Example: mesh leave --to tcp://127.0.0.1:7702")
def leave(to: To, keys: KeysDir = None) -> None:
    """Have that peer hand its shards over, stop being a member, and exit."""
    words = "the peer still hands its shards over; that takes a few steps, and a newcomer's copy of the state"
    notice = threading.Timer(_NOTICE_S, logging.getLogger("mesh").warning, [words])
    notice.start()
    try:
        print(f"rank {Client(to, keys=keys).leave()} has left")
    finally:
        notice.cancel()


@app.command(epilog="Example: mesh status --to tcp://127.0.0.1:7700 --json")
def status(
    to: To,
    parameters: Annotated[bool, Option("--parameters", help="Add each parameter's statistics.")] = False,
    keys: KeysDir = None,
    as_json: Json = False,
) -> None:
    """Print one peer's state."""
    client = Client(to, keys=keys)
    fields = client.status()
    if parameters:
        fields |= {"parameters": client.statistics()} if as_json else client.statistics()
    print_fields(
        fields if as_json else {key: value for key, value in fields.items() if key != "audits"}, as_json
    )


@app.command(epilog="Example: mesh dump --to tcp://127.0.0.1:7700 --out view.bin")
def dump(
    to: To, out: Annotated[Path, Option(metavar="FILE", help="Where to write it.")], keys: KeysDir = None
) -> None:
    """Save one peer's 4096-byte view page."""
    out.write_bytes(Client(to, keys=keys).dump())


@app.command(epilog="Example: mesh monitor tcp://127.0.0.1:7700")
def monitor(
    endpoints: Annotated[list[str], Argument(metavar="EP...", help="Peers. One stands for its whole group.")],
    once: Annotated[bool, Option("--once", help="Print one screen, and exit.")] = False,
    keys: KeysDir = None,
) -> None:
    """Watch a group. Ctrl-C leaves."""
    from mesh.peers.cli.monitor import monitor as watch
    from mesh.peers.net.addresses import split_endpoints

    watch([endpoint for text in endpoints for endpoint in split_endpoints(text)], keys, once)
