"""Commands that start daemons, and what they need first."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mesh.errors import BadValue
from mesh.limits import MAX_PEERS
from mesh.peers.cli.options import (
    AuditEvery,
    CheckpointEvery,
    Device,
    JobFile,
    Json,
    KeysDir,
    Linked,
    LinkKind,
    Loss,
    OneDevice,
    OnLoss,
    Recheck,
    Shards,
    Steps,
    Timeout,
    app,
    within,
)
from mesh.peers.cli.output import configure_log, print_fields
from mesh.peers.text import printable


@app.command(epilog="Example: mesh run examples/spirals.toml --peers 3 --out runs/spirals")
def run(
    job: JobFile = None,
    peers: Annotated[int | None, Option(min=1, max=MAX_PEERS, metavar="N", help="Default: 2.")] = None,
    steps: Steps = None,
    shards: Shards = None,
    device: Annotated[
        str, Option(metavar="D[,D...]", help="cpu, cuda or auto; or one for each peer.")
    ] = "cpu",
    threads: Annotated[
        int | None,
        Option(min=1, max=256, metavar="N", help="For each CPU peer. Default: its share of the cores."),
    ] = None,
    link: Linked = LinkKind.ZMQ,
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
    passed |= {"audit-every": audit_every, "recheck": recheck, "link": link}
    arguments = [f"--{name}={value}" for name, value in passed.items()]
    result = run_job(
        RunOptions(job, devices_for(device, peers), threads, steps, shards, out, port, restarts, arguments)
    )
    if not as_json:
        result["peers"] = ", ".join(status["device"] for status in result["peers"])
        result["steps_per_s"] = round(result["steps_per_s"], 1)
    print_fields(result, as_json)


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
    threads: Annotated[int, Option(min=1, max=256, metavar="N", help="For a CPU. They change no bits.")] = 1,
    link: Linked = LinkKind.ZMQ,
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
        within(timeout, 0.02, 86400, "--timeout"),
        on_loss is OnLoss.COVER,
        within(checkpoint_every, 0, 1e9, "--checkpoint-every"),
        within(audit_every, 0, 3600, "--audit-every"),
        within(recheck, 0, 1, "--recheck"),
        link is LinkKind.SHM,
    )
    configure_log(f"%(asctime)s rank {rank}: %(message)s", logging.WARNING if quiet else logging.INFO)
    run_daemon(
        Options(settings, endpoints, state, job, device.value, threads, bind, keys, insecure, tethered)
    )


@app.command(epilog="Example: mesh keygen keys")
def keygen(folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.")]) -> None:
    """Write keys for peers, operators and monitors."""
    from mesh.peers.keys import generate

    generate(folder)
    print(printable(f"wrote the peer, operator and monitor keys to {folder}"))
