"""Shared memory and reduce-scatter, with real daemons."""

import os
import signal
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from mesh.messages import Gradients, Hello
from mesh.peers.net.pacer import Flow, Pacer
from mesh.peers.net.shared_memory import SharedPages
from tests.support.daemons import run
from tests.support.jobs import MLP, WIDE, undisturbed, write_job

GPU_PAIRS = [pytest.param(devices, 2, marks=pytest.mark.gpu) for devices in ("cuda,cpu", "cuda,cuda")]


@pytest.mark.parametrize(
    ("devices", "shards"), [("cpu,cpu", 2), ("cpu,cpu,cpu", 7), ("cpu,cpu,cpu", 2), *GPU_PAIRS]
)
def test_the_cubic_over_shared_memory(devices, shards):
    def files():
        """joblib's semaphores come and go with other tests."""
        return {name for name in os.listdir("/dev/shm") if not name.startswith("sem.loky-")}

    before = files()
    result = run(None, "--link", "shm", "--device", devices, "--shards", shards, "--steps", 5000)
    assert result["digest"] == undisturbed(None, 5000, shards) and files() == before


@pytest.mark.parametrize("link", ["zmq", "shm"])
@pytest.mark.parametrize(
    ("peers", "layers"), [(3, WIDE), (6, WIDE), (2, [WIDE[0], {"type": "dense", "units": 200}, *MLP])]
)
def test_large_gradients(tmp_path, link, peers, layers, device):
    job = write_job(tmp_path, layers)
    devices = ",".join([device, *["cpu"] * (peers - 1)])
    result = run(job, "--link", link, "--device", devices, "--steps", 30, "--timeout", 60)
    assert result["digest"] == undisturbed(job, 30)
    assert not any(peer["counters"]["timeouts"] for peer in result["peers"])


def test_shared_memory_keeps_timeouts_and_control_and_is_private(make_group, device):
    group = make_group(2, start=False, link="shm", timeout=0.3)
    group.start(0, device=device)
    group.start(1)
    group.ready()
    group[0].init()
    group.advance(0, 10_000)
    group.signal(1, signal.SIGSTOP)
    status = group.until(0, lambda status: status["counters"]["timeouts"] > 1)
    assert (status["pending"], status["round"], status["waiting_on"]) == (1, status["step"] + 1, [1])
    pages = [
        path
        for path in Path(f"/proc/{status['pid']}/fd").iterdir()
        if "memfd:lockstep" in str(path.resolve())
    ]
    assert pages and all(stat.S_IMODE(path.stat().st_mode) == 0o600 for path in pages)
    group.signal(1, signal.SIGCONT)
    group.advance(0, 10_000)
    rates = [(group[1].set_lr(0.001), 0.001)]
    group.until(0, lambda status: status["step"] > rates[0][0] and status["agreed_step"] is not None)
    status = group.settle()
    assert status["digest"] == undisturbed(None, status["step"], 2, rates)


def test_peers_must_agree_on_the_link(make_group):
    group = make_group(2, start=False)
    group.start(0)
    group.ready(0)
    group.start(1, link="shm")
    assert "--link differs: shm here, zmq there" in group.refusal(1)


def test_a_slot_that_was_used_again_is_dropped_and_a_strange_file_is_not_mapped():
    sender, receiver = SharedPages(0, 10, 8192), SharedPages(1, 11, 8192)
    hello = Hello(0, 10, os.getpid(), 0.0, False, {}, sender.descriptor)
    assert "one host" in receiver.attach(replace(hello, boot=12)) and not receiver.attach(hello)
    gradients = Gradients(4, 0, 0, (0, 1), False, b"", bytes(range(256)) * 32)
    reference = sender.deposit(gradients)
    assert len(reference.payload) == 16 and receiver.collect(0, reference) == gradients
    sender.deposit(replace(gradients, step=6, payload=bytes(8192)))
    assert receiver.collect(0, reference) is None
    in_place = replace(gradients, step=7, payload=sender.buffer(7, 8192))
    in_place.payload[:] = gradients.payload
    assert receiver.collect(0, sender.deposit(in_place)) == replace(gradients, step=7)


def test_only_several_connections_on_a_slow_link_nearby_get_small_buffers():
    def flows(count, bytes_per_s, round_trip_us=100, seconds=1):
        return dict.fromkeys(
            range(count), Flow(bytes_per_s * seconds // count, round_trip_us, 10**6 * seconds)
        )

    for spared in (flows(1, 25 * 10**6), flows(3, 10**9), flows(3, 25 * 10**6, 20_000), flows(3, 10**5), {}):
        assert not Pacer().buffers(spared)
    pacer = Pacer()
    assert pacer.buffers(slow := flows(4, 24 * 10**6)) == dict.fromkeys(range(4), 24 << 10)
    assert not pacer.buffers(slow)
    # They grow again with the link.
    assert pacer.buffers(flows(4, 524 * 10**6, seconds=2)) == dict.fromkeys(range(4), 768_000)
