"""A daemon among greedy clients, awkward names and few file descriptors."""

import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
import zmq

from mesh.errors import MeshError
from mesh.limits import MAX_REQUEST_BYTES
from mesh.peers.net.keys import Keys, generate
from mesh.peers.net.link import Link
from mesh.peers.net.watchdog import Watchdog
from tests.support.daemons import PATIENCE_S, environment, eventually, free_endpoint, free_port, mesh
from tests.support.jobs import ROOT


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["tcp", "ipc", "curve"])
def door(request, stack, tmp_path_factory):
    """A Link that nobody reads yet, a plain DEALER, and the monitor of that one's hang-ups."""
    folder, keys = tmp_path_factory.mktemp("door"), None
    if request.param == "curve":
        generate(folder)
        keys = Keys(folder)
    endpoint = f"ipc://{folder}/0" if request.param == "ipc" else free_endpoint()
    link = stack.enter_context(closing(Link(endpoint, keys, False, 5.0)))
    context = zmq.Context()
    stack.callback(context.destroy, 0)
    dealer = context.socket(zmq.DEALER)
    hang_ups = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    stack.callback(dealer.disable_monitor)
    if keys:
        keys.dial(dealer)
    dealer.connect(endpoint)
    return link, dealer, hang_ups


def test_a_request_in_many_parts_is_cut_off_even_if_nobody_reads(door):
    link, dealer, hang_ups = door
    dealer.send_multipart([bytes(MAX_REQUEST_BYTES)] * 256, copy=False)
    eventually(lambda: hang_ups.poll(0) or link.ready(0, False)[0], 20)
    dealer.send(b"next")
    assert eventually(link.next_call).frame == b"next"


def test_whole_requests_may_queue_up_and_go_on_for_ever(door):
    link, dealer, hang_ups = door
    request = bytes(2 * MAX_REQUEST_BYTES - 64)
    for _ in range(24):
        dealer.send(request, copy=False)
    assert not hang_ups.poll(500)
    for _ in range(24):
        assert eventually(link.next_call, 20).frame == request
    assert not link.next_call() and not hang_ups.poll(100)


def dial_plainly(endpoint):
    is_ipc = endpoint.startswith("ipc://")
    plain = socket.socket(socket.AF_UNIX if is_ipc else socket.AF_INET)
    # The daemon may hang up before this returns.
    with suppress(BrokenPipeError, ConnectionResetError):
        plain.connect(endpoint[6:] if is_ipc else ("127.0.0.1", int(endpoint.rpartition(":")[2])))
    plain.settimeout(PATIENCE_S)
    return plain


@pytest.mark.parametrize("ipc", [False, True])
def test_a_daemon_hangs_up_on_an_unfinished_request_of_over_8_mib(make_group, ipc):
    group = make_group(1, ipc=ipc)
    with dial_plainly(group.endpoints[0]) as plain:
        # ZMTP 1.0, which needs no greeting: an empty name, a whole message, and parts without an end.
        plain.sendall(b"\x01\x00" + b"\x02\x00?")
        group[0].status()
        part = b"\xff" + (1 + (1 << 16)).to_bytes(8, "big") + b"\x01" + bytes(1 << 16)
        plain.sendall(part * 120)
        time.sleep(0.3)
        assert "hung up" not in group.log(0)
        with pytest.raises(ConnectionError):
            # What came before the watchdog first saw this connection is not counted.
            plain.sendall(part * 140)
            while plain.recv(4096):
                pass
            raise ConnectionAbortedError
    eventually(lambda: "hung up on a client: its request has over 8 MiB" in group.log(0))
    assert group[0].status()["state"] == "idle"


def test_small_parts_that_trickle_in_keep_no_read_buffers(make_group, stack):
    group = make_group(1)
    daemon = psutil.Process(group.processes[0].pid)
    plain = stack.enter_context(dial_plainly(group.endpoints[0]))
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The greeting of ZMTP 2.0, from a DEALER with no name.
    plain.sendall(b"\xff" + bytes(8) + b"\x7f\x01\x05\x00\x00")
    before = daemon.memory_info().rss
    for _ in range(5000):
        plain.sendall(b"\x01\x28" + bytes(40))
        time.sleep(1e-4)
    assert daemon.memory_info().rss - before < 8 << 20


