"""Real daemons join, leave, move and share the shards out while their group trains."""

import json
import re
import shutil
import subprocess

import pytest

from mesh.peers import Client, Refused
from mesh.peers.logs import parse_line
from tests.support.daemons import MESH, environment, eventually, free_endpoint, launched, mesh
from tests.support.jobs import WIDE, undisturbed, write_job


def takes_part(group, rank):
    """Wait until the rank has ended a round with the others."""
    return group.until(
        rank, lambda s: any(steps for path, steps in s.get("paths", {}).items() if path != "alone")
    )


def assert_right(group, job, rates, *ranks, shards=None):
    status = group.settle(*ranks)
    assert status["digest"] == undisturbed(job, status["step"], shards, rates)
    assert not any(
        "mismatch" in group.log(rank) or "Traceback" in group.log(rank) for rank in group.processes
    )
    return status


def export_log(folder, out):
    command = *MESH, "export", folder, "--out", out
    return subprocess.run(command, capture_output=True, text=True, env=environment(), check=True).stderr


def test_from_2_peers_to_5_to_1_to_3_until_no_founder_is_left(make_group, tmp_path):
    job, rates = write_job(tmp_path / "job", WIDE, shards=8), []
    group = make_group(2, job, no_balance=True)

    def set_lr(rank):
        rate = 0.001 / (2 + len(rates))
        rates.append((group[rank].set_lr(rate), rate))

    def kill_and_restart(rank):
        group.kill(rank)
        group.start(rank)
        takes_part(group, rank)

    group[0].init()
    group.advance(0, 10)
    for sponsor in (0, 1, 3):
        takes_part(group, group.join(sponsor))
        set_lr(len(group.endpoints) - 1)
    status = group.until(0, lambda s: all(s["shares"]))
    assert (status["members"], status["shares"]) == ([0, 1, 2, 3, 4], [1, 2, 1, 2, 2])
    assert status["peers"] == group.endpoints and status["counters"]["timeouts"] == 0
    kill_and_restart(0)
    kill_and_restart(3)
    before = group[4].status()["counters"]["timeouts"]
    for rank in (0, 2, 1, 3):
        group.leave(rank)
        set_lr(4)
    status = group.advance(4, 20)
    assert (status["members"], status["counters"]["timeouts"], status["trouble"]) == ([4], before, [])
    assert "going back" not in group.log(4).partition("rank 0 leaves")[2]
    group.kill(4)
    group.start(4)
    group.advance(4, 5)
    for sponsor in (4, 5):
        takes_part(group, group.join(sponsor))
        set_lr(sponsor)
    kill_and_restart(5)
    assert assert_right(group, job, rates, 4, 5, 6)["members"] == [4, 5, 6]
    screen = mesh("monitor", group.endpoints[6], "--once")
    assert "on ranks 4, 5, 6" in screen and "unreachable" not in screen
    group[5].stop()
    assert [group.exit_status(rank) for rank in (4, 5, 6)] == [0, 0, 0]
    assert json.loads(mesh("verify", group.state(6), "--json"))["confirmed"]
    assert "have left their group" in export_log(group.state(0), tmp_path / "stale")
    assert "have left their group" not in export_log(group.state(6), tmp_path / "whole")


@pytest.mark.parametrize("link", ["zmq", "shm"])
def test_the_cubics_compiled_loop_goes_on_with_whoever_is_there(make_group, link):
    group = make_group(2, link=link)
    group[0].init(shards=4)
    takes_part(group, newcomer := group.join(1))
    group.leave(0)
    fused = group[newcomer].status()["paths"]["fused"]
    group.until(newcomer, lambda status: status["paths"]["fused"] > fused)
    assert_right(group, None, [], 1, newcomer, shards=4)


def test_peers_move_with_their_folder_or_without_and_nobody_else_restarts(make_group, job):
    group = make_group(3, job, no_balance=True)
    group[0].init()
    group.advance(0, 10)
    group.kill(1, 2)
    shutil.rmtree(group.state(2))
    group.move(1)
    group.move(2)
    takes_part(group, 1)
    takes_part(group, 2)
    # Its own options still have the old addresses.
    group.kill(0)
    group.start(0, peers=",".join([group.endpoints[0], free_endpoint(), free_endpoint()]))
    assert takes_part(group, 0)["peers"] == group.endpoints
    # A changed entry of its own in --peers is a move too.
    group.kill(0)
    group.endpoints[0] = free_endpoint()
    group.start(0)
    takes_part(group, 0)
    rates = [(group[2].set_lr(0.01), 0.01)]
    assert assert_right(group, job, rates)["peers"] == group.endpoints


