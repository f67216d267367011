"""Start daemons on this host, restart those that crash, and leave none behind."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mesh.errors import LEFT_WORDS, Evicted, MeshError
from mesh.peers.launch.cards import kind_of
from mesh.peers.launch.child import Child, Exit, ScriptRun
from mesh.peers.launch.script import REFUSED_STATUS, SCRIPT_FAILED
from mesh.peers.logs import relay
from mesh.peers.net.addresses import tcp_endpoint
from mesh.peers.net.descriptors import require_descriptors
from mesh.peers.net.interfaces import loopback_host

_log = logging.getLogger("mesh")
# A small or medium model gains little from more.
MOST_THREADS = 8
_POLL_S = 0.05


@dataclass(frozen=True)
class Launch:
    """What each rank is to run, wherever it is placed."""

    devices: Sequence[str]
    #: For each CPU peer; None for its share of the cores.
    threads: int | None
    #: Each rank's arguments for `mesh peer`, but for those that depend on its place.
    arguments: Sequence[Sequence[str]]
    #: Each rank's state folder on this host.
    folders: Sequence[Path]
    #: The first of consecutive TCP ports, if the user chose them.
    port: int | None
    max_restarts: int
    #: A private folder. On one host its path is short, and on a cluster all tasks share it.
    scratch: Path
    #: The job file as the run found it. An edit meant for the next run must not reach a restarted daemon.
    job: bytes = b""
    #: Whether the others go on without a peer.
    covers: bool = False
    script: ScriptRun | None = None
    #: What gives each rank of this host its GPU.
    variables: Mapping[int, Mapping[str, str]] = field(default_factory=dict)

    def arguments_at(self, rank: int, endpoints: Sequence[str], threads: int) -> list[str]:
        place = f"--rank={rank}", f"--peers={','.join(endpoints)}"
        computing = [f"--device={kind_of(self.devices[rank])}"]
        if self.threads or not self.script:
            computing.append(f"--threads={threads}")
        return [*self.arguments[rank], *place, *computing]


class Launcher:
    """The policy for crashes. A subclass places the daemons."""

    keys: Path | None = None

    def __init__(self, launch: Launch) -> None:
        self._launch, self.ranks = launch, range(len(launch.devices))
        self.endpoints = ["" for _ in self.ranks]
        self.pids = [0 for _ in self.ranks]
        self.restarts = [0 for _ in self.ranks]
        #: The ranks that have not been evicted or given up.
        self.present = list(self.ranks)
        #: Whether a daemon left in good order, which it does only when told to.
        self.was_stopped = False
        self._script_failures: set[tuple[int, str]] = set()

    def start(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Give each daemon time to checkpoint, and leave the state in the launch's folders."""
        raise NotImplementedError

    @property
    def is_orphaned(self) -> bool:
        """Whether the program that started this command has gone, which counts as a request to stop."""
        return False

    def note_stop(self) -> None:
        """The group is about to be stopped at one step."""

    def check(self, restart: bool) -> None:
        """Restart whoever crashed, or raise MeshError with the cause."""
        for rank in list(self.present):
            if (end := self._exit_of(rank)) is None:
                continue
            if not end.status and end.cause.endswith(LEFT_WORDS):
                self.present.remove(rank)
                _log.warning("%s; the others go on without it", end.cause)
                continue
            if not end.status:
                self.was_stopped = True
                continue
            if not restart or end.status == REFUSED_STATUS:
                raise MeshError(end.cause if end.status > 0 else f"rank {rank}: {end.cause}")
            done, most = self.restarts[rank], self._launch.max_restarts
            if Evicted.WORDS in end.cause:
                self._give_up(rank, f"rank {rank} {Evicted.WORDS}", True)
            elif (rank, end.cause) in self._script_failures:
                self._give_up(rank, f"{end.cause}, as it did before its restart", self._launch.covers)
            elif done >= most:
                cause = f"rank {rank} crashed, and {done} restarts are the limit: {end.cause}"
                self._give_up(rank, cause, self._launch.covers)
            else:
                self.restarts[rank] += 1
                if end.cause.startswith(SCRIPT_FAILED):
                    self._script_failures.add((rank, end.cause))
                _log.warning("rank %d crashed (%s); restart %d of %d", rank, end.cause, done + 1, most)
                self._restart(rank)

    def let_scripts_end(self, ranks: Sequence[int]) -> None:
        """A subclass first releases them. What follows a loop may take any time, and may fail."""
        while True:
            ends = [self._exit_of(rank) for rank in ranks]
            if failure := next((end for end in ends if end and end.status), None):
                raise MeshError(f"the run has finished, but after its loop {failure.cause}")
            if all(ends):
                return
            time.sleep(_POLL_S)

    def has_exited(self, rank: int) -> bool:
        return rank not in self.present or self._exit_of(rank) is not None

    def _give_up(self, rank: int, cause: str, others_go_on: bool) -> None:
        self.present.remove(rank)
        if not (others_go_on and self.present):
            raise MeshError(cause)
        _log.warning("%s; the others go on without it", cause)

    def _exit_of(self, rank: int) -> Exit | None:
        raise NotImplementedError

    def _restart(self, rank: int) -> None:
        raise NotImplementedError

    def _arguments(self, rank: int, threads: int) -> list[str]:
        return self._launch.arguments_at(rank, self.endpoints, threads)


class LocalLauncher(Launcher):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._children: dict[int, Child] = {}
        self.endpoints = [
            tcp_endpoint(loopback_host(), launch.port + rank)
            if launch.port
            else f"ipc://{launch.scratch}/{rank}"
            for rank in self.ranks
        ]

    def start(self) -> None:
        require_descriptors(len(self.ranks))
        for rank in self.ranks:
            self._restart(rank)

    def close(self) -> None:
        for child in self._children.values():
            child.release()
        try:
            for child in self._children.values():
                child.wait()
        finally:
            for child in self._children.values():
                child.kill()

    def let_scripts_end(self, ranks: Sequence[int]) -> None:
        for child in self._children.values():
            child.release()
        super().let_scripts_end(ranks)

    def _exit_of(self, rank: int) -> Exit | None:
        return self._children[rank].poll()

    def _restart(self, rank: int) -> None:
        threads, cores = share_cores(self._launch.devices, self._launch.threads)
        arguments = [*self._arguments(rank, threads), f"--state={self._launch.folders[rank]}"]
        # Before its loop, a script takes a thread for each core that it may use, and must take as many as
        # alone.
        bound = [] if self._launch.script else cores[rank]
        launch, variables = self._launch, self._launch.variables.get(rank)
        self._children[rank] = child = Child(
            arguments, launch.job, lambda line: relay(rank, line), bound, launch.script, variables
        )
        self.pids[rank] = child.pid


def share_cores(devices: Sequence[str], threads: int | None) -> tuple[int, list[list[int]]]:
    """The threads of a CPU peer, and the cores to which each peer is bound.

    Peers are bound only if they fill the host exactly. Then each one's ZeroMQ thread, which would otherwise
    stall whichever peer it landed on, takes its time from its own.
    """
    cores, gpus = sorted(os.sched_getaffinity(0)), list(map(kind_of, devices)).count("cuda")
    threads = threads or min(max(1, (len(cores) - gpus) // max(1, len(devices) - gpus)), MOST_THREADS)
    is_full = set(devices) == {"cpu"} and threads * len(devices) == len(cores)
    return threads, [cores[rank * threads :][:threads] if is_full else [] for rank in range(len(devices))]
