"""One daemon as a child process. It exits by itself when its standard input closes, however we die."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import mesh
from mesh.errors import LEFT_WORDS
from mesh.peers.logs import parse_line
from mesh.peers.tether import EXIT_WAIT_S


class Exit(NamedTuple):
    #: Negative for a signal.
    status: int
    cause: str


class ScriptRun(NamedTuple):
    arguments: Sequence[str]
    #: The descriptor that gets what it prints.
    output: int


class Child:
    def __init__(
        self,
        arguments: Sequence[str],
        job: bytes,
        say: Callable[[str], None],
        cores: Sequence[int] = (),
        script: ScriptRun | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """`job` stands for the job file's contents, and `say` gets each line of the log.

        With no `cores`, it may run on any. `variables` are added to its environment.
        """
        # -P and the path make the child import this very package, and nothing from the working folder.
        search = [str(Path(mesh.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MESH_")}
        flags = "--tethered", "--quiet", "--log-format=json", *["--job-from-input"] * bool(job)
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-u",
                "-m",
                "mesh",
                "peer",
                *arguments,
                *flags,
                *(["--", *script.arguments] if script else []),
            ],
            stdin=subprocess.PIPE,
            stdout=script.output if script else subprocess.PIPE,
            stderr=subprocess.PIPE if script else subprocess.STDOUT,
            env={**inherited, **(variables or {}), "PYTHONPATH": os.pathsep.join(search)},
            start_new_session=True,
            errors="replace",
        )
        self.pid, self._say, self._error, self._was_running = self._process.pid, say, "", False
        if cores:
            os.sched_setaffinity(self.pid, cores)
        self._heard_s = 0.0
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()
        if job:
            assert self._process.stdin
            # One that has died already shows at the next poll.
            with suppress(BrokenPipeError):
                print(job.hex(), file=self._process.stdin, flush=True)

    def is_running(self) -> bool:
        return self._process.poll() is None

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
        self._was_running = self.is_running()
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.send_signal(signal.SIGCONT)

    def wait(self) -> None:
        """After `release`. Says so if the last checkpoint is lost."""
        was_running, self._heard_s = self._was_running, time.monotonic()
        # It writes a line each second for as long as a step or a checkpoint is on its way.
        while (left_s := self._heard_s + EXIT_WAIT_S - time.monotonic()) > 0 and self._process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(left_s)
        if self._process.poll() is None:
            self._say(f"it did not exit, and has been silent for {EXIT_WAIT_S:g} s, so it is killed")
            self.kill()
        if was_running and (end := self.poll()) and "checkpoint" in end.cause:
            self._say(end.cause)

    def kill(self) -> None:
        """With whatever it has forked."""
        if self._process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()

    def _relay_log(self) -> None:
        log = self._process.stderr or self._process.stdout
        assert log
        with log as lines:
            for line in lines:
                self._heard_s = time.monotonic()
                message, is_fatal = parse_line(line)
                if is_fatal or message.endswith(LEFT_WORDS):
                    self._error = message
                elif message:
                    self._say(message)
