"""Real daemons under control commands."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from mesh.ops import rate_to_bits
from mesh.peers import AsyncClient, Client, Op, Refused, client
from tests.support.daemons import environment, eventually, mesh
from tests.support.jobs import noise, undisturbed


def test_sixteen_peers_started_in_any_order(make_group):
    group = make_group(16, ipc=True, start=False, timeout=30)
    for rank in sorted(group.ranks, key=lambda rank: rank * 7 % 16, reverse=True):
        group.start(rank)
    group.ready()
    group[11].init(steps=70, shards=13)
    assert group.agree("finished")["digest"] == undisturbed(None, 70, 13)


def test_a_stopped_peer_times_the_round_out_and_changes_no_bits(make_group, any_job):
    group = make_group(2, any_job, timeout=0.5)
    group[0].init(shards=2)
    group.advance(0, 50)
    group.signal(1, signal.SIGSTOP)
    status = group.until(0, lambda s: s["counters"]["timeouts"] >= 2 and s["waiting_s"] > 1)
    assert (status["state"], status["err"], status["pending"]) == ("waiting", 1, 1)
    assert (status["round"], status["waiting_on"]) == (status["step"] + 1, [1])
    assert np.frombuffer(group[0].dump()[0x20:0x2C], "<u4").tolist() == [1, 1, status["round"]]
    with pytest.raises(Refused, match="rank 1 is away"):
        group[0].set_lr(0.1)
    screen = mesh("monitor", group.endpoints[0], "--once")
    assert "unreachable" in screen and f"PENDING ROUND={status['round']}" in screen and "on rank 1" in screen
    group.signal(1, signal.SIGCONT)
    group.advance(0, 200)
    status = group.settle()
    assert (status["err"], status["pending"], status["counters"]["steps"]) == (0, 0, status["step"])
    assert status["digest"] == undisturbed(any_job, status["step"], 2)


def test_the_next_task_resumes_a_round_that_timed_out(make_group):
    group = make_group(timeout=1)
    group[0].init(paused=True)
    assert group[1].task() == 64
    group.signal(1, signal.SIGSTOP)
    assert "round 65 timed out awaiting ranks [1]" in mesh("task", "--to", group.endpoints[0], fails=True)
    assert group[0].task() == 0
    assert group[0].status()["counters"] == {"steps": 64, "timeouts": 2, "inits": 1}
    group.signal(1, signal.SIGCONT)
    group.agree("paused")
    assert group[0].task() == 64
    status = group.agree("paused")
    assert (status["err"], status["pending"]) == (0, 0)
    assert status["digest"] == undisturbed(None, status["step"], 2)


def test_rates_sent_to_two_peers_at_once_hold_alike_on_all(make_group, any_job):
    group = make_group(3, any_job)
    group[0].init(shards=4)
    rates = []
    with ThreadPoolExecutor() as pool:
        for pair in ((0.002, 0.004), (0.003, 0.001)):
            rates += zip(pool.map(lambda r, rate: group[r].set_lr(rate), (0, 2), pair), pair, strict=True)
    group.until(1, lambda status: status["step"] > max(rates)[0])
    status = group.settle()
    # Two entries that name one step hold in the order in which the log has them.
    orders = [
        (*first, *second) for first in (rates[:2], rates[1::-1]) for second in (rates[2:], rates[:1:-1])
    ]
    assert status["digest"] in {undisturbed(any_job, status["step"], 4, order) for order in orders}
    assert status["digest"] != undisturbed(any_job, status["step"], 4)


def test_every_control_command(make_group, tmp_path):
    group = make_group()
    to, other = (("--to", endpoint) for endpoint in group.endpoints)
    assert json.loads(mesh("status", *to, "--json"))["state"] == "idle"
    # It knows that the group has no run only once it has heard its partner.
    eventually(lambda: "send OP_INIT first" in mesh("set-lr", 0.1, *to, fails=True))
    mesh("init", *to, "--paused", "--steps", 1000, "--shards", 3)
    assert mesh("task", *other) == "64\n"
    assert json.loads(mesh("set-lr", 0.01, *other, "--json")) == {"step": 64}
    assert json.loads(mesh("set-lr", 0.02, *to, "--at-step", 500, "--json")) == {"step": 500}
    assert "step 3 has begun" in mesh("set-lr", 0.02, *to, "--at-step", 3, fails=True)
    assert mesh("pause", *to) == "paused at step 64\n"
    mesh("resume", *other)
    group.agree("finished")
    status = json.loads(mesh("status", *other, "--json"))
    assert status.items() >= {"rank": 1, "device": "cpu", "step": 1000, "lr": 0.02, "round": 0}.items()
    assert status["pid"] == group.processes[1].pid
    assert status["digest"] == undisturbed(None, 1000, 3, [(64, 0.01), (500, 0.02)])
    mesh("dump", *to, "--out", tmp_path / "page")
    assert (tmp_path / "page").read_bytes() == group[1].dump()
    assert len(mesh("predict", *to).splitlines()) == 64
    screen = mesh("monitor", *group.endpoints, "--once")
    assert "digests agree at step 1,000 on ranks 0, 1" in screen and "loss (log scale)" in screen
    mesh("stop", *other)
    assert [group.exit_status(rank) for rank in group.ranks] == [0, 0]


def test_ops_by_code(make_group):
    peer = make_group(1)[0]
    assert peer.op(Op.INIT) == 0
    step = peer.pause()
    assert peer.op(Op.SET_LR, rate_to_bits(0.25)) == 0
    assert peer.op(Op.TASK) == 64
    assert peer.op(2) == peer.op(0x100) == 0xFFFFFFFF
    assert peer.status()["digest"] == undisturbed(None, step + 64, 1, [(step, 0.25)])


@pytest.mark.asyncio
async def test_the_asyncio_client(make_group, job, tmp_path):
    group = make_group(2, job)
    first, second = map(AsyncClient, group.endpoints)
    await first.init(paused=True)
    assert await second.set_lr(0.01) == 0
    assert await first.task() == 64
    statuses = await asyncio.gather(first.status(), second.status())
    assert {status["digest"] for status in statuses} == {undisturbed(job, 64, rates=[(0, 0.01)])}
    x = noise(1, 130, 7)
    accuracy = ((await second.predict(x)).argmax(axis=1) == x[:, :3].argmax(axis=1)).mean()
    assert (await first.evaluate())["test_accuracy"] == accuracy > 0.8
    await first.export(tmp_path / "model")
    np.save(tmp_path / "x.npy", x)
    live = mesh("predict", "--to", group.endpoints[0], tmp_path / "x.npy", "--json")
    assert mesh("predict", tmp_path / "model", tmp_path / "x.npy", "--json") == live


def test_idle_and_waiting_peers_sleep(make_group):
    idle, waiting = make_group(1), make_group()
    waiting[0].init()
    waiting.advance(0, 10)
    waiting.signal(1, signal.SIGSTOP)
    processes = [psutil.Process(group.processes[0].pid) for group in (idle, waiting)]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(2)
    assert max(sum(p.cpu_times()[:2]) - used for p, used in zip(processes, before, strict=True)) < 0.4


def test_control_commands_import_nothing_heavy(make_group):
    command = [sys.executable, "-X", "importtime", "-m", "mesh", "status", "--to", make_group(1).endpoints[0]]
    report = subprocess.run(command, capture_output=True, text=True, check=True, env=environment()).stderr
    imported = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "zmq" in imported and not imported & {"numba", "numpy", "duckdb", "asyncio"}


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_client_that_runs_again_only_after_the_daemon_has_exited_gets_its_answer(
    make_group, monkeypatch, host
):
    group, send = make_group(1), client._try_send
    monkeypatch.setattr(client, "_try_send", lambda *what: send(*what) and group.exit_status(0) == 0)
    Client(group.endpoints[0].replace("127.0.0.1", host), timeout=30).stop()
    assert group.exit_status(0) == 0