def test_a_peer_that_moved_too_early_takes_its_rank_once_the_old_process_has_gone(make_group):
    group = make_group(2)
    group[0].init(paused=True)
    eventually((group.state(1) / "run1-step0.ckpt").exists)
    old = group.processes[1]
    try:
        shutil.copytree(group.state(1), copy := group.folder / "copy")
        group.move(1, state=copy)
        eventually(lambda: "duplicate rank" in group.log(1))
    finally:
        old.kill()
        old.wait()
    group[0].resume()
    assert takes_part(group, 1)["peers"] == group.endpoints


def test_an_address_and_a_folder_serve_again(make_group, job):
    group = make_group(1, job, no_balance=True)
    group[0].init(paused=True)
    group[0].task()
    group.until(first := group.join(0), lambda status: status["step"] == 64)
    # With its folder lost, the same command gets the same rank.
    group.kill(first)
    shutil.rmtree(group.state(first))
    group.start(first)
    assert group.until(first, lambda status: status["step"] == 64 and not status["standby"])["rank"] == first
    rates = [(group[0].set_lr(0.01), 0.01)]
    # After it has left, the same command gets a new one.
    group.leave(first)
    group.start(first)
    assert group.until(first, lambda status: 2 in status.get("members", ()))["rank"] == 2
    group[0].resume()
    assert takes_part(group, first)["members"] == [0, 2]
    assert not assert_right(group, job, rates, 0, first)["trouble"]
    assert re.findall(r"rank (\d): listening", group.log(first)) == ["1", "1", "2"]


def test_a_restart_keeps_to_its_own_group_when_a_stranger_has_the_sponsors_address(make_group):
    ours, strangers = make_group(1), make_group(1)
    for group in ours, strangers:
        group[0].init(shards=4)
    takes_part(ours, newcomer := ours.join(0))
    ours.kill(newcomer)
    ours.start(newcomer, join=strangers.endpoints[0])
    assert takes_part(ours, newcomer)["peers"] == ours.endpoints
    assert strangers[0].status()["members"] == [0]
    assert_right(ours, None, [], 0, newcomer, shards=4)


def test_refusals_name_their_cause_and_leave_the_group_as_it_was(make_group, job, tmp_path):
    mesh("keygen", keys := tmp_path / "keys")
    mesh("keygen", tmp_path / "strange")
    group = make_group(2, job, keys=keys, timeout=1)

    def refusal(**options):
        message = group.refusal(rank := group.join(0, wait=False, **options))
        shutil.rmtree(group.state(rank), ignore_errors=True)
        return message

    # Its words depend on whether the sponsor has heard its partner by now.
    assert "has no run" in refusal()
    group[0].init(paused=True)
    assert "seed differs: 2 here, 1 there" in refusal(job=write_job(tmp_path / "other", seed=2))
    assert "--link differs" in refusal(link="shm")
    assert "model is on the CPU" in refusal(link="nccl")
    assert "protocol version differs: got 2, expected" in refusal(sabotage=["protocol", 2])
    assert "other keys than ours" in refusal(keys=tmp_path / "strange")
    assert "needs --keys" in refusal(keys=None)
    with pytest.raises(Refused, match="takes the peer key"):
        group[0]._call("join", address=free_endpoint(), facts={})
    group.kill(1)
    assert "rank 1 is away" in refusal()
    with pytest.raises(Refused, match=r"rank 0 stays.*rank 1 is away"):
        group[0].leave()
    group[0].evict(1)
    with pytest.raises(Refused, match="last member"):
        group[0].leave()
    status = group.until(0, lambda status: not status["trouble"])
    assert (status["members"], len(status["peers"]), status["standby"]) == ([0], 2, [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "give --rank and --peers"),
        ("--join=ipc:///a", "needs --address"),
        ("--join=ipc:///a --address=ipc:///a", "another peer"),
        ("--join=ipc:///a --address=ipc:///b --rank=0", "leave out --rank"),
        ("--join=ipc:///a --address=tcp://0.0.0.0:7", "give it as --bind"),
        ("--rank=0 --peers=ipc:///a,ipc:///b --address=ipc:///b", "to another rank"),
    ],
)
def test_options_that_give_no_place(tmp_path, options, words):
    assert words in mesh("peer", "--state", tmp_path / "state", *options.split(), fails=True)
    assert not (tmp_path / "state").exists()


