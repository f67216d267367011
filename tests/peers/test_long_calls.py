"""Steps, digests and replies that take longer than the timeout, and clients that never rest."""

import re
import signal

import pytest
import zmq

from mesh import wire
from mesh.messages import Reply, Request
from mesh.peers import Client, Refused, Unreachable
from mesh.peers.node.budget import Budget
from tests.support.daemons import eventually, run
from tests.support.jobs import EXAMPLES, WIDE, train_alone, undisturbed, write_job

TIMEOUT_S = 1.0


def slow_group(make_group, job, *fault, **options):
    group = make_group(2, job, start=False, timeout=TIMEOUT_S, **options)
    for rank in group.ranks:
        group.start(rank, sabotage=fault)
    group.ready()
    return group


def test_ops_and_status_do_not_wait_for_a_step(make_group, job):
    """Each call of the program lasts until a file names it or is gone."""
    (brake := job.with_name("brake")).write_text("reset")
    group = slow_group(make_group, job, "braked", str(brake), on_loss="cover")
    brake.write_text("")
    group[0].init(steps=12)
    rates = [(group[1].set_lr(0.01), 0.01)]
    assert "drawing the initial state" in group[0].status(digest=False)["activity"]
    brake.write_text("reset save")
    status = group.until(1, lambda s: re.fullmatch(r"computing .*, for ([3-9]|\d\d+) s", s["activity"]))
    assert (status["state"], status["step"], status["stuck"]) == ("running", 0, False)
    rates.append((group[0].set_lr(0.02), 0.02))
    brake.unlink()
    status = group.agree("finished")
    assert status["digest"] == undisturbed(job, 12, rates=rates)
    assert not any(
        group[rank].status()["counters"]["timeouts"] or "cover" in group.log(rank) for rank in (0, 1)
    )


def test_a_step_a_loss_and_a_digest_that_are_shown_together_belong_together(make_group, job):
    group = slow_group(make_group, job, "slow", 0.4, audit_every=10)
    group[0].init(steps=4)
    seen = []

    def note(status):
        seen.append(status)
        return status["state"] == "finished"

    group.until(0, note)
    assert seen[-1]["step"] == 4 and seen[-1]["digest"] and len({status["step"] for status in seen}) > 2
    for step in range(5):
        replica = train_alone(job, step)
        for status in (status for status in seen if status["step"] == step and "run" in status):
            assert status["counters"]["steps"] == step
            assert status["digest"] in (None, replica.snapshot().digest.hex())
            assert status["loss"] == (pytest.approx(replica.losses(1)[0], rel=1e-7) if step else None)


def test_a_stuck_peer_is_named_and_covered_and_exits_with_its_launcher(make_group, job):
    group = make_group(2, job, start=False, timeout=0.5, on_loss="cover")
    group.start(0)
    group.start(1, sabotage=["hangs", 40])
    group.ready()
    group[0].init(steps=100)
    assert group.agree("finished", 0)["digest"] == undisturbed(job, 100)
    assert "awaiting rank 1: rank 1 is stuck computing" in group.log(0)
    assert "this peer is stuck computing" in group[1].status()["trouble"][0]
    group.processes[1].stdin.close()
    assert group.processes[1].wait(10) == 1


def test_a_hold_for_a_dead_origin_says_why_and_what_to_do(make_group):
    group = make_group(3, start=False, timeout=0.5, on_loss="cover")
    for rank in group.ranks:
        group.start(rank, sabotage=["die_committing"] if rank == 2 else None)
    group.ready()
    group[0].init(paused=True)
    with pytest.raises(Unreachable):
        Client(group.endpoints[2], timeout=0.5).set_lr(0.01)
    assert group.exit_status(2) == -signal.SIGKILL
    group[0].resume()
    status = group.until(0, lambda status: status["trouble"])
    assert (status["state"], status["waiting_on"]) == ("holding", [2])
    assert "an op that rank 2 proposed" in status["trouble"][0] and "`mesh evict 2`" in status["trouble"][0]
    group[0].evict(2)
    group.advance(1, 100)


def test_a_large_model_with_a_short_timeout_reports_its_last_step(tmp_path):
    """18M parameters take longer than the timeout to draw, and to hash."""
    text = (EXAMPLES / "spirals.toml").read_text().replace('"spirals', f'"{EXAMPLES}/spirals')
    (job := tmp_path / "big.toml").write_text(re.sub("units = (64|32)", "units = 4240", text))
    assert job.read_text().count("4240") == 2
    result, alone = run(job, "--steps", 3, "--timeout", 1, "--out", tmp_path / "out"), train_alone(job, 3)
    assert (result["step"], result["digest"]) == (3, alone.snapshot().digest.hex())
    assert result["loss"] == pytest.approx(alone.losses(1)[0], rel=1e-7) and result["unaudited"] is None


def test_a_budget_grants_its_share_and_saves_up_little():
    budget, now_s, spent_s = Budget(0.1), 1000.0, 0.0
    while now_s < 1100:
        if now_s >= budget.open_s:
            budget.spend(now_s, now_s + 0.01)
            spent_s += 0.01
        now_s += 0.01
    assert spent_s == pytest.approx(10, abs=0.1)


def test_a_client_that_polls_status_does_not_starve_training(make_group, job):
    """Unbounded, it gets some thirty answers for each step."""
    group = make_group(1, job)
    group[0].init()
    first, frame = group.advance(0, 10)["step"], wire.encode(Request("a", "status", {"losses": True}))
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 30_000
        dealer.connect(group.endpoints[0])
        for number in range(64 + 600):
            dealer.send(frame)
            if number >= 64:
                dealer.recv()
    assert group[0].status()["step"] - first > 600


def test_an_export_that_is_asked_for_again_is_sent_once(make_group, tmp_path):
    group = make_group(1, write_job(tmp_path / "job", WIDE))
    group[0].init(paused=True)
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 30_000
        dealer.connect(group.endpoints[0])
        dealer.send(export := wire.encode(Request("export", "export")))
        assert eventually(lambda: wire.decode(dealer.recv()).result)["weights.safetensors"]
        for frame in (export, export, wire.encode(Request("later", "dump"))):
            dealer.send(frame)
        reply = wire.decode(dealer.recv())
    assert isinstance(reply, Reply) and reply.id == "later"
    with pytest.raises(Refused, match="not the one with that digest"):
        group[0].export(tmp_path / "out", digest="0" * 64)
