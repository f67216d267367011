"""Run `python -m MODULE ...` as a fork of a server that has made the imports, which are most of a start.

A fork is a process like any other, with its own signals, files and exit status. But it has its server's
hash seed, command line and limits, and it is not our child. MESH_TEST_FORK=0 starts every process afresh.
The daemons of a forked `mesh run` are forks too.
"""

import atexit
import gc
import importlib
import itertools
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress

_IMPORTS = (
    *("peers.cli", "peers.launch.run", "peers.launch.script", "peers.node.daemon", "peers.fused.factory"),
    *("views.programs", "views.data.datasets", "views.training.network"),
)
# Neighbouring ranks have different servers, so that bits which depend on the hash seed would differ.
_LANES = 3
_servers = {}
_LAUNCHERS = ["mesh", "run"], ["mesh", "selftest"]
_DAEMON = [sys.executable, "-P", "-u", "-m", "mesh", "peer"]


def is_wanted():
    """The benchmarks share these helpers, and must measure whole processes."""
    return "PYTEST_CURRENT_TEST" in os.environ and os.environ.get("MESH_TEST_FORK") != "0"


class Fork:
    """As much of a Popen as the tests use. Its input is a pipe, and its outputs are descriptors."""

    def __init__(self, arguments, env, stdout=1, stderr=2, lane=0):
        self.args = list(map(str, arguments))
        lanes = [_server(k, env).requests.fileno() for k in range(_LANES) if self.args[:2] in _LAUNCHERS]
        self._start(_server(lane % _LANES, env).requests, [stdout, stderr, *lanes], "wb")

    def _start(self, requests, descriptors, input_mode, daemon_env=None):
        self.returncode = None
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        stdin, self.stdin = map(open, os.pipe(), ("rb", input_mode))
        with theirs, stdin:
            request = json.dumps([self.args, daemon_env]).encode()
            socket.send_fds(requests, [request], [theirs.fileno(), stdin.fileno(), *descriptors])
        self.pid = int(self._reports.recv(32))

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._reports, select.POLLIN)
            if not poller.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = int(self._reports.recv(32))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _Daemon(Fork):
    """In place of a launcher's Popen: a session of its own, and pipes of text."""

    def __init__(self, requests, command, stdout, stderr, env, errors):
        self.args, self.stdout, self.stderr, ours = command[_DAEMON.index("mesh") :], None, None, []

        def pipe():
            reader, writer = os.pipe()
            ours.append(writer)
            return open(reader, errors=errors), writer

        if stdout == subprocess.PIPE:
            self.stdout, stdout = pipe()
        if stderr == subprocess.PIPE:
            self.stderr, stderr = pipe()
        stdout = 1 if stdout is None else stdout if isinstance(stdout, int) else stdout.fileno()
        self._start(requests, [stdout, stdout if stderr == subprocess.STDOUT else stderr], "w", env)
        for writer in ours:
            os.close(writer)


def _fork_daemons(lanes):
    """Whatever is not started just as `_Daemon` expects gets a real Popen."""
    servers = itertools.cycle([socket.socket(fileno=lane) for lane in lanes])
    taken, fixed = (
        ("stdout", "stderr", "env", "errors"),
        {"stdin": subprocess.PIPE, "start_new_session": True},
    )

    class Popen(subprocess.Popen):
        def __new__(cls, args, *more, **options):
            given = {name: options.get(name) for name in taken}
            if args[: len(_DAEMON)] == _DAEMON and not more and options == given | fixed:
                return _Daemon(next(servers), args, **given)
            return super().__new__(cls)

    subprocess.Popen = Popen


def _become_daemon(env):
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    # As under -P and -u.
    del sys.path[0]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=True)


class _Server:
    def __init__(self, env, folder):
        self.surroundings = env, folder
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Forks keep its sys.stdout, and one that was made for a file would try to seek in a pipe.
        streams = {"stdin": theirs, "stdout": subprocess.PIPE}
        with theirs:
            self._process = subprocess.Popen([sys.executable, "-m", __name__], env=env, **streams)
        self._process.stdout.close()
        atexit.register(self.close)

    def close(self):
        """Its forks live on."""
        self.requests.close()
        self._process.wait()


def _server(lane, env):
    """Imports read the environment, so a change to it needs a new server."""
    surroundings = {name: value for name, value in env.items() if name != "PYTEST_CURRENT_TEST"}, os.getcwd()
    if lane in _servers and _servers[lane].surroundings != surroundings:
        _servers.pop(lane).close()
    if lane not in _servers:
        _servers[lane] = _Server(*surroundings)
    return _servers[lane]


def _serve():
    """Returns only in a fork, with its arguments."""
    from mesh.peers.tether import ONE_BLAS_THREAD

    gc.disable()
    os.environ.setdefault(*ONE_BLAS_THREAD)
    for name in _IMPORTS:
        importlib.import_module(f"mesh.{name}")
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, 1 << 17, 4 + _LANES)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    reports, streams, lanes = descriptors[0], descriptors[1:4], descriptors[4:]
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    if pid := os.fork():
        _watch(pid, reports)
    os.close(reports)
    arguments, daemon_env = json.loads(request)
    if daemon_env:
        _become_daemon(daemon_env)
    if lanes:
        for lane in lanes:
            os.set_inheritable(lane, False)
        _fork_daemons(lanes)
    return arguments


def _watch(pid, reports):
    """Report the fork's id and its end. Until that is heard it stays unreaped, and keeps its id."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.closerange(0, 3)
        os.write(reports, b"%d" % pid)
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os.write(reports, b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
        os.read(reports, 1)
        os.waitpid(pid, 0)
    finally:
        os._exit(0)


if __name__ == "__main__":
    sys.argv = _serve()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
