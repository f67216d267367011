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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from mesh.errors import BadValue, MeshError, Refused, Unreachable
from mesh.limits import UNMEASURED_TIMEOUTS
from mesh.peers.client import Client
from mesh.peers.launch.cluster.coordinator import Coordinator
from mesh.peers.launch.cluster.launcher import ClusterLauncher
from mesh.peers.launch.cluster.supervisor import Supervisor
from mesh.peers.launch.cluster.worker import Worker
from mesh.peers.launch.launcher import Launch, Launcher, LocalLauncher
from mesh.peers.launch.options import RunOptions
from mesh.peers.launch.progress import TrainingBar
from mesh.peers.launch.script import OWN_OUT
from mesh.peers.launch.tensorboard import writing_events
from mesh.peers.store.outdir import OutDir
from mesh.peers.text import validation_line
from mesh.snapshot import StepRange

T = TypeVar("T")
Status = dict[str, Any]

_log = logging.getLogger("mesh")
_FIRST_POLL_S, _LAST_POLL_S = 0.02, 0.2
_CLIENT_TIMEOUT_S = 1.0
_SILENCE_WARNING_S = 20.0


def run_job(options: RunOptions) -> dict[str, Any]:
    """Return what `mesh run --json` prints."""
    try:
        return _run_job(options)
    except MeshError as error:
        if options.out or not str(error).startswith(OWN_OUT):
            raise
        _log.info("%s; starting again with that as --out", error)
        return _run_job(replace(options, out=Path(str(error).removeprefix(OWN_OUT))))


def _run_job(options: RunOptions) -> dict[str, Any]:
    with open_run(options) as run:
        run.begin()
        if options.job and not options.out:
            _log.info("without --out, the weights will not be kept")
        _log.info("watch with: %s", run.monitor_command)
        statuses, results = run.collect()
        if validation := statuses[0].get("validation"):
            _log.info("%s", validation_line(validation))
        run.let_scripts_end([status["rank"] for status in statuses])
    busiest = max(statuses, key=lambda status: status["counters"]["steps"])
    rate = busiest["counters"]["steps"] / busiest["training_s"] if busiest["training_s"] else 0.0
    # The digests are equal, so the peer that can vouch for most speaks for all.
    unaudited = min((s["unaudited"] for s in statuses), key=lambda pair: pair[1] - pair[0] if pair else 0)
    if unaudited and len(options.devices) > 1:
        _log.warning("no second peer has confirmed %s; `mesh verify` checks them", StepRange(*unaudited))
    summary = {key: statuses[0][key] for key in ("step", "loss", "digest", "shards")} | {
        "unaudited": unaudited
    }
    return summary | {"steps_per_s": rate, **results, "restarts": run.restarts, "peers": statuses}


@contextmanager
def open_run(options: RunOptions) -> Iterator["Run"]:
    _exit_on_signals(options)
    with ExitStack() as stack:
        coordinator = None
        if options.cluster:
            assert options.out
            coordinator = stack.enter_context(Coordinator(options.cluster, options.out))
        job, text = options.read_job()
        variables = options.card_variables()
        path = options.out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mesh-")))
        if coordinator:
            scratch, out = coordinator.folder, coordinator.open_out(path)
        else:
            # Short, because a socket's path is limited to about 100 bytes.
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mesh-", dir="/tmp")))
            out = OutDir(path)
        stack.callback(out.close, publish=options.out is not None)
        if options.out:
            stack.push(lambda kind, _error, _trace: _advise(out) if kind else None)
        if options.tensorboard:
            stack.enter_context(writing_events(out.path, options.tensorboard))
        bar = stack.enter_context(TrainingBar(options.shows_bar and not options.script))
        shards = out.history.log.init.shards if out.history else options.shards
        launch = options.launch(job, text, out.state(0).parent, scratch, shards, variables)
        launcher = (
            ClusterLauncher(launch, coordinator, shards) if coordinator else _launcher(launch, options.ray)
        )
        stack.callback(launcher.close)
        steps = job.steps if job and options.steps is None else options.steps
        run = Run(options, steps, not (options.script or (job and job.epochs)), out, launcher, bar, text)
        try:
            yield run
        except (KeyboardInterrupt, SystemExit):
            run.stop()
            raise
        except MeshError:
            if launcher.is_orphaned:
                run.stop()
            raise


def work_for_run(options: RunOptions) -> None:
    """What `mesh run --cluster` does on every task but the first."""
    assert options.cluster and options.out
    _exit_on_signals(options)
    with Worker(options.cluster, options.out) as worker:
        (job, text), variables = options.read_job(), options.card_variables()
        worker.wait(lambda: worker.plan.generation or worker.plan.stage == "close")
        generation = options.out / "state" / worker.plan.generation
        launch = options.launch(job, text, generation, worker.folder, worker.plan.shards, variables)
        Supervisor(launch, worker).follow()


