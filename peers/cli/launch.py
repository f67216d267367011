"""Commands that start a group of daemons, and make its keys."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mesh.errors import BadValue, MeshError
from mesh.limits import MAX_PEERS
from mesh.peers import logs
from mesh.peers.cli.options import (
    AuditEvery,
    Balance,
    CheckpointEvery,
    ClusterKind,
    JobFile,
    Json,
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
from mesh.peers.launch.cards import check_device, devices_for
from mesh.peers.net.addresses import split_host_port
from mesh.peers.text import printable

if TYPE_CHECKING:
    from mesh.peers.launch.cluster.task import Task


@app.command(epilog="Example: mesh run examples/spirals.toml --peers 3 --out runs/spirals")
def run(
    job: JobFile = None,
    given: ScriptArguments = None,
    peers: Annotated[
        int | None, Option(min=1, max=MAX_PEERS, metavar="N", help="Default: 2, or one a task.")
    ] = None,
    steps: Steps = None,
    shards: Shards = None,
    device: Annotated[
        str | None,
        Option(
            metavar="D[,D...]",
            help="cpu, cuda, cuda:N or auto; or one for each peer. Default: cpu; for a script, auto.",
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
    cluster: Annotated[
        ClusterKind | None,
        Option(envvar="MESH_CLUSTER", help="Make a peer of each task that srun or torchrun has started."),
    ] = None,
    interface: Annotated[
        str,
        Option(
            metavar="NAME[,NAME...]",
            envvar="MESH_INTERFACE",
            help="The network interface for --cluster. Default: one on which all tasks reach the first.",
        ),
    ] = "",
    start_timeout: Annotated[
        float,
        Option(metavar="SECONDS", envvar="MESH_START_TIMEOUT", help="How long tasks wait for each other."),
    ] = 300.0,
    metrics: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve Prometheus metrics; rank K on PORT + K.")
    ] = None,
    restarts: Annotated[int, Option(min=0, metavar="N", help="How often one peer may crash.")] = 3,
    timeout: Timeout = 5.0,
    on_loss: Loss = OnLoss.WAIT,
    checkpoint_every: CheckpointEvery = 10.0,
    audit_every: AuditEvery = 1.0,
    recheck: Recheck = 0.0,
    balance: Balance = True,
    log_format: Logs = LogFormat.TEXT,
    as_json: Json = False,
) -> None:
    """Start daemons, train to the end, and stop them."""
    from mesh.peers.launch.child import ScriptRun
    from mesh.peers.launch.cluster.rendezvous import Cluster
    from mesh.peers.launch.cluster.task import find_task
    from mesh.peers.launch.options import RunOptions
    from mesh.peers.launch.run import run_job, work_for_run
    from mesh.peers.launch.script import is_script, script_arguments

    logs.configure(log_format is LogFormat.JSON)
    if ray and link is LinkKind.SHM:
        raise BadValue("--link shm needs all peers on one host, which --ray does not promise")
    task = find_task(cluster) if cluster else None
    if task:
        _check_task(task, peers, out, ray, link)
    elif not cluster:
        _warn_of_other_tasks()
    passed = {"timeout": timeout, "on-loss": on_loss, "checkpoint-every": checkpoint_every}
    passed |= {"audit-every": audit_every, "recheck": recheck, "link": link}
    first = split_host_port(metrics, "--metrics")[1] if metrics else 0

    def arguments(rank: int) -> list[str]:
        own = {"metrics": f"{metrics.rpartition(':')[0]}:{first + rank}"} if metrics else {}
        return [f"--{name}={value}" for name, value in (passed | own).items()] + ["--no-balance"] * (
            not balance
        )

    # With --json, standard output has the result alone.
    script = ScriptRun(script_arguments(job, given), 2 if as_json else 1)
    device = device or ("auto" if is_script(job) else "cpu")
    devices = _task_devices(device, task) if task else devices_for(device, peers)
    shows_bar = log_format is LogFormat.TEXT
    options = RunOptions(job, devices, threads, steps, shards, out, port, restarts, ray, arguments, shows_bar)
    options = replace(options, covers=on_loss is OnLoss.COVER, timeout_s=timeout)
    options = replace(options, settings=settings or (), tensorboard=tensorboard)
    options = replace(options, script=script if is_script(job) else None)
    if task:
        waits = within(start_timeout, 1, 86400, "--start-timeout"), within(timeout, 0.02, 86400, "--timeout")
        options = replace(options, cluster=Cluster(task, interface, *waits, port))
        if task.rank:
            work_for_run(options)
            return
    result = run_job(options)
    if not as_json:
        result["peers"] = ", ".join(status["device"] for status in result["peers"])
        result["steps_per_s"] = round(result["steps_per_s"], 1)
    print_fields(result, as_json)


def _warn_of_other_tasks() -> None:
    from mesh.peers.launch.cluster.task import find_task

    with suppress(BadValue):
        if task := find_task(None):
            logging.getLogger("mesh").warning(
                f"this is task {task.rank} of {task.size} under {task.cluster}, and it trains by itself. "
                f"Pass --cluster {task.cluster} to make one group, or --cluster none if this is meant"
            )


def _check_task(task: "Task", peers: int | None, out: Path | None, ray: str | None, link: LinkKind) -> None:
    if ray:
        raise BadValue("--ray and --cluster both place the peers; choose one")
    if peers not in (None, task.size):
        raise BadValue(
            f"--peers is {peers}, but {task.cluster} has started {task.size} tasks, and each is a peer"
        )
    if not out:
        raise BadValue("--cluster needs --out, a folder that all tasks share")
    if link is LinkKind.SHM and not task.is_on_one_host:
        raise BadValue("--link shm needs all peers on one host, but the tasks are on several")


def _task_devices(text: str, task: "Task") -> list[str]:
    """A list has one for each task, or for each task of this host. Only this task's own is used here."""
    devices = list(map(check_device, text.split(",")))
    places = {task.local_size: task.local_rank, task.size: task.rank, 1: 0}
    if len(devices) not in places:
        raise BadValue(
            f"--device lists {len(devices)} devices, but there are {task.size} tasks, "
            f"and {task.local_size} on this host"
        )
    return [devices[places[len(devices)]]] * task.size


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
