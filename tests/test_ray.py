"""A real Ray cluster of two nodes, inside a network namespace that has no route out."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.daemons import MESH, environment, eventually, free_port, mesh
from tests.jobs import undisturbed

pytestmark = pytest.mark.needs("ray")
HEAD, WORKER = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HEAD}:6379"
QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}


class Cluster:
    def __init__(self, name, folder):
        self.name, self.folder, self.nodes = name, folder, {}
        own = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        }
        self.options = {"env": environment(**own, TMPDIR=folder), "text": True}

    def popen(self, *command, **options):
        return subprocess.Popen(
            ["ip", "netns", "exec", self.name, *map(str, command)], **self.options, **options
        )

    def call(self, *command):
        with self.popen(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output

    def add_node(self, address, *arguments):
        ray = sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"
        sizes = "--num-cpus=2", "--num-gpus=0", f"--object-store-memory={100 << 20}"
        self.nodes[address] = node = self.popen(
            *ray, *sizes, f"--node-ip-address={address}", *arguments, stdout=subprocess.PIPE
        )
        assert any("Ray runtime started" in line for line in node.stdout)

    def kill_node(self, address):
        node = self.nodes.pop(address)
        for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.communicate()

    def daemons(self, address):
        found = psutil.Process(self.nodes[address].pid).children(recursive=True)
        return [p for p in found if p.status() != psutil.STATUS_ZOMBIE and "--tethered" in p.cmdline()]


@pytest.fixture
def cluster():
    name = f"mesh-ray-{os.getpid()}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        pytest.skip("needs root and iproute2, for a network namespace")
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(name, folder)
        try:
            cluster.call("ip", "link", "set", "lo", "up")
            for address in (HEAD, WORKER):
                cluster.call("ip", "address", "add", f"{address}/32", "dev", "lo")
            assert not cluster.call("ip", "route")
            head = "--head", "--port=6379", "--include-dashboard=false"
            cluster.add_node(HEAD, *head, f"--system-config={json.dumps(QUICK_TO_NOTICE)}")
            cluster.add_node(WORKER, f"--address={ADDRESS}")
            yield cluster
        finally:
            for address in list(cluster.nodes):
                cluster.kill_node(address)
            subprocess.run(["ip", "netns", "delete", name], check=True)


def test_a_run_survives_a_lost_node_and_comes_back_whole(cluster, job, tmp_path):
    command = *MESH, "run", job, "--ray", ADDRESS, "--out", tmp_path / "out", "--json"
    with cluster.popen(*command, "--steps", 20_000, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as driver:
        try:
            *_, keys, endpoint = next(line for line in driver.stderr if "mesh monitor" in line).split()
            control = "--to", endpoint, "--keys", keys
            cluster.call(*MESH, "pause", *control)
            cluster.call(*MESH, "set-lr", 0.0002, "--at-step", 19_000, *control)
            assert len(cluster.daemons(HEAD)) == len(cluster.daemons(WORKER)) == 1
            cluster.call(*MESH, "resume", *control)
            cluster.kill_node(WORKER)
            output, log = driver.communicate(timeout=200)
        finally:
            driver.kill()
    assert driver.returncode == 0 and "Ray worker or node was lost" in log, log
    result, rates = json.loads(output), [(19_000, 0.0002)]
    assert result["digest"] == undisturbed(job, 20_000, rates=rates) and result["restarts"] == 1
    assert all(peer.startswith(f"tcp://{HEAD}:") for peer in result["peers"][0]["peers"])
    assert eventually(lambda: not cluster.daemons(HEAD))
    resumed = json.loads(cluster.call(*command, "--steps", 20_100, "--peers", 1))
    assert resumed["peers"][0]["counters"]["steps"] == 100
    assert json.loads(mesh("verify", tmp_path / "out", "--json"))["digest"] == resumed["digest"]


def test_a_cluster_that_is_not_there():
    assert "cannot reach a Ray cluster" in mesh("run", "--ray", f"127.0.0.1:{free_port()}", fails=True)
    assert "HOST:PORT, or auto" in mesh("run", "--ray", "head", fails=True)
    assert "one host" in mesh("run", "--ray", "auto", "--link", "shm", fails=True)
