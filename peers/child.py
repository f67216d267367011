"""One daemon as a child process. It exits by itself when its standard input closes, however we die."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import mesh
from mesh.peers.logs import parse_line

#: How long a daemon has for its last checkpoint.
EXIT_WAIT_S = 20.0


class Exit(NamedTuple):
    #: Negative for a signal.
    status: int
    cause: str


class Child:
    def __init__(
        self, arguments: Sequence[str], say: Callable[[str], None], cores: Sequence[int] = ()
    ) -> None:
        """`say` gets each line of its log. With no `cores`, it may run on any."""
        # -P and the path make the child import this very package, and nothing from the working folder.
        search = [str(Path(mesh.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MESH_")}
        flags = "--tethered", "--quiet", "--log-format=json"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "mesh", "peer", *arguments, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**inherited, "PYTHONPATH": os.pathsep.join(search)},
            start_new_session=True,
            errors="replace",
        )
        self.pid, self._say, self._error, self._was_running = self._process.pid, say, "", False
        if cores:
            os.sched_setaffinity(self.pid, cores)
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()

    def poll(self) -> Exit | None:
        if (status := self._process.poll()) is None:
            return None
        self.release()
        # A process that the daemon forked may keep the pipe open.
        self._relay.join(1)
        if status < 0:
            return Exit(status, f"it was killed by {signal.Signals(-status).name}")
        return Exit(status, self._error or f"it exited with status {status}")

    def release(self) -> None:
        """Ask it to checkpoint and exit."""
        assert self._process.stdin
        self._was_running = self._process.poll() is None
        self._process.stdin.close()
        self._process.send_signal(signal.SIGCONT)

    def wait(self) -> None:
        """After `release`. Says so if the last checkpoint is lost."""
        was_running = self._was_running
        try:
            self._process.wait(EXIT_WAIT_S)
        except subprocess.TimeoutExpired:
            self._say(f"it did not exit within {EXIT_WAIT_S:g} s, and is killed")
            self.kill()
        if was_running and (end := self.poll()) and "checkpoint" in end.cause:
            self._say(end.cause)

    def kill(self) -> None:
        """With whatever it has forked."""
        if self._process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()

    def _relay_log(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                message, is_fatal = parse_line(line)
                if is_fatal:
                    self._error = message
                elif message:
                    self._say(message)
