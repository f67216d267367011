"""Commands that start daemons, and what they need first."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mesh.errors import BadValue, MeshError
from mesh.limits import MAX_PEERS
from mesh.peers import logs
from mesh.peers.cli.options import (
    AuditEvery,
    CheckpointEvery,
    Device,
    JobFile,
    Json,
    KeysDir,
    Linked,
    LinkKind,
    LogFormat,
    Logs,
    Loss,
    OnLoss,
    Recheck,
    ScriptArguments,
    Shards,
    Steps,
    Timeout,
    app,
    within,
)
from mesh.peers.cli.output import print_fields
from mesh.peers.net.addresses import split_endpoints, split_host_port
from mesh.peers.text import printable

if TYPE_CHECKING:
    from mesh.views.spec.workload import Workload


@app.command(epilog="Example: mesh run examples/spirals.toml --peers 3 --out runs/spirals")
def run(
    job: JobFile = None,
    given: ScriptArguments = None,
    peers: Annotated[int | None, Option(min=1, max=MAX_PEERS, metavar="N", help="Default: 2.")] = None,
    steps: Steps = None,
    shards: Shards = None,
    device: Annotated[
        str | None,
        Option(
            metavar="D[,D...]",
            help="cpu, cuda or auto; or one for each peer. Default: cpu; for a script, auto.",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        Option(
            min=1,
            max=256,
            metavar="N",
            help="For each CPU peer. Default: its share of the cores; for PyTorch, 1.",
        ),
    ] = None,
    link: Linked = LinkKind.ZMQ,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a key of the job file.")
    ] = None,
    tensorboard: Annotated[
        Path | None, Option(metavar="DIR", help="Write the losses and validations here, for TensorBoard.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the results here, or resume the run there.")
    ] = None,
    port: Annotated[
        int | None,
        Option(min=1, max=65535 - MAX_PEERS, metavar="N", help="Use TCP from this port on."),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Place the daemons on this Ray cluster: HOST:PORT, or auto."),
    ] = None,
    metrics: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve Prometheus metrics; rank K on PORT + K.")
    ] = None,
    restarts: Annotated[int, Option(min=0, metavar="N", help="How often one peer may crash.")] = 3,
    timeout: Timeout = 5.0,
    on_loss: Loss = OnLoss.WAIT,
    checkpoint_every: CheckpointEvery = 10.0,
    audit_every: AuditEvery = 1.0,
    recheck: Recheck = 0.0,
    log_format: Logs = LogFormat.TEXT,
    as_json: Json = False,
) -> None:
    """Start daemons, train to the end, and stop them."""
    from mesh.peers.launch.child import ScriptRun
    from mesh.peers.launch.run import RunOptions, devices_for, run_job
    from mesh.peers.launch.script import is_script, script_arguments

    logs.configure(log_format is LogFormat.JSON)
    if ray and link is LinkKind.SHM:
        raise BadValue("--link shm needs all peers on one host, which --ray does not promise")
    passed = {"timeout": timeout, "on-loss": on_loss, "checkpoint-every": checkpoint_every}
    passed |= {"audit-every": audit_every, "recheck": recheck, "link": link}
    first = split_host_port(metrics, "--metrics")[1] if metrics else 0

    def arguments(rank: int) -> list[str]:
        own = {"metrics": f"{metrics.rpartition(':')[0]}:{first + rank}"} if metrics else {}
        return [f"--{name}={value}" for name, value in (passed | own).items()]

    # With --json, standard output has the result alone.
    script = ScriptRun(script_arguments(job, given), 2 if as_json else 1)
    device = device or ("auto" if is_script(job) else "cpu")
    devices, shows_bar = devices_for(device, peers), log_format is LogFormat.TEXT
    options = RunOptions(job, devices, threads, steps, shards, out, port, restarts, ray, arguments, shows_bar)
    options = replace(options, covers=on_loss is OnLoss.COVER, timeout_s=timeout)
    options = replace(options, settings=settings or (), tensorboard=tensorboard)
    result = run_job(replace(options, script=script) if is_script(job) else options)
    if not as_json:
        result["peers"] = ", ".join(status["device"] for status in result["peers"])
        result["steps_per_s"] = round(result["steps_per_s"], 1)
    print_fields(result, as_json)


@app.command(
    epilog="Example: mesh peer --rank 0 --peers tcp://127.0.0.1:7700,tcp://127.0.0.1:7701 --state runs/0",
    context_settings={"auto_envvar_prefix": "MESH"},
)
def peer(
    rank: Annotated[int, Option(min=0, metavar="K", help="This peer's place in --peers.")],
    peers: Annotated[str, Option(metavar="EP0,EP1,...", help="Every rank's address, in order.")],
    state: Annotated[
        Path, Option(metavar="DIR", help="This peer's own folder, for its log and checkpoints.")
    ],
    job: Annotated[
        Path | None,
        Argument(envvar="MESH_JOB", help="A job file, or a script. Without one, the program is the cubic."),
    ] = None,
    given: ScriptArguments = None,
    device: Annotated[
        Device | None,
        Option(
            case_sensitive=False, help="auto takes a GPU if one is usable. Default: cpu; for a script, auto."
        ),
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, max=256, metavar="N", help="For a CPU peer. Default: 1.")
    ] = None,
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
    from mesh.peers.launch.script import Orders, PeerOrders, Script, become, is_script, script_arguments
    from mesh.peers.node.daemon import run_daemon
    from mesh.peers.node.peer import PeerOptions

    logs.configure(log_format is LogFormat.JSON, rank, quiet, describes_data=tethered or not quiet)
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
        )
        become(Script(str(job.absolute()), arguments), Orders(device or Device.AUTO, threads, orders))
    text = bytes.fromhex(sys.stdin.readline()) if job_from_input else None
    job_folder = str(job.absolute().parent) if job else ""

    def load() -> "Workload":
        from mesh.views.programs import load_program

        return load_program(job, (device or Device.CPU).value, threads or 1, text, run_shards)

    options = PeerOptions(settings, endpoints, state, bind, keys, insecure, served, job_folder)
    run_daemon(options, load, tethered)


@app.command(epilog="Example: mesh selftest")
def selftest() -> None:
    """Train small jobs on 1, 2 and 3 peers, on each device and through a kill, and compare the digests."""
    from mesh.peers.cli.selftest import REFERENCES, trials

    print(f"{'peers':<14} {'fault':<8} digest", flush=True)
    verdicts, shown = [], ""
    for model, devices, killed, digest in trials():
        if model != shown:
            print(f"{f'reference for {(shown := model)}':<23} {REFERENCES[model]}")
        verdicts.append(digest == REFERENCES[model])
        row = f"{','.join(devices):<14} {'kill -9' if killed else 'none':<8} {digest}"
        print(row, "same" if verdicts[-1] else "DIFFERS", flush=True)
    if not all(verdicts):
        raise MeshError(f"{verdicts.count(False)} of {len(verdicts)} runs differ from the reference")
    print(f"all {len(verdicts)} runs gave the same bits")


@app.command(epilog="Example: mesh keygen keys")
def keygen(folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.")]) -> None:
    """Write keys for peers, operators and monitors."""
    from mesh.peers.net.keys import generate

    generate(folder)
    print(printable(f"wrote the peer, operator and monitor keys to {folder}"))
