"""A script that Slurm or torchrun has started several times: each task is a peer, in its own process."""

import atexit
import logging
import os
import shlex
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from mesh.core import Settings
from mesh.errors import BadValue, MeshError
from mesh.peers.client import Client
from mesh.peers.launch.cluster.coordinator import Coordinator
from mesh.peers.launch.cluster.rendezvous import START_TIMEOUT_S, TICK_S, Cluster, Rendezvous
from mesh.peers.launch.cluster.task import Task
from mesh.peers.launch.cluster.worker import Worker
from mesh.peers.node.peer import PeerOptions
from mesh.peers.store.outdir import OutDir
from mesh.schema import Range, choose, parse

_log = logging.getLogger("mesh")
#: The time between the checkpoints of a run that has no `out`.
NEVER_S = 1e9


class TaskGroup:
    """The tasks meet when they first need each other, and stay in touch until their processes end."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._rendezvous: Rendezvous | None = None

    @contextmanager
    def first_on_task_0(self, block: int) -> Iterator[None]:
        rendezvous = self._meet(None)
        if isinstance(rendezvous, Coordinator):
            try:
                yield
            finally:
                # The script may catch what the block raises, and go on.
                rendezvous.announce(blocks=block)
        else:
            _wait_for_task_0(rendezvous, lambda: rendezvous.plan.blocks >= block, "finish a main_first block")
            yield

    @contextmanager
    def run(self, out: Path | None, shards: int | None) -> Iterator["TaskRun"]:
        """A failure inside the block stops the other tasks too, unless they cover for this one."""
        wanted = Settings(
            self.task.rank,
            self.task.size,
            cover=_choice("MESH_ON_LOSS", "wait", "cover") == "cover",
            uses_nccl=_choice("MESH_LINK", "zmq", "nccl") == "nccl",
            balances=_choice("MESH_BALANCE", "1", "0", "true", "false") in ("1", "true"),
        )
        rendezvous = self._meet(out)
        try:
            with ExitStack() as stack:
                yield TaskRun(rendezvous, out, shards, wanted, stack)
            if isinstance(rendezvous, Coordinator):
                rendezvous.announce(stage="close")
            else:
                _wait_for_task_0(rendezvous, lambda: rendezvous.plan.stage == "close", "write the results")
        except BaseException as error:
            rendezvous.close(error)
            raise

    def _meet(self, out: Path | None) -> Rendezvous:
        if self._rendezvous:
            return self._rendezvous
        shared = out or Path(tempfile.gettempdir() if self.task.is_on_one_host else os.getcwd())
        waits = _seconds("MESH_START_TIMEOUT", START_TIMEOUT_S, 1), _seconds("MESH_TIMEOUT", 5.0, 0.02)
        cluster = Cluster(self.task, os.environ.get("MESH_INTERFACE", ""), *waits)
        self._rendezvous = rendezvous = (
            Worker(cluster, shared) if self.task.rank else Coordinator(cluster, shared)
        )
        rendezvous.open()
        atexit.register(_close_at_exit, rendezvous, os.getpid())
        if isinstance(rendezvous, Coordinator):
            try:
                rendezvous.gather()
            except BaseException as error:
                rendezvous.close(error)
                raise
        return rendezvous


class TaskRun:
    """One task's part in a run. Task 0 also does what `mesh run` would: it keeps the folder, and begins."""

    def __init__(
        self, rendezvous: Rendezvous, out: Path | None, shards: int | None, wanted: Settings, stack: ExitStack
    ) -> None:
        self._rendezvous, self._covers, self._stack = rendezvous, wanted.cover, stack
        self._has_begun, self._is_over, self._trouble = False, threading.Event(), ""
        rendezvous.tell(out=str(out.resolve()) if out else "")
        path = out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mesh-")))
        if isinstance(rendezvous, Coordinator):
            self._out = self._open_out(rendezvous, path, shards)
        stack.callback(rendezvous.tell, is_closed=True)
        _wait_for_task_0(rendezvous, lambda: rendezvous.plan.generation, "start its loop")
        task, plan = rendezvous.task, rendezvous.plan
        must_stay = "" if task.rank else "task 0 keeps the folder, and the other tasks depend on it"
        settings = replace(wanted, timeout_s=rendezvous.cluster.timeout_s, must_stay=must_stay)
        self.options = PeerOptions(
            settings if out else replace(settings, checkpoint_s=NEVER_S),
            plan.endpoints,
            path / "state" / plan.generation / str(task.rank),
            keys=rendezvous.folder,
        )

    @property
    def failure(self) -> str:
        """Why this peer must stop, if it must."""
        plan = self._rendezvous.plan
        if not isinstance(self._rendezvous, Coordinator):
            return self._rendezvous.failure or ("task 0 has stopped" if plan.stage == "release" else "")
        reports = self._rendezvous.reports
        causes = (cause for rank, cause in enumerate(plan.gone) if cause and not reports[rank].has_left)
        lost = "" if self._covers and self._has_begun else next(causes, "")
        return lost or self._trouble or self._rendezvous.failure

    def note_left(self) -> None:
        self._rendezvous.tell(has_left=True)

    def begin(self) -> None:
        """This task's peer is up. It must be polled to take part in OP_INIT, so a thread sends that."""
        self._rendezvous.tell(starts=1)
        if isinstance(self._rendezvous, Coordinator):
            thread = threading.Thread(target=self._begin, args=(self._rendezvous,), name="init", daemon=True)
            thread.start()
            self._stack.callback(thread.join)
            self._stack.callback(self._is_over.set)

    def _open_out(self, coordinator: Coordinator, path: Path, shards: int | None) -> OutDir:
        coordinator.wait(
            lambda: any(coordinator.plan.gone) or None not in [it.out for it in coordinator.reports.values()],
            lambda: "the other tasks to reach their loops",
        )
        coordinator.require_all()
        own = coordinator.report.out
        for rank, report in coordinator.reports.items():
            if report.out != own:
                raise BadValue(
                    f"task {rank} has out={report.out!r}, but task 0 of its group has {own!r}. "
                    "If each is to train by itself, set MESH_CLUSTER=none"
                )
        out = coordinator.open_out(path)
        self._stack.callback(out.close, publish=bool(own))
        self._stack.callback(coordinator.wait_until_closed)
        self._stack.push(lambda kind, _error, _trace: coordinator.announce(stage="release") if kind else None)
        self._stack.callback(coordinator.tell, is_closed=True)
        if out.history:
            first_step = out.seed(coordinator.task.size, None, shards, keeps_end=False)
            _log.info("resuming %s from step %d", path, first_step)
        coordinator.announce(generation=out.state(0).parent.name)
        return out

    def _begin(self, coordinator: Coordinator) -> None:
        while not all(report.starts for report in coordinator.reports.values()):
            if self._is_over.wait(TICK_S):
                return
        endpoint, keys = self.options.endpoints[0], coordinator.folder
        try:
            self._out.accept()
            if not self._out.history:
                Client(endpoint, keys=keys, timeout=max(coordinator.cluster.timeout_s, 5.0)).init()
        except (MeshError, OSError) as error:
            self._trouble = f"the run could not begin: {error}"
        else:
            self._has_begun = True
            _log.info("watch with: %s", shlex.join(["mesh", "monitor", "--keys", str(keys), endpoint]))


def _wait_for_task_0(rendezvous: Rendezvous, is_done: Callable[[], object], deed: str) -> None:
    rendezvous.wait(lambda: is_done() or rendezvous.plan.outcome == "", lambda: f"task 0 to {deed}")
    if not is_done():
        raise MeshError(f"task 0 has ended, and did not {deed}")


def _close_at_exit(rendezvous: Rendezvous, pid: int) -> None:
    if os.getpid() == pid:
        rendezvous.close(getattr(sys, "last_value", None))


def _seconds(name: str, default: float, least: float) -> float:
    kind: Any = Annotated[float, Range(least, 86400)]
    try:
        return float(parse(kind, float(os.environ.get(name) or default), name))
    except ValueError as error:
        raise BadValue(f"{name} must be a number of seconds; got {os.environ[name]!r}") from error


def _choice(variable: str, *choices: str) -> str:
    """The first is the default."""
    return choose(os.environ.get(variable) or choices[0], choices, variable)
