"""What the coordinator and the workers have in common: a report, the plan, and a thread that trades them."""

import logging
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import zmq

from mesh.errors import BadValue, MeshError
from mesh.limits import MAX_PEERS
from mesh.peers.launch.cluster.messages import Plan, Report
from mesh.peers.launch.cluster.task import Task
from mesh.peers.net.addresses import tcp_endpoint
from mesh.peers.net.interfaces import reserve_port

_log = logging.getLogger("mesh")
START_TIMEOUT_S = 300.0
TICK_S = 0.05
#: A message that has not changed is sent again after so many ticks, which also tests the connection.
REPEAT_TICKS = 5
_NOTICE_S = 10.0
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Cluster:
    """A task, and the user's settings for meeting the others."""

    task: Task
    #: Names with commas between them; empty for any.
    interface: str = ""
    start_timeout_s: float = START_TIMEOUT_S
    #: As the peers have it.
    timeout_s: float = 5.0
    #: The first of consecutive ports: one for each peer, and the last for the coordinator.
    port: int | None = None


class Rendezvous:
    """The caller's thread changes the report, and only reads the plan unless it is the coordinator's."""

    #: Has the keys, and all tasks share it.
    folder: Path

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.task, size = cluster, cluster.task, cluster.task.size
        if size > MAX_PEERS:
            raise BadValue(f"a group has at most {MAX_PEERS} peers, but there are {size} tasks")
        self.plan = Plan(("",) * size, ("",) * size, (0,) * size)
        self.report = Report(self.task.rank, secrets.token_hex(8))
        #: Why this task cannot go on, if that is not in the plan.
        self._trouble = ""
        self._lost_after_s = max(2 * cluster.timeout_s, 2.0)
        self._exits, self._is_closing, self._parent = ExitStack(), False, os.getppid()
        self._context: zmq.Context[zmq.Socket[bytes]] = self._exits.enter_context(zmq.Context())
        self._thread = threading.Thread(target=self._run, name="rendezvous", daemon=True)
        self._endpoints: dict[str, str] = {}

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(error)

    def open(self) -> None:
        try:
            self._open()
        except BaseException:
            self._exits.close()
            raise
        self._thread.start()

    def close(self, error: BaseException | None) -> None:
        """`error` becomes the reason that the other tasks are given."""
        if self._is_closing:
            return
        with self._exits:
            try:
                self._leave(error)
            finally:
                self._is_closing = True
                self._thread.join()

    @property
    def is_orphaned(self) -> bool:
        return os.getppid() != self._parent

    @property
    def is_in_touch(self) -> bool:
        return self._thread.is_alive()

    @property
    def failure(self) -> str:
        """Why the run cannot go on, whatever the policy for lost peers."""
        if self.is_orphaned:
            return f"the process that started task {self.task.rank} has gone"
        return self.plan.outcome or self.plan.gone[self.task.rank] or self._trouble

    def tell(self, **changes: Any) -> None:
        self.report = replace(self.report, **changes)

    def wait(self, is_done: Callable[[], object], what: Callable[[], str] | None = None) -> None:
        """For as long as the tasks live. A long wait logs `what` it is for."""
        notice_s = time.monotonic() + _NOTICE_S
        while True:
            failure = self.failure
            if is_done():
                return
            if failure:
                raise MeshError(failure)
            if what and time.monotonic() > notice_s:
                _log.warning("task %d waits for %s", self.task.rank, what())
                what = None
            time.sleep(TICK_S)

    def _own_endpoint(self, host: str) -> str:
        if host not in self._endpoints:
            port = self.cluster.port and self.cluster.port + self.task.rank
            port = port or self._exits.enter_context(reserve_port(host)).getsockname()[1]
            self._endpoints[host] = tcp_endpoint(host, port)
        return self._endpoints[host]

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        """ZeroMQ's own thread keeps the connection alive, so a task that is merely busy is never lost."""
        socket = self._context.socket(kind)
        socket.linger, socket.maxmsgsize, socket.sndhwm, socket.rcvhwm = 0, _MOST_BYTES, 0, 0
        socket.heartbeat_ivl, socket.heartbeat_timeout = 500, int(self._lost_after_s * 1000)
        return socket

    def _run(self) -> None:
        """Absence is counted in ticks, so the time for which the whole job is suspended does not count."""
        ticks = 0
        try:
            while not self._is_closing and self._trade(ticks % REPEAT_TICKS == 0):
                ticks += 1
                time.sleep(TICK_S)
            self._trade(True)
        except (MeshError, zmq.ZMQError) as error:
            self._trouble = str(error)

    def _open(self) -> None:
        raise NotImplementedError

    def _trade(self, repeats: bool) -> bool:
        """Return whether there is more to trade."""
        raise NotImplementedError

    def _leave(self, error: BaseException | None) -> None:
        raise NotImplementedError


def describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "it got SIGINT"
    if isinstance(error, SystemExit) and error.code in (128 + signal.SIGTERM, 128 + signal.SIGHUP):
        return f"it got {signal.Signals(int(error.code) - 128).name}"
    if isinstance(error, MeshError | OSError | SystemExit):
        return str(error)
    return f"{type(error).__name__}: {error}" if isinstance(error, Exception) else "its script left the loop"