def test_the_watchdog_spares_whatever_has_taken_a_connections_number(stack):
    context = stack.enter_context(zmq.Context())
    router = stack.enter_context(context.socket(zmq.ROUTER))
    router.maxmsgsize, router.rcvhwm = 1000, 1
    # A hang-up for a change of routes, among others, has no event. This one sees none at all.
    monitor = router.monitor
    object.__setattr__(
        router, "monitor", lambda to, what: monitor(to, what and what & ~zmq.EVENT_DISCONNECTED)
    )
    stack.callback(Watchdog(router, False).close)
    router.bind(endpoint := free_endpoint())
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    sender = stack.enter_context(socket.create_connection(server.getsockname()))
    bystander = stack.enter_context(server.accept()[0])
    for _ in range(1024):
        sender.sendall(bytes(1000))
        bystander.recv(1000, socket.MSG_WAITALL)
    with zmq.Context() as other, other.socket(zmq.DEALER) as dealer:
        dealer.connect(endpoint)
        dealer.send(b"hello")
        number = router.recv_multipart(copy=False)[1].get(zmq.SRCFD)
        time.sleep(0.1)
    while os.path.exists(f"/proc/self/fd/{number}"):
        pass
    stack.callback(os.close, os.dup2(bystander.fileno(), number))
    time.sleep(0.2)
    bystander.sendall(b"alive")
    assert sender.recv(5) == b"alive"


class Hosts:
    """The names that tests/support/resolver.c knows."""

    def __init__(self, library, folder):
        self._file, self.stalled = folder / "hosts", folder / "stalled"
        variables = {"LD_PRELOAD": library, "TEST_HOSTS": self._file, "TEST_STALLED": self.stalled}
        self.prefix = ("env", *(f"{name}={value}" for name, value in variables.items()))
        self.environment = environment(**variables)

    def write(self, *lines):
        draft = self._file.with_suffix(".new")
        draft.write_text("\n".join(lines))
        draft.replace(self._file)


@pytest.fixture
def hosts(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    library = tmp_path / "resolver.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/resolver.c", "-ldl"], check=True
    )
    return Hosts(library, tmp_path)


def test_a_lost_peers_name_stalls_nobody_and_may_come_back_elsewhere(make_group, hosts):
    group = make_group(3, start=False, on_loss="cover", timeout=0.5)
    port = group.endpoints[2].rpartition(":")[2]
    group.options["peers"] = ",".join([*group.endpoints[:2], f"tcp://third.test:{port}"])
    hosts.write("third.test 127.0.0.1")
    for rank in group.ranks:
        group.start(rank, prefix=hosts.prefix)
    group.ready()
    group[0].init()
    group.advance(2, 10)
    group.kill(2)
    group.until(0, lambda status: status["covering"] == [2])
    hosts.write("third.test 127.0.0.2")
    group.endpoints[2] = f"tcp://127.0.0.2:{port}"
    group.start(2, prefix=hosts.prefix)
    for rank in group.ranks:
        group.until(rank, lambda status: status["state"] == "running" and not status["covering"])
    hosts.write("third.test stall")
    group.kill(2)
    eventually(hosts.stalled.exists)
    group.advance(0, 1000)
    assert group.settle(0, 1)["covering"] == [2]
    group.signal(0, signal.SIGTERM)
    assert group.exit_status(0) == 0


def test_a_name_may_have_only_ipv6_or_several_addresses(make_group, hosts):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6")
    hosts.write("six.test ::1", *(f"both.test {host}" for host in ("127.0.0.1", "::1", "127.0.0.2")))
    ports = free_port(), free_port()
    named = f"tcp://six.test:{ports[0]}", f"tcp://both.test:{ports[1]}"
    group = make_group(endpoints=[f"tcp://[::1]:{port}" for port in ports], start=False)
    group.start(0, prefix=hosts.prefix, peers=",".join(named))
    group.start(1, prefix=hosts.prefix, peers=",".join(named), bind=group.endpoints[1])
    group.ready()
    mesh("init", "--steps=10", "--to", named[0], env=hosts.environment)
    group.agree("finished")
    assert "finished" in mesh("status", "--to", named[1], env=hosts.environment)
    assert "--bind" not in group.log(0)


