"""Run `python -m MODULE ...` as a fork of a server that has made the imports, which are most of a start.

A fork is a process like any other, with its own signals, files and exit status. But it has its server's
hash seed, command line and limits, and it is not our child. MESH_TEST_FORK=0 starts every process afresh.
"""

import atexit
import gc
import importlib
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


def is_wanted():
    """The benchmarks share these helpers, and must measure whole processes."""
    return "PYTEST_CURRENT_TEST" in os.environ and os.environ.get("MESH_TEST_FORK") != "0"


class Fork:
    """As much of a Popen as the tests use. Its input is a pipe, and its outputs are descriptors."""

    def __init__(self, arguments, env, stdout=1, stderr=2, lane=0):
        self.args, self.returncode = list(map(str, arguments)), None
        requests = _server(lane % _LANES, env).requests
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        stdin, self.stdin = map(open, os.pipe(), ("rb", "wb"))
        with theirs, stdin:
            descriptors = stdin.fileno(), stdout, stderr, theirs.fileno()
            socket.send_fds(requests, [json.dumps(self.args).encode()], descriptors)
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
            request, descriptors, *_ = socket.recv_fds(requests, 1 << 17, 4)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    *streams, reports = descriptors
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    if pid := os.fork():
        _watch(pid, reports)
    os.close(reports)
    return json.loads(request)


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
