"""Real daemons and real commands, on loopback or ipc."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psutil

from mesh.peers import Client, Unreachable
from tests.support import forks
from tests.support.jobs import ROOT

MESH = (sys.executable, "-m", "mesh")
PATIENCE_S = 60
_ports = itertools.cycle(random.SystemRandom().sample(range(10000, 32000), 22000))


def environment(**more):
    search = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search), **more}


def mesh(*arguments, fails=False, **options):
    """Run a command. Return its standard output or, if it is meant to fail, its message."""
    if forks.is_wanted() and not options:
        done = _run_forked(arguments)
    else:
        options.setdefault("env", environment())
        done = subprocess.run([*MESH, *map(str, arguments)], capture_output=True, text=True, **options)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr if fails else done.stdout


def _run_forked(arguments):
    with tempfile.TemporaryFile("a+") as output, tempfile.TemporaryFile("a+") as errors:
        process = forks.Fork(["mesh", *arguments], environment(), output.fileno(), errors.fileno())
        process.stdin.close()
        try:
            process.wait()
        finally:
            process.kill()
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(process.args, process.returncode, output.read(), errors.read())


def run(job, *arguments):
    return json.loads(mesh("run", *filter(None, [job]), *arguments, "--json"))


def free_port():
    """Below the ephemeral range, where a dialling socket could take it while its daemon is down."""
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", next(_ports)))
            except OSError:
                continue
            return probe.getsockname()[1]


def free_endpoint():
    return f"tcp://127.0.0.1:{free_port()}"


def eventually(condition, seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def launched(*arguments, under=(), past=10):
    """A `mesh run` that has trained past a step, a client of its rank 0, and its daemons."""
    command = [*under, *MESH, "run", *map(str, arguments), "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment()}
    with subprocess.Popen(command, **pipes) as launcher:
        try:
            said = []
            hint = next((line for line in launcher.stderr if said.append(line) or "mesh monitor" in line), "")
            assert hint, "".join(said)
            client = Client(hint.split()[-1], timeout=60)
            eventually(lambda: client.status()["step"] > past, 3 * PATIENCE_S)
            yield launcher, client, psutil.Process(launcher.pid).children()
        finally:
            launcher.kill()


class Group:
    def __init__(self, folder, peers=2, job=None, *, ipc=False, start=True, endpoints=None, **options):
        folder.mkdir()
        self.folder, self.job, self.options = folder, job, options
        self._sockets = tempfile.mkdtemp(prefix="mesh-test-", dir="/tmp")
        self.ranks = range(peers)
        self.endpoints = endpoints or [
            f"ipc://{self._sockets}/{rank}" if ipc else free_endpoint() for rank in self.ranks
        ]
        self.processes, self._places = {}, {}
        if start:
            self.start_all()

    def __getitem__(self, rank):
        return Client(self.endpoints[rank], keys=self.options.get("keys"), timeout=30)

    def state(self, rank):
        return self.folder / f"state{rank}"

    def log(self, rank):
        return (self.folder / f"{rank}.log").read_text()

    def start(self, rank, job=..., sabotage=None, prefix=(), **options):
        """`sabotage` names a fault of tests/support/sabotage.py, and its arguments."""
        job = self.job if job is ... else job
        place = self._places.get(rank) or {"rank": rank, "peers": self._first_endpoints()}
        options = {**place, "state": self.state(rank), **self.options, **options}
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in options.items()
            if value is not None
        ]
        program = ("tests.support.sabotage", json.dumps(sabotage)) if sabotage else ("mesh",)
        arguments = *program, "peer", *([job] if job else []), "--tethered", *flags
        with (self.folder / f"{rank}.log").open("a") as log:
            if forks.is_wanted() and not prefix:
                process = forks.Fork(arguments, environment(), stderr=log.fileno(), lane=rank)
            else:
                command = *prefix, sys.executable, "-m", *arguments
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log, env=environment())
        self.processes[rank] = process

    def _first_endpoints(self):
        return ",".join(self.endpoints[rank] for rank in self.ranks)

    def join(self, sponsor, wait=True, **options):
        """Start a newcomer, and return its rank."""
        rank = len(self.endpoints)
        self.endpoints.append(free_endpoint())
        self._places[rank] = {"join": self.endpoints[sponsor], "address": self.endpoints[rank]}
        self.start(rank, **options)
        if wait:
            assert self.until(rank, lambda status: rank in status.get("members", ()))["rank"] == rank
        return rank

    def move(self, rank, **options):
        """Start a rank that is down at another address. Nobody else is told."""
        self._places.setdefault(rank, {"rank": rank, "peers": self._first_endpoints()})
        self.endpoints[rank] = self._places[rank]["address"] = free_endpoint()
        self.start(rank, **options)

    def leave(self, rank):
        assert self[rank].leave() == rank and self.exit_status(rank) == 0
        assert self.log(rank).endswith(f"rank {rank} has left its group\n")

    def start_all(self):
        for rank in self.ranks:
            self.start(rank)
        self.ready()

    def ready(self, *ranks):
        for rank in ranks or self.ranks:
            # With a cold cache, every daemon compiles its kernels.
            self.until(rank, lambda status: status["state"] != "starting", 3 * PATIENCE_S)

    def until(self, rank, condition, seconds=PATIENCE_S):
        """The first status of the rank that meets the condition."""
        client = Client(self.endpoints[rank], keys=self.options.get("keys"), timeout=1)

        def look():
            assert self.processes[rank].poll() is None, self.log(rank)
            try:
                status = client.status()
            except Unreachable:
                return None
            return condition(status) and status

        return eventually(look, seconds)

    def advance(self, rank, steps):
        goal = self.until(rank, lambda status: status["state"] != "starting")["step"] + steps
        return self.until(rank, lambda status: status["step"] >= goal)

    def agree(self, state, *ranks):
        """Wait until the ranks rest in `state` at one step. Return the first one's status."""

        def look():
            statuses = [self.until(rank, lambda s: s["state"] == state) for rank in ranks or self.ranks]
            return len({status["step"] for status in statuses}) == 1 and statuses

        statuses = eventually(look)
        assert len({status["digest"] for status in statuses}) == 1, statuses
        return statuses[0]

    def settle(self, *ranks):
        self[ranks[0] if ranks else 0].pause()
        return self.agree("paused", *ranks)

    def signal(self, rank, number):
        self.processes[rank].send_signal(number)

    def kill(self, *ranks):
        for rank in ranks:
            self.signal(rank, signal.SIGKILL)
        for rank in ranks:
            self.exit_status(rank)

    def exit_status(self, rank):
        status = self.processes[rank].wait(PATIENCE_S)
        self.processes[rank].stdin.close()
        return status

    def refusal(self, rank):
        """The message of a daemon that must not start."""
        assert self.exit_status(rank) == 1 and "Traceback" not in self.log(rank), self.log(rank)
        return self.log(rank).splitlines()[-1]

    def close(self):
        self.kill(*self.processes)
        shutil.rmtree(self._sockets)
        for rank in self.processes:
            print(f"--- rank {rank}\n{self.log(rank)[-4000:]}")
