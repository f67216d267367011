"""Network namespaces that stand for hosts. They are joined to each other, and to nothing else."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess

import pytest

_numbers = itertools.count()


class Host:
    def __init__(self):
        self.name = f"mesh-test-{os.getpid()}-host{next(_numbers)}"
        #: Put before a command.
        self.prefix = "ip", "netns", "exec", self.name

    def ip(self, *arguments):
        subprocess.run(["ip", "-n", self.name, *arguments], check=True)

    def add_address(self, interface, address):
        self.ip("address", "add", address, "dev", interface, *["nodad"] * (":" in address))
        self.ip("link", "set", interface, "up")

    def add_dead_end(self, interface, address):
        """An interface that leads to no other host, as a container engine's bridge."""
        self.ip("link", "add", interface, "type", "veth", "peer", "name", f"{interface}-end")
        self.ip("link", "set", f"{interface}-end", "up")
        self.add_address(interface, address)

    def connect(self, other, interface, own_address, other_address):
        self.ip("link", "add", interface, "type", "veth", "peer", "name", interface, "netns", other.name)
        self.add_address(interface, own_address)
        other.add_address(interface, other_address)

    def pids(self):
        return list(map(int, subprocess.check_output(["ip", "netns", "pids", self.name]).split()))


@contextlib.contextmanager
def hosts(count):
    """Whatever still runs on them at the end is killed."""
    with contextlib.ExitStack() as stack:
        made = [Host() for _ in range(count)]
        for host in made:
            command = "ip", "netns", "add", host.name
            if not shutil.which("ip") or subprocess.run(command, capture_output=True).returncode:
                pytest.skip("needs iproute2, and the right to make network namespaces")
            stack.callback(_remove, host)
            host.ip("link", "set", "lo", "up")
        yield made


def _remove(host):
    for pid in host.pids():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    subprocess.run(["ip", "netns", "delete", host.name], check=True)
