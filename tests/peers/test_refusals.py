"""Bad input to daemons gets a message that names the cause, and harms no running group."""

import signal
import socket

import numpy as np
import pytest
import zmq

from mesh import wire
from mesh.limits import MAX_PENDING_REQUESTS, MAX_REQUEST_BYTES
from mesh.messages import Request, WantGradients
from mesh.peers import Refused
from tests.support.daemons import eventually, free_endpoint, mesh
from tests.support.jobs import noise, undisturbed, write_job


@pytest.fixture
def dial():
    with zmq.Context() as context:
        sockets = []

        def connect(endpoint):
            sockets.append(dealer := context.socket(zmq.DEALER))
            dealer.rcvtimeo = 30_000
            dealer.connect(endpoint)
            return dealer

        yield connect
        for dealer in sockets:
            dealer.close(0)


def assert_unharmed(group):
    group.advance(0, 20)
    status = group.settle()
    assert status["digest"] == undisturbed(group.job, status["step"], status["shards"])


def test_bad_requests(make_group, dial):
    group = make_group()
    group[0].init()
    to = "--to", group.endpoints[0]
    for rate in ("-0.1", "nan", "inf", "1e39"):
        assert "finite in float32 and not negative" in mesh("set-lr", rate, *to, fails=True)
    for bits in (0x7FC00000, 0x7F800000, 0xBF800000):
        with pytest.raises(Refused, match="finite in float32 and not negative"):
            group[1].op(3, bits)
    assert "unknown op 7" in mesh("op", 7, *to, fails=True)
    assert "needs a paused run" in mesh("task", *to, fails=True)
    assert "rank 5 is not a member" in mesh("evict", 5, *to, fails=True)
    dealer = dial(group.endpoints[0])
    for frames, cause in [
        ([b""], "malformed"),
        ([b"GET / HTTP/1.1"], "malformed"),
        ([b"LM\x01\x07\xc1"], "malformed"),
        ([b"LM\x01\x07", b"more"], "malformed"),
        ([b"LM\x09\x07\x80"], "protocol version differs: got 9"),
        ([wire.encode(WantGradients(1))], "expected a request"),
        ([bytes(MAX_REQUEST_BYTES + 1)], "oversized"),
        ([wire.encode(Request("a", "statos"))], "did you mean 'status'"),
        ([wire.encode(Request("b", "init", {"shards": 0}))], "shards must be at least 1"),
        ([wire.encode(Request("c", "predict", {"rows": 2, "inputs": b"abcd"}))], "the model takes"),
    ]:
        dealer.send_multipart(frames)
        assert cause in repr(wire.decode(dealer.recv()))
    with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as events:
        dealer.send(bytes(3 * MAX_REQUEST_BYTES))
        assert events.poll(30_000), "a frame far past the limit must end the connection unread"
        dealer.disable_monitor()
    assert_unharmed(group)


def test_a_retried_request_applies_once_and_pending_ones_are_limited(make_group, dial):
    group = make_group(timeout=20)
    dealer = dial(group.endpoints[0])
    for _ in range(2):
        dealer.send(wire.encode(Request("once", "init", {"paused": True})))
        eventually(lambda: wire.decode(dealer.recv()).final)
    assert group[1].status()["counters"]["inits"] == 1
    group.signal(1, signal.SIGSTOP)
    for number in range(MAX_PENDING_REQUESTS + 1):
        dealer.send(wire.encode(Request(str(number), "set_lr", {"rate_bits": 0})))
    assert "64 requests pending" in eventually(lambda: wire.decode(dealer.recv()).error)
    assert group[0].status()["state"] in ("paused", "holding")


