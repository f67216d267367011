"""Start daemons on this host, restart those that crash, and leave none behind."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import mesh
from mesh.errors import MeshError

_ERROR_PREFIX = "error: "
_EXIT_WAIT_S = 20.0


class Child:
    """One rank's daemon. It exits by itself when the pipe to its standard input closes, however we die."""

    def __init__(
        self, rank: int, arguments: Sequence[str], cores: Sequence[int], say: Callable[[str], None]
    ) -> None:
        self.rank, self._arguments, self._cores, self._say = rank, arguments, cores, say
        self.restarts = 0
        self.start()

    def start(self) -> None:
        # -P and the path make the child import this very package, and nothing from the working folder.
        search = [str(Path(mesh.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._error = ""
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mesh", "peer", *self._arguments, "--tethered", "--quiet"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(search)},
            start_new_session=True,
            errors="replace",
        )
        if self._cores:
            os.sched_setaffinity(self.process.pid, self._cores)
        self._relay = threading.Thread(target=self._relay_log, args=(self.process,), daemon=True)
        self._relay.start()

    def cause_of_exit(self) -> str:
        self._relay.join()
        code = self.process.returncode
        if code < 0:
            return f"it was killed by {signal.Signals(-code).name}"
        return self._error or f"it exited with status {code}"

    def release(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.process.send_signal(signal.SIGCONT)

    def _relay_log(self, process: "subprocess.Popen[str]") -> None:
        assert process.stderr
        with process.stderr:
            for line in process.stderr:
                if line.startswith(_ERROR_PREFIX):
                    self._error = line.removeprefix(_ERROR_PREFIX).strip()
                else:
                    self._say(line.rstrip())


class Launcher:
    def __init__(self, say: Callable[[str], None], max_restarts: int) -> None:
        self._say, self._max_restarts = say, max_restarts
        self.children: list[Child] = []

    def add(self, arguments: Sequence[str], cores: Sequence[int]) -> None:
        """With no `cores`, the daemon may run on any."""
        self.children.append(Child(len(self.children), arguments, cores, self._say))

    def check(self, restart: bool) -> None:
        """Restart whoever crashed, or raise MeshError with the cause."""
        for child in self.children:
            if not child.process.poll():
                continue
            cause = child.cause_of_exit()
            if not restart:
                raise MeshError(cause if child.process.returncode > 0 else f"rank {child.rank}: {cause}")
            if child.restarts >= self._max_restarts:
                raise MeshError(
                    f"rank {child.rank} crashed, and {child.restarts} restarts are the limit: {cause}"
                )
            child.restarts += 1
            self._say(
                f"rank {child.rank} crashed ({cause}); restart {child.restarts} of {self._max_restarts}"
            )
            child.release()
            child.start()

    @property
    def was_stopped(self) -> bool:
        """Whether a daemon left in good order, which it does only when told to."""
        return any(child.process.poll() == 0 for child in self.children)

    def close(self) -> None:
        """Give each daemon time to checkpoint, then kill it."""
        running = [child for child in self.children if child.process.poll() is None]
        for child in self.children:
            child.release()
        try:
            for child in running:
                if child.process.wait(_EXIT_WAIT_S) > 0 and "checkpoint" in child.cause_of_exit():
                    self._say(f"rank {child.rank}: {child.cause_of_exit()}")
        except subprocess.TimeoutExpired:
            self._say(f"a daemon did not exit within {_EXIT_WAIT_S:g} s, and is killed")
        finally:
            for child in running:
                child.process.kill()
                child.process.wait()
