"""Groups on hosts that have only IPv6, or several interfaces. Each host is a network namespace."""

import json
import subprocess
import sys

import pytest

from mesh.errors import BadValue
from mesh.peers.net.addresses import check_endpoint, expand_wildcard
from tests.support.daemons import MESH, environment, eventually
from tests.support.hosts import hosts
from tests.support.jobs import undisturbed
from tests.support.tasks import slurm_variables, task_maker

make_task = pytest.fixture(task_maker)


def without_ipv4(*machines):
    for host in machines:
        host.ip("address", "delete", "127.0.0.1/8", "dev", "lo")


@pytest.fixture
def srun(make_task, tmp_path):
    def start(machines, *arguments, per_node=1):
        command = "-m", "mesh", "run", "--cluster=slurm", "--out", tmp_path / "out", "--shards=4", "--json"
        return [
            make_task([*command, *arguments], slurm_variables(rank, len(machines), per_node), host)
            for rank, host in enumerate(machines)
        ]

    return start


def hosts_of(result):
    return [endpoint.removeprefix("tcp://").rpartition(":")[0] for endpoint in result["peers"][0]["peers"]]


def test_spellings():
    with pytest.raises(BadValue, match="an IPv6 address goes in brackets"):
        check_endpoint("tcp://fd00::1:7700")
    endpoints = "tcp://[fd00::1]:1", "tcp://10.0.0.1:1", "ipc:///0"
    assert [expand_wildcard("*:9", own) for own in endpoints] == ["[::]:9", "*:9", "*:9"]


def test_tasks_pass_over_interfaces_that_lead_nowhere(srun):
    with hosts(2) as (one, two):
        for host in (one, two):
            host.add_dead_end("docker0", "172.17.0.1/16")
        one.connect(two, "cable", "fd00:78::1/64", "fd00:78::2/64")
        first, second = srun([one, two], "--steps=100")
        assert first.result()["digest"] == undisturbed(None, 100, 4) and second.result() is None
        assert hosts_of(first.result()) == ["[fd00:78::1]", "[fd00:78::2]"]


@pytest.mark.slow
def test_the_network_is_one_that_all_reach_or_the_one_that_is_named(srun):
    with hosts(2) as (one, two):
        one.add_dead_end("near", "10.76.0.1/24")
        one.connect(two, "slow", "10.77.0.1/24", "10.77.0.2/24")
        one.connect(two, "fast", "10.78.0.1/24", "10.78.0.2/24")
        # Task 1 reaches every address of task 0's, as it has the same host.
        tasks = srun([one, one, two], "--steps=50")
        assert hosts_of(tasks[0].result()) == ["10.77.0.1", "10.77.0.1", "10.77.0.2"]
        result = srun([one, two], "--steps=100", "--interface=absent0,fast", "--port=7700")[0].result()
        assert result["peers"][0]["peers"] == ["tcp://10.78.0.1:7700", "tcp://10.78.0.2:7701"]
        assert result["digest"] == undisturbed(None, 100, 4)
        first, second = srun([one, two], "--interface=near", "--start-timeout=15")
        assert "rank 1 have not come" in first.failure()
        assert "does not answer at tcp://10.76.0.1:" in second.failure()
        two.ip("route", "add", "10.76.0.0/24", "via", "10.77.0.1")
        assert all("no interface 'near'" in task.failure() for task in srun([one, two], "--interface=near"))


@pytest.mark.slow
def test_a_task_behind_a_firewall_is_named(srun):
    with hosts(2) as (one, two):
        one.connect(two, "cable", "10.78.0.1/24", "10.78.0.2/24")
        one.ip("rule", "add", "to", "10.78.0.2", "ipproto", "tcp", "dport", "7701", "prohibit")
        for task in srun([one, two], "--port=7700"):
            assert "task 0 cannot reach task 1 at tcp://10.78.0.2:7701" in task.failure()


@pytest.mark.slow
def test_tasks_on_hosts_without_ipv4(srun):
    with hosts(2) as (one, two):
        one.connect(two, "cable", "fd00:78::1/64", "fd00:78::2/64")
        without_ipv4(one, two)
        assert hosts_of(srun([one, one], "--steps=50", per_node=2)[0].result()) == ["[::1]"] * 2
        result = srun([one, two], "--steps=100")[0].result()
        assert result["digest"] == undisturbed(None, 100, 4)
        command = *one.prefix, *MESH, "run", "--steps=100", "--shards=4", "--port=7700", "--json"
        assert json.loads(subprocess.check_output(command, env=environment()))["digest"] == result["digest"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "host", "bind"),
    [("fd00:78::{}", "[fd00:78::{}]", "tcp://*:7700"), ("fe80::{}", "[fe80::{}%cable]", None)],
)
def test_daemons_and_their_clients_on_hosts_without_ipv4(make_group, tmp_path, address, host, bind):
    def on_two(*command):
        return subprocess.run(
            [*two.prefix, *command], capture_output=True, text=True, env=environment()
        ).stdout

    def status(rank):
        return json.loads(on_two(*MESH, "status", "--json", "--to", endpoints[rank], "--keys", keys) or "{}")

    subprocess.run([*MESH, "keygen", keys := tmp_path / "keys"], check=True, env=environment())
    endpoints = [f"tcp://{host.format(number)}:7700" for number in (1, 2)]
    with hosts(2) as (one, two):
        one.connect(two, "cable", *(f"{address.format(number)}/64" for number in (1, 2)))
        without_ipv4(one, two)
        group = make_group(2, endpoints=endpoints, start=False, keys=keys, bind=bind, metrics="*:9700")
        for rank, machine in enumerate((one, two)):
            group.start(rank, prefix=machine.prefix)
        eventually(lambda: all(status(rank).get("state") == "idle" for rank in group.ranks))
        on_two(*MESH, "init", "--steps=100", "--to", endpoints[0], "--keys", keys)
        eventually(lambda: all(status(rank)["digest"] == undisturbed(None, 100, 2) for rank in group.ranks))
        assert "on ranks 0, 1" in on_two(*MESH, "monitor", endpoints[0], "--once", "--keys", keys)
        get = f"c = http.client.HTTPConnection({host.format(1)[1:-1]!r}, 9700); c.request('GET', '/')"
        page = on_two(sys.executable, "-c", f"import http.client; {get}; print(c.getresponse().read())")
        assert 'mesh_step{rank="0"} 100' in page
