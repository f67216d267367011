"""What a state folder keeps through kills, damage and a full disk."""

import os
import shutil
import signal
import subprocess

import pytest

from mesh.peers import Refused
from mesh.peers.store import checkpoints
from mesh.snapshot import Snapshot, StepRange
from tests.support.daemons import eventually, mesh
from tests.support.jobs import undisturbed


def saved(group, rank):
    return [(run, step) for run, step, _ in checkpoints.listing(group.state(rank))]


def test_an_acknowledged_op_survives_the_death_of_every_peer(make_group, any_job):
    group = make_group(2, any_job, checkpoint_every=0.05, audit_every=0.05)
    group[0].init(shards=3)
    group.until(1, lambda status: status.get("checkpoint_step"))
    rates = [(group[1].set_lr(0.002), 0.002)]
    group.kill(0, 1)
    assert len(saved(group, 0)) <= checkpoints.KEPT_OF_THIS_RUN + 1
    group.start_all()
    group.until(0, lambda status: status["step"] > rates[0][0] + 20)
    status = group.settle()
    assert "resuming from the checkpoint" in group.log(1)
    assert status["digest"] == undisturbed(any_job, status["step"], 3, rates)
    assert f"step {status['step']}" in eventually(
        lambda: group[0].status()["checkpoint_step"] == status["step"] and mesh("verify", group.state(0))
    )


def test_sigterm_checkpoints_and_a_damaged_checkpoint_gives_way_to_the_one_before(make_group, job):
    group = make_group(1, job, checkpoint_every=1000)
    group[0].init()
    step = group.advance(0, 50)["step"]
    for _ in range(2):
        group.signal(0, signal.SIGTERM)
        assert group.exit_status(0) == 0 and saved(group, 0)[0][1] >= step
        group.start(0)
        step = group.advance(0, 50)["step"]
    group.kill(0)
    (_, _, newest), (_, earlier, _), *_ = checkpoints.listing(group.state(0))
    newest.write_bytes(newest.read_bytes()[:-1] + b"\xff")
    (group.folder / "0.log").write_text("")
    group.start_all()
    status = group.settle()
    assert f"{newest} fails its digest" in group.log(0) and f"checkpoint of step {earlier}\n" in group.log(0)
    assert status["digest"] == undisturbed(job, status["step"])


def test_a_kill_during_a_save_and_then_the_same_step_saved_again(make_group, job):
    group = make_group(1, job, start=False)
    group.start(0, sabotage=["die_saving", 128])
    group[0].init(steps=128, paused=True)
    group[0].task()
    group.until(0, lambda status: status["checkpoint_step"] == 64)
    group[0].resume()
    assert group.exit_status(0) == -signal.SIGKILL
    assert saved(group, 0)[0] == (1, 64) and list(group.state(0).glob("*.partial"))
    group.start(0)
    group.until(0, lambda status: status.get("checkpoint_step") == 128)
    assert checkpoints.read(group.state(0) / "run1-step128.ckpt").digest.hex() == undisturbed(job, 128)
    assert not list(group.state(0).glob("*.partial"))


def test_init_keeps_the_earlier_runs_last_checkpoint(make_group):
    group = make_group(1)
    group[0].init(steps=300)
    group.agree("finished")
    group[0].init(paused=True)
    for _ in range(5):
        step = group[0].status()["step"] + group[0].task()
        group.until(0, lambda status, step=step: status["checkpoint_step"] == step)
    assert saved(group, 0) == [(2, 320), (2, 256), (2, 192), (1, 300)]
    assert checkpoints.read(group.state(0) / "run1-step300.ckpt").digest.hex() == undisturbed(None, 300, 1)


def test_a_damaged_ledger_is_reported_with_the_remedy(make_group):
    group = make_group()
    group[0].init(steps=500)
    group.agree("finished")
    group.kill(1)
    ledger = group.state(1) / "ledger.sqlite"
    ledger.write_bytes(ledger.read_bytes().replace(b"shards", b"sherds"))
    group.start(1)
    assert "is damaged" in group.refusal(1) and "empty folder" in group.refusal(1)
    shutil.rmtree(group.state(1))
    group.start(1)
    assert group.agree("finished")["digest"] == undisturbed(None, 500, 2)


def test_a_folder_from_a_backup_is_not_trusted_until_all_have_admitted_it(make_group, tmp_path):
    """Alone and under cover, it would train on at a rate that an acknowledged op has replaced."""
    group = make_group(2, on_loss="cover", timeout=0.5)
    group[0].init(steps=300, paused=True)
    shutil.copytree(group.state(1), tmp_path / "backup", ignore=shutil.ignore_patterns("*.partial"))
    rates = [(group[0].set_lr(0.01), 0.01)]
    group.kill(0, 1)
    shutil.copytree(tmp_path / "backup", group.state(1), dirs_exist_ok=True)
    group.start(1)
    group[1].resume()
    status = group.until(1, lambda status: status["trouble"])
    assert "is a copy" in group.log(1) and "rank 0 is away" in status["trouble"][0] and status["step"] == 0
    group.start(0)
    assert group.agree("finished")["digest"] == undisturbed(None, 300, 2, rates)


def test_later_states_do_not_push_out_the_last_audited_checkpoint(tmp_path):
    marked = StepRange(2, 3)
    for step in range(1, 9):
        snapshot = Snapshot(step, 0, is_base=step <= 4, unaudited=marked if step > 2 else None)
        checkpoints.write(tmp_path, 1, snapshot)
        checkpoints.prune(tmp_path)
    assert [step for _, step, _ in checkpoints.listing(tmp_path)] == [8, 7, 6, 4, 2]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", disk]
    if os.geteuid() or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_reported_and_loses_nothing(small_disk, make_group, job):
    group, state = make_group(2, job, start=False, timeout=2), small_disk / "state"
    group.start(0)
    group.start(1, state=state)
    group.ready()
    group[0].init(paused=True)
    group[0].task()
    group.until(1, lambda status: status["checkpoint_step"] == 64)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(1 << 20))
    assert group[0].task() == 64
    group.until(1, lambda status: "No space left" in str(status["trouble"]))
    with pytest.raises(Refused, match=r"rank 1 says: .* full"):
        group[0].set_lr(0.5)
    assert checkpoints.read(checkpoints.listing(state)[0][2]).digest.hex() == undisturbed(job, 64)
    (small_disk / "ballast").unlink()
    group.until(1, lambda status: status["checkpoint_step"] == 128)
    assert (group[0].set_lr(0.01), group[0].task()) == (128, 64)
    assert group.agree("paused")["digest"] == undisturbed(job, 192, rates=[(128, 0.01)])


def test_a_stop_signal_that_lands_in_a_finaliser_is_not_lost(make_group):
    group = make_group(1, start=False)
    group.start(0, sabotage=["stopped_in_a_finaliser"])
    assert group.exit_status(0) == 0 and "Traceback" not in group.log(0)