def test_addresses(make_group, tmp_path):
    assert "nobody is listening" in mesh("status", "--to", free_endpoint(), fails=True)
    assert "not an address such as" in mesh("status", "--to", "localhost:7700", fails=True)
    peer = "peer", "--state", tmp_path / "state", "--rank"
    assert "twice" in mesh(*peer, 0, "--peers", ",".join([free_endpoint()] * 2), fails=True)
    assert "lists ranks 0 to 0" in mesh(*peer, 1, "--peers", free_endpoint(), fails=True)
    many = ",".join(f"ipc:///tmp/unused{i}" for i in range(65))
    assert "1 to 64 peers" in mesh(*peer, 0, "--peers", many, fails=True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        assert "already in use" in mesh(*peer, 0, "--peers", address, fails=True)
    group = make_group(1, ipc=True)
    assert "already in use" in mesh(*peer, 0, "--peers", group.endpoints[0], fails=True)
    again = "peer", "--state", group.state(0), "--rank", 0, "--peers", free_endpoint()
    assert "in use by another daemon" in mesh(*again, fails=True)
    assert group[0].status()["state"] == "idle"


def test_a_duplicate_rank_is_turned_away(make_group):
    group = make_group()
    group[0].init()
    twin = make_group(endpoints=[group.endpoints[0], free_endpoint()], start=False)
    twin.start(1)
    assert "duplicate rank" in twin.refusal(1)
    assert_unharmed(group)


def test_a_peer_that_differs_is_refused_by_field(make_group, job, tmp_path):
    group = make_group(2, job)
    group[0].init()
    group.advance(0, 10)
    group.kill(1)
    x = noise(1, 130, 7)
    for number, (field, options) in enumerate(
        [
            ("job differs", {"job": None}),
            ("seed differs: 2 here, 1 there", {"job": write_job(tmp_path / "seed", seed=2)}),
            ("optimizer.lr differs", {"job": write_job(tmp_path / "lr", optimizer={"lr": 0.1})}),
            ("data differs", {"job": write_job(tmp_path / "order", x=np.roll(x, 1, axis=0))}),
            ("numerics version differs", {"sabotage": ["numerics", 99]}),
            ("protocol version differs", {"sabotage": ["protocol", 99]}),
        ]
    ):
        group.start(1, state=tmp_path / f"fresh{number}", **options)
        assert field in group.refusal(1)
    group.start(1, job=write_job(tmp_path / "batch", batch=16))
    assert "holds a run of another job: batch differs" in group.refusal(1)
    group.start(1)
    assert_unharmed(group)


def test_a_peer_of_another_run_at_a_members_port_is_ignored(make_group):
    group, stranger = make_group(timeout=0.5), make_group()
    stranger[0].init()
    stranger[0].set_lr(0.1)
    group[0].init()
    stranger.advance(1, 2000)
    stranger.kill(0, 1)
    group.kill(1)
    group.start(1, state=stranger.state(1))
    group.until(0, lambda status: "rank 1 belongs to another run" in status["trouble"])
    group.kill(1)
    group.start(1)
    assert_unharmed(group)


def test_a_diverging_loss_halts_every_peer_before_the_step(make_group):
    group = make_group()
    group[0].init(paused=True)
    group[0].set_lr(1e6)
    group[0].resume()
    status = group.agree("halted")
    assert f"diverged at step {status['step']}" in status["trouble"][0]
    assert status["digest"] == undisturbed(None, status["step"], 2, [(0, 1e6)])
    with pytest.raises(Refused, match="diverged"):
        group[1].resume()
    group[1].init(steps=10)
    assert group.agree("finished")["digest"] == undisturbed(None, 10, 2)


@pytest.mark.no_gpu
def test_without_a_gpu_cuda_is_an_error_and_auto_says_what_it_chose(make_group):
    assert "--device cuda: no usable GPU" in mesh("run", "--device", "cuda", "--steps", 1, fails=True)
    assert "--device auto chose cpu" in make_group(1, device="auto").log(0)


@pytest.mark.gpu
def test_with_a_gpu_auto_takes_it(make_group):
    group = make_group(1, device="auto")
    assert "--device auto chose cuda" in group.log(0) and group[0].status()["device"] == "cuda"
