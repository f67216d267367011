"""Peers that die, stall, come back or compute wrongly. Each run must end with the undisturbed digest."""

import os
import random
import shutil
import signal
import time

import pytest

from mesh.peers import Refused
from tests.support.daemons import eventually
from tests.support.jobs import WIDE, undisturbed, write_job

#: Raise it for a long soak.
FAULTS = int(os.environ.get("MESH_TEST_FAULTS", "6"))


def assert_undisturbed(group, *ranks, rates=()):
    status = group.settle(*ranks)
    assert status["digest"] == undisturbed(group.job, status["step"], status["shards"], rates)


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_cover_and_a_peer_with_an_empty_folder_takes_its_shards_back(make_group, job, victim):
    group = make_group(3, job, on_loss="cover", timeout=1)
    group[1].init()
    rates = [(group[victim].set_lr(0.003), 0.003)]
    group.kill(victim)
    group.until(1, lambda status: status["covering"] == [victim])
    covered = group.advance(1, 100)["step"]
    # Only an audited state is copied. Before the first one, the newcomer would compute every step.
    group.until(1, lambda status: (status["agreed_step"] or 0) >= covered)
    shutil.rmtree(group.state(victim))
    group.start(victim)
    group.until(victim, lambda status: status["step"] > covered and status["counters"]["steps"] > 20)
    group.until(1, lambda status: not status["covering"])
    assert "copied the state" in group.log(victim) and "copied the state" not in group.log(1)
    rates.append((group[victim].set_lr(0.002), 0.002))
    group.until(1, lambda status: status["step"] > rates[1][0])
    assert_undisturbed(group, rates=rates)


def test_evicting_lets_ops_commit_again(make_group):
    group = make_group(3, timeout=1)
    group[0].init()
    group.kill(0)
    with pytest.raises(Refused, match="rank 0 is away"):
        group[1].set_lr(0.01)
    group[2].evict(0)
    rates = [(group[1].set_lr(0.01), 0.01)]
    assert group.advance(1, 100)["members"] == [1, 2]
    group.start(0)
    assert "was evicted" in group.refusal(0)
    shutil.rmtree(group.state(0))
    group.start(0)
    group.until(0, lambda status: status["counters"]["steps"] > 20)
    assert group[1].status()["members"] == [0, 1, 2]
    assert_undisturbed(group, rates=rates)


def test_the_donor_dies_during_a_state_copy(make_group, job):
    group = make_group(3, job, start=False, timeout=1)
    group.start(0, sabotage=["die_donating"])
    group.start(1)
    group.start(2)
    group.ready()
    group[0].init(steps=100)
    group.agree("finished")
    group.kill(2)
    for path in group.state(2).glob("*.ckpt"):
        path.unlink()
    # With rank 1 silent, rank 0 is the only donor at first.
    group.signal(1, signal.SIGSTOP)
    group.start(2)
    assert group.exit_status(0) == -signal.SIGKILL
    group.signal(1, signal.SIGCONT)
    assert group.agree("finished", 1, 2)["digest"] == undisturbed(job, 100)
    assert "from rank 1" in group.log(2)


def sabotaged(make_group, job, fault, peers=2, **options):
    group = make_group(peers, job, start=False, **options)
    for rank in group.ranks:
        group.start(rank, sabotage=fault if rank == 1 else None)
    group.ready()
    group[0].init(steps=300, shards=4)
    return group


def test_one_peer_raises_and_nobody_hangs(make_group, job):
    group = sabotaged(make_group, job, ["raises", 40], on_loss="cover", timeout=0.5)
    assert group.exit_status(1) == 1 and "planted" in group.log(1)
    assert group.agree("finished", 0)["digest"] == undisturbed(job, 300, 4)


def test_one_peer_gets_a_nan_and_nobody_hangs(make_group, job):
    group = sabotaged(make_group, job, ["nan_gradients", 40])
    assert group.agree("finished")["digest"] == undisturbed(job, 300, 4)
    assert "rank 1 sent wrong sums at step 40" in group.log(0) and "diverged" not in group.log(1)


@pytest.mark.parametrize("peers", [2, 3])
def test_a_flipped_bit_in_the_weights_is_found_and_repaired(make_group, any_job, peers):
    group = sabotaged(make_group, any_job, ["flip_weight", 100], peers)
    verdict = group.until(0, lambda status: status.get("repair"))["repair"]
    assert "repaired: rank 1 " in verdict and "replaying from step" in group.log(0)
    assert group.agree("finished")["digest"] == undisturbed(any_job, 300, 4)


def test_flipped_gradients_leave_digests_equal_and_only_a_recheck_catches_them(make_group, any_job):
    right = undisturbed(any_job, 300, 4)
    assert sabotaged(make_group, any_job, ["flip_gradients", 290]).agree("finished")["digest"] != right
    group = sabotaged(make_group, any_job, ["flip_gradients", 290], recheck=1)
    assert "rank 1 sent wrong sums at step 290" in group.until(0, lambda s: s.get("repair"))["repair"]
    assert group.agree("finished")["digest"] == right


@pytest.mark.timeout(300 + 10 * FAULTS)
@pytest.mark.parametrize("link", ["zmq", "shm"])
@pytest.mark.parametrize("program", ["cubic", "network"])
def test_random_kills_and_stalls(make_group, tmp_path, program, link):
    """The network is wide enough to travel in slices, or through shared slots."""
    rng, job = random.Random(FAULTS), write_job(tmp_path, WIDE) if program == "network" else None
    group = make_group(3, job, on_loss="cover", timeout=0.4, checkpoint_every=0.3, link=link)
    group[0].init(shards=5)
    rates = [(group[1].set_lr(0.002), 0.002)]
    for _ in range(FAULTS):
        victims = rng.sample(group.ranks, rng.choice((1, 1, 1, 2, 3)))
        if rng.random() < 0.4:
            for number in (signal.SIGSTOP, signal.SIGCONT):
                for rank in victims:
                    group.signal(rank, number)
                time.sleep(rng.random())
            continue
        group.kill(*victims)
        time.sleep(rng.random() * 0.6)
        for rank in victims:
            group.start(rank)
        # Half the time, the next fault strikes while this one is still being mended.
        if rng.random() < 0.5:
            group.advance(victims[0], 5)
    for rank in group.ranks:
        group.advance(rank, 20)
    eventually(lambda: not any(group[rank].status()["covering"] for rank in group.ranks))
    assert_undisturbed(group, rates=rates)
    assert not any(
        "audit at step" in group.log(rank) or "Traceback" in group.log(rank) for rank in group.ranks
    )
