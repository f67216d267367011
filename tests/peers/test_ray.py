"""A real Ray cluster of two nodes, inside a network namespace that has no route out."""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import psutil
import pytest

from mesh.errors import MeshError
from mesh.peers.launch.launcher import Launch
from mesh.peers.store import checkpoints
from tests.support.daemons import MESH, environment, eventually, free_port, mesh
from tests.support.jobs import undisturbed
from tests.support.samples import SNAPSHOT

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
            assert len(survivor := cluster.daemons(HEAD)) == len(cluster.daemons(WORKER)) == 1
            cluster.call(*MESH, "resume", *control)
            cluster.kill_node(WORKER)
            output, log = driver.communicate(timeout=200)
        finally:
            driver.kill()
    assert driver.returncode == 0 and "Ray worker or node was lost" in log, log
    result, rates = json.loads(output), [(19_000, 0.0002)]
    assert result["digest"] == undisturbed(job, 20_000, rates=rates) and result["restarts"] == 1
    assert all(peer.startswith(f"tcp://{HEAD}:") for peer in result["peers"][0]["peers"])
    assert survivor[0].pid in [status["pid"] for status in result["peers"]]
    assert eventually(lambda: not cluster.daemons(HEAD))
    resumed = json.loads(cluster.call(*command, "--steps", 20_100, "--peers", 1))
    assert resumed["peers"][0]["counters"]["steps"] == 100
    assert json.loads(mesh("verify", tmp_path / "out", "--json"))["digest"] == resumed["digest"]


def test_a_cluster_that_is_not_there():
    assert "cannot reach a Ray cluster" in mesh("run", "--ray", f"127.0.0.1:{free_port()}", fails=True)
    assert "HOST:PORT, or auto" in mesh("run", "--ray", "head", fails=True)
    assert "one host" in mesh("run", "--ray", "auto", "--link", "shm", fails=True)


@pytest.fixture
def slots(tmp_path, monkeypatch):
    """A launcher, and its two hosts with a checkpoint each. Ray's calls are made in this process."""
    from mesh.peers.launch import ray_launcher

    def actor(host):
        def method(name):
            return SimpleNamespace(remote=lambda *given: lambda: getattr(host, name)(*given))

        return SimpleNamespace(**{name: method(name) for name in ("poll", "state", "stop", "close")})

    monkeypatch.setattr(ray_launcher.ray, "get", lambda call, timeout=None: call())
    monkeypatch.setattr(ray_launcher.ray, "wait", lambda calls, **_: ([call() for call in calls], []))
    monkeypatch.setattr(ray_launcher, "_COLLECT_EVERY_S", 0)
    launch = Launch(["cpu"] * 2, 1, [[], []], [tmp_path / "0", tmp_path / "1"], None, 0, tmp_path)
    launcher, hosts = ray_launcher.RayLauncher(launch, "auto"), [ray_launcher.Host({}, {}) for _ in range(2)]
    for rank, host in enumerate(hosts):
        checkpoints.write(host._state, 1, SNAPSHOT)
        launcher._hosts[rank] = actor(host)
    yield launcher, hosts
    for host in hosts:
        host.close()


def break_copies(*hosts):
    from ray.exceptions import GetTimeoutError

    def state(_known):
        raise GetTimeoutError("Get timed out")

    for host in hosts:
        host.state = state


def test_each_failed_copy_warns_and_the_loss_of_the_last_fails(slots, caplog):
    launcher, hosts = slots
    break_copies(*hosts)
    launcher.check(restart=True)
    with pytest.raises(MeshError, match="no peer's last state came back"):
        launcher.close()
    assert caplog.text.count("cannot copy the state of rank 1") == 2 and "Get timed out" in caplog.text


def test_one_peers_last_copy_is_enough(slots, tmp_path, caplog):
    launcher, _ = slots
    (tmp_path / "0").touch()
    launcher.close()
    assert "cannot copy the state of rank 0" in caplog.text and checkpoints.listing(tmp_path / "1")


def test_a_lost_copy_does_not_hide_what_ended_the_run(slots):
    launcher, hosts = slots
    break_copies(*hosts)
    with pytest.raises(MeshError, match="diverged"), contextlib.closing(launcher):
        raise MeshError("diverged")


def test_a_checkpoint_is_copied_again_only_if_it_was_written_again(slots, tmp_path):
    launcher, hosts = slots
    for is_base in (False, True):
        checkpoints.write(hosts[0]._state, 1, dataclasses.replace(SNAPSHOT, is_base=is_base))
        launcher.check(restart=True)
        ((*_, copy),) = checkpoints.listing(tmp_path / "0")
        assert checkpoints.read(copy).is_base == is_base
    inode = copy.stat().st_ino
    launcher.check(restart=True)
    assert copy.stat().st_ino == inode
