"""`mesh peer`: run one daemon."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mesh.errors import BadValue
from mesh.peers import logs
from mesh.peers.cli.options import (
    AuditEvery,
    Balance,
    CheckpointEvery,
    KeysDir,
    Linked,
    LinkKind,
    LogFormat,
    Logs,
    Loss,
    OnLoss,
    Recheck,
    ScriptArguments,
    Timeout,
    app,
    within,
)
from mesh.peers.net.addresses import (
    check_endpoint,
    expand_wildcard,
    is_dialable,
    split_endpoints,
    split_host_port,
)

if TYPE_CHECKING:
    from mesh.views.spec.workload import Workload


@app.command(
    epilog="Example: mesh peer --rank 0 --peers tcp://127.0.0.1:7700,tcp://127.0.0.1:7701 --state runs/0",
    context_settings={"auto_envvar_prefix": "MESH"},
)
def peer(
    state: Annotated[
        Path, Option(metavar="DIR", help="This peer's own folder, for its log and checkpoints.")
    ],
    job: Annotated[
        Path | None,
        Argument(envvar="MESH_JOB", help="A job file, or a script. Without one, the program is the cubic."),
    ] = None,
    given: ScriptArguments = None,
    rank: Annotated[int | None, Option(min=0, metavar="K", help="This peer's place in --peers.")] = None,
    peers: Annotated[
        str | None, Option(metavar="EP0,EP1,...", help="The addresses of the group's first peers, in order.")
    ] = None,
    join: Annotated[
        str | None, Option(metavar="EP", help="In place of those two: any member of a running group.")
    ] = None,
    address: Annotated[
        str | None, Option(metavar="EP", help="Where the others reach this peer, if it joins or has moved.")
    ] = None,
    device: Annotated[
        str | None,
        Option(metavar="D", help="cpu, cuda, cuda:N or auto. Default: cpu; for a script, auto."),
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, max=256, metavar="N", help="For a CPU peer. Default: 1.")
    ] = None,
    link: Linked = LinkKind.ZMQ,
    bind: Annotated[
        str | None, Option(metavar="EP", help="Listen here, if not at the peer's own address.")
    ] = None,
    timeout: Timeout = 5.0,
    on_loss: Loss = OnLoss.WAIT,
    checkpoint_every: CheckpointEvery = 10.0,
    audit_every: AuditEvery = 1.0,
    recheck: Recheck = 0.0,
    balance: Balance = True,
    keys: KeysDir = None,
    insecure: Annotated[bool, Option("--insecure", help="Listen beyond loopback without keys.")] = False,
    metrics: Annotated[str | None, Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")] = None,
    log_format: Logs = LogFormat.TEXT,
    quiet: Annotated[bool, Option("--quiet", help="Log only faults and their repair.")] = False,
    tethered: Annotated[bool, Option("--tethered", hidden=True)] = False,
    job_from_input: Annotated[bool, Option("--job-from-input", hidden=True)] = False,
    scratch: Annotated[str | None, Option(hidden=True)] = None,
    run_out: Annotated[str | None, Option(hidden=True)] = None,
    run_shards: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Run one daemon. A fresh one waits for OP_INIT; a restarted one goes on by itself."""
    from mesh.core import Settings
    from mesh.peers.launch.cards import take_card
    from mesh.peers.launch.script import Orders, PeerOrders, Script, become, is_script, script_arguments
    from mesh.peers.node.daemon import run_daemon
    from mesh.peers.node.peer import PeerOptions

    logs.configure(log_format is LogFormat.JSON, rank, quiet, describes_data=tethered or not quiet)
    place, endpoints = _place(rank, peers, join, address)
    settings = Settings(
        place,
        len(endpoints),
        within(timeout, 0.02, 86400, "--timeout"),
        on_loss is OnLoss.COVER,
        within(checkpoint_every, 0, 1e9, "--checkpoint-every"),
        within(audit_every, 0, 3600, "--audit-every"),
        within(recheck, 0, 1, "--recheck"),
        link is LinkKind.SHM,
        link is LinkKind.NCCL,
        balances=balance,
        address=address or "",
        has_moved=bool(address),
    )
    kind = take_card(device or ("auto" if is_script(job) else "cpu"))
    own = address or endpoints[place]
    bind, metrics = (text and expand_wildcard(text, own) for text in (bind, metrics))
    served = split_host_port(metrics, "--metrics") if metrics else None
    arguments = script_arguments(job, given)
    if job and is_script(job):
        paths = str(state.absolute()), bind, str(keys.absolute()) if keys else None
        orders = PeerOrders(
            settings,
            tuple(endpoints),
            *paths,
            insecure,
            metrics,
            log_format is LogFormat.JSON,
            quiet,
            scratch,
            run_out,
            join,
        )
        become(Script(str(job.absolute()), arguments), Orders(kind, threads, orders))
    text = bytes.fromhex(sys.stdin.readline()) if job_from_input else None
    job_folder = str(job.absolute().parent) if job else ""

    def load() -> "Workload":
        from mesh.views.programs import load_program

        return load_program(job, kind, threads or 1, text, run_shards)

    options = PeerOptions(settings, endpoints, state, bind, keys, insecure, served, job_folder, join=join)
    run_daemon(options, load, tethered)


def _place(
    rank: int | None, peers: str | None, join: str | None, address: str | None
) -> tuple[int, list[str]]:
    """The rank and every rank's address. Until the group answers, a newcomer counts as the second of two."""
    if address is not None and not is_dialable(check_endpoint(address)):
        raise BadValue(f"the others cannot dial --address {address}; to listen there, give it as --bind")
    if join is not None:
        if rank is not None or peers is not None:
            raise BadValue(
                "with --join, the group gives the rank and the peers; leave out --rank and --peers"
            )
        if address is None:
            raise BadValue("--join needs --address, at which the others are to reach this peer")
        if check_endpoint(join) == address:
            raise BadValue("--join must name another peer than this one")
        return 1, [join, address]
    if rank is None or peers is None:
        raise BadValue("give --rank and --peers to begin a group, or --join and --address to enter one")
    if rank >= len(endpoints := split_endpoints(peers)):
        raise BadValue(f"--rank is {rank}, but --peers lists ranks 0 to {len(endpoints) - 1}")
    if address in endpoints[:rank] + endpoints[rank + 1 :]:
        raise BadValue(f"--peers gives {address} to another rank")
    return rank, endpoints
