"""`mesh run`: train a job to its end on daemons of this host."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mesh.errors import BadValue, MeshError, Unreachable
from mesh.peers.client import Client
from mesh.peers.launcher import Launcher
from mesh.peers.outdir import OutDir
from mesh.peers.progress import TrainingBar
from mesh.views.job import read_job

T = TypeVar("T")
Status = dict[str, Any]

_FIRST_POLL_S, _LAST_POLL_S = 0.02, 0.2
_CLIENT_TIMEOUT_S = 1.0
# A small or medium model gains little from more.
_MOST_THREADS = 8


@dataclass(frozen=True)
class RunOptions:
    job: Path | None
    #: One for each peer.
    devices: Sequence[str]
    #: For each CPU peer; None for its share of the cores.
    threads: int | None
    steps: int | None
    shards: int | None
    out: Path | None
    #: The first of consecutive loopback ports, in place of private ipc sockets.
    port: int | None
    restarts: int
    #: More arguments for each `mesh peer`.
    peer_arguments: Sequence[str]


class Stopped(MeshError):
    """The run was ended from outside before its last step."""


def run_job(options: RunOptions) -> dict[str, Any]:
    """Return what `mesh run --json` prints."""
    job = read_job(options.job) if options.job else None
    steps = job.steps if job and options.steps is None else options.steps
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    with ExitStack() as stack:
        # Short, because a socket's path is limited to about 100 bytes.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mesh-", dir="/tmp")))
        out = OutDir(options.out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mesh-"))))
        stack.callback(out.close)
        bar = stack.enter_context(TrainingBar())
        launcher = Launcher(bar.say, options.restarts)
        stack.callback(launcher.close)
        run = _Run(options, scratch, out, launcher, bar)
        run.start(steps)
        statuses = run.train()
        results = run.retry(Client.evaluate)
        if options.out:
            run.retry(lambda client: client.export(out.path))
    busiest = max(statuses, key=lambda status: status["counters"]["steps"])
    rate = busiest["counters"]["steps"] / busiest["training_s"] if busiest["training_s"] else 0.0
    summary = {key: statuses[0][key] for key in ("step", "loss", "digest", "shards")}
    restarts = sum(child.restarts for child in launcher.children)
    return summary | {"steps_per_s": rate, **results, "restarts": restarts, "peers": statuses}


class _Run:
    def __init__(
        self, options: RunOptions, scratch: Path, out: OutDir, launcher: Launcher, bar: TrainingBar
    ) -> None:
        self._options, self._out, self._launcher, self._bar = options, out, launcher, bar
        ranks = range(len(options.devices))
        self._endpoints = [
            f"tcp://127.0.0.1:{options.port + rank}" if options.port else f"ipc://{scratch}/{rank}"
            for rank in ranks
        ]
        self._clients = [Client(endpoint, timeout=_CLIENT_TIMEOUT_S) for endpoint in self._endpoints]
        self._started = False

    def start(self, steps: int | None) -> None:
        options, out = self._options, self._out
        first_step = out.seed(len(options.devices), steps, options.shards) if out.history else 0
        threads, cores = share_cores(options.devices, options.threads)
        for rank, device in enumerate(options.devices):
            job = [str(options.job.absolute())] if options.job else []
            where = f"--rank={rank}", f"--peers={','.join(self._endpoints)}", f"--state={out.state(rank)}"
            computing = f"--device={device}", f"--threads={threads}"
            self._launcher.add([*job, *where, *computing, *options.peer_arguments], cores[rank])
        for rank, child in enumerate(self._launcher.children):
            # The pid tells our daemon from a stranger that already had the port.
            while (status := self._status(rank))["state"] == "starting" or status["pid"] != child.process.pid:
                time.sleep(_FIRST_POLL_S)
        out.accept()
        self._started = True
        if out.history:
            self._bar.say(f"resuming {out.path} from step {first_step}")
        else:
            Client(self._endpoints[0]).init(steps=steps, shards=options.shards)
        self._bar.hint(f"watch with: mesh monitor {self._endpoints[0]}")

    def train(self) -> list[Status]:
        """Wait until every peer has finished with one digest."""
        pause_s = _FIRST_POLL_S
        while True:
            status = self._status(0)
            if status["state"] != "starting":
                self._bar.show(status)
            if status["state"] in ("finished", "halted") or status["err"]:
                statuses = [self._status(rank, digest=True) for rank in range(len(self._clients))]
                if halted := next((s for s in statuses if s["state"] == "halted"), None):
                    raise MeshError("; ".join(halted["trouble"]))
                if all(s["state"] == "finished" and s["digest"] == statuses[0]["digest"] for s in statuses):
                    return statuses
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.1, _LAST_POLL_S)

    def retry(self, call: Callable[[Client], T], rank: int = 0) -> T:
        """Call a daemon, through its crashes and restarts."""
        while True:
            self._launcher.check(restart=self._started)
            if self._launcher.was_stopped:
                kept = f"; the same command resumes it from {self._out.path}" if self._options.out else ""
                raise Stopped(f"the run was stopped before its end{kept}")
            try:
                return call(self._clients[rank])
            except Unreachable:
                continue

    def _status(self, rank: int, digest: bool = False) -> Status:
        return self.retry(lambda client: client.status(digest=digest), rank)


def share_cores(devices: Sequence[str], threads: int | None) -> tuple[int, list[list[int]]]:
    """The threads of a CPU peer, and the cores to which each peer is bound.

    Peers are bound only if they fill the host exactly. Then each one's ZeroMQ thread, which would otherwise
    stall whichever peer it landed on, takes its time from its own.
    """
    cores, gpus = sorted(os.sched_getaffinity(0)), list(devices).count("cuda")
    threads = threads or min(max(1, (len(cores) - gpus) // max(1, len(devices) - gpus)), _MOST_THREADS)
    is_full = set(devices) == {"cpu"} and threads * len(devices) == len(cores)
    return threads, [cores[rank * threads :][:threads] if is_full else [] for rank in range(len(devices))]


def devices_for(text: str, peers: int | None) -> list[str]:
    """One device for each peer, from a list of one or of as many."""
    devices = [name.strip().lower() for name in text.split(",")]
    if unknown := next((repr(name) for name in devices if name not in ("cpu", "cuda", "auto")), None):
        raise BadValue(f"--device cannot be {unknown}; expected cpu, cuda or auto")
    if len(devices) == 1:
        return devices * (peers or 2)
    if peers not in (None, len(devices)):
        raise BadValue(f"--device lists {len(devices)} devices, but --peers is {peers}")
    return devices