@pytest.mark.parametrize(("line", "cause"), [("", "does not resolve"), ("a.test stall", "has not resolved")])
def test_a_client_names_the_name_that_fails(hosts, line, cause):
    hosts.write(line)
    call = "from mesh.peers import Client; Client('tcp://a.test:7700', timeout=0.5).status()"
    done = subprocess.run(
        [sys.executable, "-c", call], capture_output=True, env=hosts.environment, timeout=20
    )
    assert f"Unreachable: cannot dial tcp://a.test:7700: the name 'a.test' {cause}" in done.stderr.decode()


def test_a_peer_whose_name_is_loopback_says_so(make_group, hosts):
    alone = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    if not shutil.which("unshare") or subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    hosts.write("here.test 127.0.1.1", "there.test 10.77.0.2")
    group = make_group(endpoints=["tcp://here.test:7700", "tcp://there.test:7700"], start=False)
    group.start(0, prefix=(*alone, *hosts.prefix))
    eventually(lambda: "listening on" in group.log(0))
    eventually(
        lambda: re.search(r"rank 1 is on another host.* tcp://127.0.1.1:7700.*--bind", group.log(0)), 10
    )
    assert "listening on tcp://127.0.1.1:7700" in group.log(0)


def limited(soft, hard):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < hard:
        pytest.skip(f"needs a hard limit of {hard} file descriptors")
    return "sh", "-c", f'ulimit -Sn {soft} && ulimit -Hn {hard} && exec "$@"', "sh"


def test_too_few_descriptors_get_one_line_and_the_number_in_it_is_enough(make_group):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (28, 28))

    (line,) = mesh("run", "--peers=5", "--steps=100", fails=True, preexec_fn=lower).splitlines()
    assert re.search(r"needs \d+ file descriptors, but the hard limit is 28", line)
    group = make_group(64, ipc=True, start=False)
    group.start(0, prefix=limited(128, 128))
    needed = int(re.search(r"needs (\d+) file descriptors", group.refusal(0))[1])
    group.start(0, prefix=limited(28, needed))
    group.ready(0)
    # Each of the other ranks would add two connections each way.
    assert psutil.Process(group.processes[0].pid).num_fds() + 4 * 63 < needed * 2 / 3


def test_a_link_that_runs_out_of_descriptors_says_so_and_closes(stack):
    link = stack.enter_context(closing(Link(free_endpoint(), None, False, 5.0)))
    # With room for just one socket more, the line's monitor cannot be opened.
    with ExitStack() as hoard:
        sockets = []
        with pytest.raises(zmq.ZMQError):
            while True:
                sockets.append(hoard.enter_context(link._context.socket(zmq.PAIR)))
        sockets[0].close()
        time.sleep(0.1)
        with pytest.raises(MeshError, match=r"cannot dial rank 1 .*: Too many open files"):
            link.dial(1, free_endpoint(), 1)


@pytest.mark.parametrize(("ipc", "limit"), [(False, 128), (True, 4096)])
def test_a_crowd_of_clients_leaves_a_daemon_its_files(make_group, stack, ipc, limit):
    prefix, limits = limited(64, limit), resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 6000:
        pytest.skip("needs a hard limit of 6000 file descriptors")
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    resource.setrlimit(resource.RLIMIT_NOFILE, (6000, limits[1]))
    group = make_group(1, ipc=ipc, start=False)
    group.start(0, prefix=prefix)
    group.ready()
    with ExitStack() as crowd:
        for _ in range(limit * 5 // 4):
            crowd.enter_context(dial_plainly(group.endpoints[0]))
        eventually(lambda: "too many are connected" in group.log(0))
        eventually(lambda: psutil.Process(group.processes[0].pid).num_fds() < limit * 3 / 4)
    group[0].init(steps=10)
    group.agree("finished")