def _exit_on_signals(options: RunOptions) -> None:
    def leave(received: int, _frame: FrameType | None) -> None:
        if options.cluster:
            # Slurm and a torchrun inside it each send one, and the second must not cost the checkpoint.
            signal.signal(received, signal.SIG_IGN)
        sys.exit(128 + received)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, leave)


def _advise(out: OutDir) -> None:
    """After the daemons have gone, on a run that did not reach its end."""
    if steps := out.steps_done():
        _log.info("the same command resumes the run; with `--steps %d`, it writes the weights so far", steps)


def _launcher(launch: Launch, ray_address: str | None) -> Launcher:
    if ray_address is None:
        return LocalLauncher(launch)
    if importlib.util.find_spec("ray") is None:
        raise BadValue("--ray needs Ray: install the [ray] extra of lockstep-mesh")
    from mesh.peers.launch.ray_launcher import RayLauncher

    return RayLauncher(launch, ray_address)


class Run:
    def __init__(
        self,
        options: RunOptions,
        steps: int | None,
        keeps_end: bool,
        out: OutDir,
        launcher: Launcher,
        bar: TrainingBar,
        job_text: bytes,
    ) -> None:
        """See `OutDir.seed`."""
        self._keeps_end, self._job_text = keeps_end, job_text
        self._options, self._steps, self._out, self._launcher, self._bar = options, steps, out, launcher, bar
        self._started = False
        #: The latest status of a peer with a run. That peer is asked first.
        self._latest: Status = {"rank": 0}
        #: Since when each rank has given no answer, or none but that it is starting.
        self._silent_s: dict[int, float] = {}
        self._warned: set[str] = set()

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
        first_step = (
            out.seed(len(options.devices), self._steps, options.shards, self._keeps_end) if out.history else 0
        )
        launcher.start()
        for rank in launcher.ranks:
            self.until(partial(self._is_up, rank), rank)
        out.accept()
        out.record_job(self._job_text, bool(options.settings))
        self._started = True
        if out.history:
            _log.info("resuming %s from step %d", out.path, first_step)
        else:
            self._initialise(paused)
        if caution := self.status(0).get("caution"):
            _log.warning("%s", caution)

    def finish(self) -> list[Status]:
        """Wait until the peers have finished and compared their states. Return the statuses of those."""
        pause_s = _FIRST_POLL_S
        while True:
            lead = self._poll_lead()
            if lead and (lead["state"] in ("finished", "halted", "idle") or lead["err"]):
                answers = {rank: self._poll(rank, lead["state"] == "finished") for rank in self._present()}
                if finished := self._conclude(answers):
                    return finished
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.1, _LAST_POLL_S)

    def collect(self) -> tuple[list[Status], dict[str, float]]:
        """Finish, write the results, and evaluate. All are of one state, even if a peer crashes meanwhile."""
        timeout_s = self._options.timeout_s
        while True:
            statuses = self.finish()
            rank, digest = statuses[0]["rank"], statuses[0]["digest"]
            client = self._client(rank, timeout_s)
            try:
                if self._options.out:
                    client.export(self._options.out, digest=digest)
                return statuses, client.evaluate(digest=digest)
            except Unreachable:
                # A large reply on a slow link looks like silence.
                timeout_s *= 4
            except Refused:
                if (status := self._poll(rank, True)) and status["digest"] == digest:
                    raise

    def let_scripts_end(self, ranks: Sequence[int]) -> None:
        if self._options.script:
            self._started = False
            self._launcher.let_scripts_end(ranks)

    def stop(self) -> None:
        """Have the group stop at one step and compare its states, so that a resume starts from there."""
        if not self._started:
            return
        self._launcher.note_stop()
        rank, heard_s = self._latest["rank"], time.monotonic()
        with suppress(MeshError):
            self._client(rank).stop()
            while (
                not self._launcher.has_exited(rank) and time.monotonic() - heard_s < self._options.timeout_s
            ):
                with suppress(Unreachable):
                    if self._client(rank, _LAST_POLL_S).status(digest=False).get("stuck"):
                        break
                    heard_s = time.monotonic()
                time.sleep(_FIRST_POLL_S)

    def until(self, condition: Callable[[Status], bool], rank: int = 0) -> Status:
        while not condition(status := self.status(rank)):
            time.sleep(_FIRST_POLL_S)
        return status

    def status(self, rank: int) -> Status:
        return self.call(lambda client: client.status(digest=False), rank)

    def call(self, command: Callable[[Client], T], rank: int = 0) -> T:
        """Call a daemon, through its crashes and restarts."""
        while True:
            self._present()
            try:
                answer = command(self._client(rank))
            except Unreachable:
                self._note_silence(rank, "does not answer")
            else:
                self._silent_s.pop(rank, None)
                return answer

    def _client(self, rank: int, timeout_s: float = _CLIENT_TIMEOUT_S) -> Client:
        return Client(self._launcher.endpoints[rank], keys=self._launcher.keys, timeout=timeout_s)

    def _present(self) -> list[int]:
        self._launcher.check(restart=self._started)
        if self._launcher.was_stopped and self._options.script and not self._started:
            raise MeshError("the script ended without running a loop over mesh.torch.join")
        if self._launcher.was_stopped:
            raise MeshError(f"the run was stopped before its end{self._how_to_resume()}")
        if not self._launcher.present:
            others = [self._latest["peers"][rank] for rank in self._latest.get("members", ())]
            raise MeshError(
                f"every peer that this command started has left, and the run goes on at {others[-1]}; "
                "`mesh export --to` saves its weights"
            )
        return list(self._launcher.present)

    def _initialise(self, paused: bool) -> None:
        """An OP_INIT may commit though its answer is an error, or fail only because a daemon crashed."""
        for attempt in range(self._options.restarts + 1):
            restarts = self.restarts
            try:
                client = self._client(0, max(self._options.timeout_s, 5.0))
                client.init(steps=self._steps, shards=self._options.shards, paused=paused)
                return
            except (Refused, Unreachable):
                statuses = [self.until(partial(self._is_up, rank), rank) for rank in self._present()]
                if any("run" in status for status in statuses):
                    return
                if self.restarts == restarts or attempt == self._options.restarts:
                    raise

    def _poll(self, rank: int, digest: bool = False) -> Status | None:
        try:
            status = self._client(rank).status(digest=digest)
        except Unreachable:
            self._note_silence(rank, "does not answer")
            return None
        if status["state"] == "starting":
            self._note_silence(rank, "is still starting")
        else:
            self._silent_s.pop(rank, None)
        return status

    def _poll_lead(self) -> Status | None:
        """Follow one peer, and the next if that one cannot speak for the run."""
        for rank in sorted(self._present(), key=lambda rank: rank != self._latest["rank"]):
            status = self._poll(rank)
            if status and status["state"] != "starting" and not status["stuck"]:
                # A spare is far behind until the run ends.
                if rank in status["standby"] and status["state"] != "finished":
                    continue
                self._latest = status
                self._bar.show(status)
                return status
        return None

    def _conclude(self, answers: dict[int, Status | None]) -> list[Status]:
        """The finished peers' statuses, once no other is worth waiting for."""
        statuses = [status for status in answers.values() if status]
        if halted := next((s for s in statuses if s["state"] == "halted"), None):
            raise MeshError("; ".join(halted["trouble"]))
        if len(statuses) == len(answers) and all(s["state"] == "idle" for s in statuses):
            raise MeshError(f"every peer has lost its state folder{self._how_to_resume()}")
        finished = [s for s in statuses if s["state"] == "finished" and s["digest"] and not s["waiting_on"]]
        if len({(s["run"], s["step"], s["digest"]) for s in finished}) != 1:
            return []
        late = answers.keys() & set(finished[0]["members"]) - {s["rank"] for s in finished}
        return finished if all(self._is_covered(rank, answers[rank]) for rank in late) else []

    def _is_covered(self, rank: int, status: Status | None) -> bool:
        silent_s = time.monotonic() - self._silent_s.get(rank, math.inf)
        allowed_s = self._options.timeout_s * (UNMEASURED_TIMEOUTS if status else 1)
        return self._options.covers and (silent_s > allowed_s or bool(status and status.get("stuck")))

    def _note_silence(self, rank: int, how: str) -> None:
        since_s, warning = self._silent_s.setdefault(rank, time.monotonic()), f"rank {rank} {how}"
        if time.monotonic() - since_s >= _SILENCE_WARNING_S and warning not in self._warned:
            self._warned.add(warning)
            _log.warning(
                "%s%s", warning, "" if self._options.covers and self._started else "; waiting for it"
            )

    def _is_up(self, rank: int, status: Status) -> bool:
        """The pid tells our daemon from a stranger that already had the port."""
        return bool(status["state"] != "starting" and status["pid"] == self._launcher.pids[rank])

    def _how_to_resume(self) -> str:
        return f"; the same command resumes it from {self._out.path}" if self._options.out else ""
