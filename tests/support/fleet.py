"""Real `mesh` commands and peers, forked from a process that has imported PyTorch and Transformers."""

import contextlib
import faulthandler
import multiprocessing
import os
import runpy
import signal
import sys

from mesh.peers import Client, Unreachable
from tests.support.daemons import eventually, free_endpoint

PATIENCE_S = 240
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("mesh.peers.cli", "mesh.peers.node.daemon", "mesh.peers.fused.factory", "mesh.views.programs"),
        *("mesh.views.pytorch.job.program", "mesh.views.pytorch.loop.script", "peft"),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "distilbert")),
        *("transformers.models.auto.tokenization_auto", "transformers.optimization"),
    ]
)


def _as_python(_path, command, environment):
    """In place of `os.execve`, which would import everything again."""
    os.environ.update(environment)
    sys.argv = command[2:]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit(0)


def _main(arguments, folder, log):
    from mesh.peers.cli import main

    os.chdir(folder)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    multiprocessing.current_process().daemon = False
    if arguments[0].endswith(".py"):
        _as_python("", ["", "", *arguments], {})
    os.execve, sys.argv = _as_python, ["mesh", *arguments]
    main()


def spawn(arguments, folder, log):
    """`arguments` are those of `mesh`, or a script and its own."""
    process = _context.Process(target=_main, args=(list(map(str, arguments)), folder, log))
    process.start()
    return process


def finish(*arguments, folder, fails=False):
    """Run a command or a script to its end, and return all that it printed."""
    (log := folder / "command.log").write_text("")
    process = spawn(arguments, folder, log)
    process.join(PATIENCE_S)
    process.kill()
    assert process.exitcode is not None and bool(process.exitcode) == fails, log.read_text()
    return log.read_text()


class Fleet:
    """Peers of a job or a script, started by hand. An option may be a list, with a value for each."""

    def __init__(self, folder, peers, job, *arguments, cwd=None, **options):
        folder.mkdir()
        self.folder, self.ranks, self._cwd = folder, range(peers), cwd or folder
        self.endpoints, self.processes = [free_endpoint() for _ in self.ranks], {}
        self._options = {"device": "cpu", **options}
        self._arguments = [job, "--", *arguments]
        self._places = [[f"--rank={rank}", f"--peers={','.join(self.endpoints)}"] for rank in self.ranks]
        for rank in self.ranks:
            self.start(rank)

    def __getitem__(self, rank):
        return Client(self.endpoints[rank], timeout=60)

    def state(self, rank):
        return self.folder / f"state{rank}"

    def log(self, rank):
        return (self.folder / f"{rank}.log").read_text()

    def start(self, rank):
        own = {
            name: value[rank] if isinstance(value, list) else value for name, value in self._options.items()
        }
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in own.items()]
        place = "peer", *self._places[rank], f"--state={self.state(rank)}", *flags
        self.processes[rank] = spawn([*place, *self._arguments], self._cwd, self.folder / f"{rank}.log")

    def join(self, sponsor):
        self.endpoints.append(free_endpoint())
        self._places.append([f"--join={self.endpoints[sponsor]}", f"--address={self.endpoints[-1]}"])
        self.ranks = range(len(self.endpoints))
        self.start(self.ranks[-1])
        return self.ranks[-1]

    def move(self, rank):
        self.kill(rank)
        self.endpoints[rank] = free_endpoint()
        self._places[rank].append(f"--address={self.endpoints[rank]}")
        self.start(rank)

    def kill(self, rank):
        self.processes[rank].kill()
        self.processes.pop(rank).join()

    def until(self, rank, condition):
        def check():
            assert self.processes[rank].is_alive(), self.log(rank)
            assert not (ended := {r: p.exitcode for r, p in self.processes.items() if p.exitcode}), ended
            with contextlib.suppress(Unreachable):
                status = Client(self.endpoints[rank], timeout=1).status(digest=False)
                return status["state"] != "starting" and condition(status) and status

        return eventually(check, PATIENCE_S)

    def begin(self, **options):
        for rank in self.ranks:
            self.until(rank, lambda _: True)
        self[0].init(**options)
        return self

    def through_a_kill(self, at, victim=0):
        """The victim dies in the middle of the steps after `at`, and is started again."""
        self.begin(paused=True)[0].resume(until=at)
        self.until(victim, lambda status: status["step"] == at)
        self[victim].resume(until=at + 3)
        self.kill(victim)
        self.start(victim)
        self.until(victim, lambda status: status["step"] == at + 3)
        self[victim].resume()
        return self

    def wait(self):
        """A script's peers end by themselves."""

        def is_over():
            codes = [process.exitcode for process in self.processes.values()]
            assert not any(codes), "\n".join([str(codes), *map(self.log, self.ranks)])
            return None not in codes

        eventually(is_over, PATIENCE_S)
        return self

    def close(self):
        for rank in list(self.processes):
            self.kill(rank)
