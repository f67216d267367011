"""A pair in two network namespaces, whose cable is pulled."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.daemons import MESH, environment, eventually
from tests.support.jobs import undisturbed

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture
def hosts():
    """Two namespaces, joined to each other and to nothing else."""
    names = [f"mesh-test-{os.getpid()}-{rank}" for rank in range(2)]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode
    ):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", name, "link", "set", "cable", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.parametrize("any_job", ["cubic", pytest.param("network", marks=pytest.mark.slow)], indirect=True)
def test_both_sides_of_a_partition_reach_the_same_bits(hosts, make_group, any_job, tmp_path):
    def command(rank, *arguments):
        where = "--to", group.endpoints[rank], "--keys", keys
        line = ["ip", "netns", "exec", hosts[rank], *MESH, *arguments, *where]
        return subprocess.run(line, capture_output=True, text=True, env=environment())

    def until(rank, condition):
        def look():
            answer = command(rank, "status", "--json").stdout
            return answer and condition(status := json.loads(answer)) and status

        return eventually(look)

    subprocess.run([*MESH, "keygen", keys := tmp_path / "keys"], check=True, env=environment())
    endpoints = [f"tcp://{address}:7700" for address in ADDRESSES]
    group = make_group(2, any_job, endpoints=endpoints, start=False, on_loss="cover", timeout=1, keys=keys)
    for rank, host in enumerate(hosts):
        # Each binds every interface, which is not the address that it advertises.
        group.start(rank, prefix=("ip", "netns", "exec", host), bind="tcp://0.0.0.0:7700")
    for rank in group.ranks:
        until(rank, lambda status: status["state"] == "idle")
    command(0, "init", "--shards=4").check_returncode()
    until(1, lambda status: status["step"] > 50)
    ip("-n", hosts[0], "link", "set", "cable", "down")
    for rank in group.ranks:
        cut = until(rank, lambda status, other=1 - rank: status["covering"] == [other])["step"]
        until(rank, lambda status, cut=cut: status["step"] > cut + 100)
    assert "rank 1 is away" in command(0, "set-lr", "0.1").stderr
    ip("-n", hosts[0], "link", "set", "cable", "up")
    for rank in group.ranks:
        until(rank, lambda status: not status["covering"])
    command(1, "pause").check_returncode()
    first = until(0, lambda status: status["state"] == "paused" and status["agreed_step"] == status["step"])
    assert until(1, lambda status: status["step"] == first["step"])["digest"] == first["digest"]
    assert first["digest"] == undisturbed(any_job, first["step"], 4)
