"""`mesh run`: start daemons, train a job to its end, and keep the results."""

import importlib.util
import logging
import math
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from mesh.errors import BadValue, MeshError, Unreachable
from mesh.peers.client import Client
from mesh.peers.launcher import Launch, Launcher, LocalLauncher
from mesh.peers.outdir import OutDir
from mesh.peers.progress import TrainingBar
from mesh.views.job import read_job

T = TypeVar("T")
Status = dict[str, Any]

_log = logging.getLogger("mesh")
_FIRST_POLL_S, _LAST_POLL_S = 0.02, 0.2
_CLIENT_TIMEOUT_S = 1.0
_SILENCE_WARNING_S = 20.0


@dataclass(frozen=True)
class RunOptions:
    job: Path | None
    #: One for each peer.
    devices: Sequence[str]
    #: For each CPU peer; None for the launcher's choice.
    threads: int | None = None
    steps: int | None = None
    shards: int | None = None
    out: Path | None = None
    #: The first of consecutive TCP ports.
    port: int | None = None
    restarts: int = 3
    #: The address of a Ray cluster, if the daemons are to run there.
    ray: str | None = None
    #: More arguments for a rank's `mesh peer`.
    peer_arguments: Callable[[int], Sequence[str]] = lambda _rank: ()
    shows_bar: bool = True


def run_job(options: RunOptions) -> dict[str, Any]:
    """Return what `mesh run --json` prints."""
    with open_run(options) as run:
        run.begin()
        if options.job and not options.out:
            _log.info("without --out, the weights will not be kept")
        _log.info("watch with: %s", run.monitor_command)
        statuses = run.finish()
        if out := options.out:
            run.call(lambda client: client.export(out), is_bulky=True)
        results = run.call(Client.evaluate)
    busiest = max(statuses, key=lambda status: status["counters"]["steps"])
    rate = busiest["counters"]["steps"] / busiest["training_s"] if busiest["training_s"] else 0.0
    summary = {key: statuses[0][key] for key in ("step", "loss", "digest", "shards")}
    return summary | {"steps_per_s": rate, **results, "restarts": run.restarts, "peers": statuses}


@contextmanager
def open_run(options: RunOptions) -> Iterator["Run"]:
    job = read_job(options.job) if options.job else None
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    with ExitStack() as stack:
        # Short, because a socket's path is limited to about 100 bytes.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mesh-", dir="/tmp")))
        out = OutDir(options.out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mesh-"))))
        stack.callback(out.close, publish=options.out is not None)
        bar = stack.enter_context(TrainingBar(options.shows_bar))
        ranks, job_argument = (
            range(len(options.devices)),
            [str(options.job.absolute())] if options.job else [],
        )
        launch = Launch(
            options.devices,
            # PyTorch's bits depend on its threads, which must so not depend on the number of peers.
            options.threads or (1 if job and job.model.torch else None),
            [[*job_argument, *options.peer_arguments(rank)] for rank in ranks],
            [out.state(rank) for rank in ranks],
            options.port,
            options.restarts,
            scratch,
        )
        launcher = _launcher(launch, options.ray)
        stack.callback(launcher.close)
        yield Run(options, job.steps if job and options.steps is None else options.steps, out, launcher, bar)


def _launcher(launch: Launch, ray_address: str | None) -> Launcher:
    if ray_address is None:
        return LocalLauncher(launch)
    if importlib.util.find_spec("ray") is None:
        raise BadValue("--ray needs Ray: install the [ray] extra of lockstep-mesh")
    from mesh.peers.ray_launcher import RayLauncher

    return RayLauncher(launch, ray_address)


class Run:
    def __init__(
        self, options: RunOptions, steps: int | None, out: OutDir, launcher: Launcher, bar: TrainingBar
    ) -> None:
        self._options, self._steps, self._out, self._launcher, self._bar = options, steps, out, launcher, bar
        self._started = False

    @property
    def restarts(self) -> int:
        return sum(self._launcher.restarts)

    @property
    def monitor_command(self) -> str:
        keys = ["--keys", str(self._launcher.keys)] if self._launcher.keys else []
        return shlex.join(["mesh", "monitor", *keys, self._launcher.endpoints[0]])

    def begin(self, paused: bool = False) -> None:
        """Start the daemons, and the run that they are to train or to resume."""
        options, out, launcher = self._options, self._out, self._launcher
        first_step = out.seed(len(options.devices), self._steps, options.shards) if out.history else 0
        launcher.start()
        for rank in launcher.ranks:
            self.until(partial(self._is_up, rank), rank)
        out.accept()
        self._started = True
        if out.history:
            _log.info("resuming %s from step %d", out.path, first_step)
        else:
            client = Client(launcher.endpoints[0], keys=launcher.keys)
            client.init(steps=self._steps, shards=options.shards, paused=paused)

    def finish(self) -> list[Status]:
        """Wait until every peer has finished with one digest."""
        pause_s = _FIRST_POLL_S
        while True:
            status = self.status(0)
            if status["state"] != "starting":
                self._bar.show(status)
            if status["state"] in ("finished", "halted", "idle") or status["err"]:
                statuses = [self.status(rank, digest=True) for rank in self._launcher.ranks]
                if halted := next((s for s in statuses if s["state"] == "halted"), None):
                    raise MeshError("; ".join(halted["trouble"]))
                if all(s["state"] == "idle" for s in statuses):
                    raise MeshError(f"every peer has lost its state folder{self._how_to_resume()}")
                if all(s["state"] == "finished" and s["digest"] == statuses[0]["digest"] for s in statuses):
                    return statuses
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.1, _LAST_POLL_S)

    def until(self, condition: Callable[[Status], bool], rank: int = 0) -> Status:
        while not condition(status := self.status(rank)):
            time.sleep(_FIRST_POLL_S)
        return status

    def status(self, rank: int, digest: bool = False) -> Status:
        return self.call(lambda client: client.status(digest=digest), rank)

    def call(self, command: Callable[[Client], T], rank: int = 0, is_bulky: bool = False) -> T:
        """Call a daemon, through its crashes and restarts. A bulky answer gets more time with each try."""
        launcher, timeout_s = self._launcher, _CLIENT_TIMEOUT_S
        warning_s = time.monotonic() + _SILENCE_WARNING_S
        while True:
            launcher.check(restart=self._started)
            if launcher.was_stopped:
                raise MeshError(f"the run was stopped before its end{self._how_to_resume()}")
            try:
                return command(Client(launcher.endpoints[rank], keys=launcher.keys, timeout=timeout_s))
            except Unreachable:
                timeout_s *= 4 if is_bulky else 1
            if time.monotonic() >= warning_s:
                _log.warning("rank %d does not answer; waiting for it", rank)
                warning_s = math.inf

    def _is_up(self, rank: int, status: Status) -> bool:
        """The pid tells our daemon from a stranger that already had the port."""
        return bool(status["state"] != "starting" and status["pid"] == self._launcher.pids[rank])

    def _how_to_resume(self) -> str:
        return f"; the same command resumes it from {self._out.path}" if self._options.out else ""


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