def test_a_wrong_address_harms_no_member_and_is_named(make_group):
    group = make_group(2)
    group[0].init(paused=True)
    own, alias = free_endpoint(), group.endpoints[0].replace("127.0.0.1", "localhost")
    group.kill(1)
    group.start(1, address=alias, bind=own)
    group.endpoints[1] = own
    group.until(0, lambda status: "leads back to this peer" in str(status["trouble"]))
    group.until(1, lambda status: f"does not reach this peer at {alias}" in str(status["trouble"]))
    group.kill(1)
    group.move(1)
    group[0].resume()
    takes_part(group, 1)
    group.until(0, lambda status: not status["trouble"])


def test_a_progress_bar_does_not_hide_a_daemons_last_line():
    line = json.dumps({"time": "now", "level": "warning", "rank": 1, "message": 'a {"time": "quoted"} word'})
    assert parse_line(f" 40%|####   | 4/10{line}\n") == ('a {"time": "quoted"} word', False)


def test_shards_follow_speed_down_to_none_and_back(make_group, tmp_path):
    job = write_job(tmp_path / "job", shards=9)
    group, delays = make_group(3, job, start=False, timeout=1), [tmp_path / f"{n}.txt" for n in range(3)]
    for rank, seconds in enumerate((0.01, 0.01, 0.04)):
        delays[rank].write_text(str(seconds))
        group.start(rank, sabotage=["slow_shards", str(delays[rank])])
    group.ready()
    group[0].init()
    status = group.until(0, lambda status: status.get("shares") == [4, 4, 1])
    assert status["step_time"]["computing"] > 0.02
    row = next(
        line.split()
        for line in mesh("monitor", group.endpoints[0], "--once").splitlines()
        if " 2 " in line[:6]
    )
    assert row[-2] == "1" and row[-1].count("/") == 2
    delays[2].write_text("0.15")
    group.until(2, lambda status: status["state"] == "standby")
    assert group.until(0, lambda status: status["standby"] == [2])["shares"] == [4, 5, 0]
    rates = [(group[2].set_lr(0.01), 0.01)]
    assert_right(group, job, rates)
    delays[2].write_text("0.01")
    group[0].resume()
    group.until(0, lambda status: status["shares"] == [3, 3, 3])
    assert assert_right(group, job, rates)["unaudited"] is None
    assert not any("going back" in group.log(rank) for rank in group.ranks)


def test_mesh_run_goes_on_with_a_newcomer_and_without_a_leaver(job, tmp_path):
    with launched(job, "--steps", 10**5, "--out", tmp_path / "out", "--no-balance") as (launcher, client, _):
        address = f"--address={(endpoint := free_endpoint())}"
        command = *MESH, "peer", job, f"--join={client.endpoint}", address, f"--state={tmp_path / 'new'}"
        with subprocess.Popen([*command, "--tethered"], stdin=subprocess.PIPE, env=environment()):
            eventually(lambda: client.status()["shares"][2:] > [0])
            assert client.leave() == 0
            newcomer = Client(endpoint)
            newcomer.init(steps=50)
            output, log = launcher.communicate()
            assert newcomer.status()["digest"] == json.loads(output)["digest"] == undisturbed(job, 50)
    assert "rank 0 has left its group; the others go on" in log
    assert json.loads(mesh("verify", tmp_path / "out", "--json"))["step"] == 50
    assert "has not ended" not in export_log(tmp_path / "new", tmp_path / "model")


@pytest.mark.gpu
def test_nccl_carries_on_through_a_join_a_loss_a_return_and_a_leave(make_group, tmp_path):
    job = write_job(tmp_path / "job", WIDE, shards=7)
    group = make_group(2, job, device="cuda", link="nccl", on_loss="cover", timeout=2, no_balance=True)

    def carries(*ranks):
        for rank in ranks:
            before = group.until(rank, lambda status: "paths" in status)["paths"]["nccl"]
            group.until(rank, lambda s, before=before: s["paths"]["nccl"] > before + 5 and not s["trouble"])

    group[0].init()
    carries(0, 1)
    rates = [(group[1].set_lr(0.0005), 0.0005)]
    carries(group.join(0), 0)
    group.kill(0)
    group.until(1, lambda status: status["covering"])
    carries(1, 2)
    group.start(0)
    carries(0, 1)
    group.leave(1)
    carries(0, 2)
    status = group.settle(0, 2)
    assert status["digest"] == undisturbed(job, status["step"], rates=rates, device="cuda")
    assert not any("mismatch" in group.log(rank) for rank in range(3))


def test_nccl_is_refused_for_a_cpu_and_for_the_cubic(job):
    assert "model is on the CPU" in mesh("run", job, "--link", "nccl", "--steps", 1, fails=True)
    assert "the cubic" in mesh("run", "--link", "nccl", "--steps", 1, fails=True)
