"""`mesh run` through stalls, evictions, edits, interruptions and halts."""

import json
import shutil
import signal
import subprocess

import psutil
import pytest

from mesh.peers import Client
from tests.support.daemons import MESH, environment, eventually, launched, mesh, run
from tests.support.jobs import undisturbed, write_job

COVER = "--on-loss", "cover", "--timeout", 1


def result_of(launcher):
    output, log = launcher.communicate()
    assert launcher.returncode == 0, log
    return json.loads(output), log


def end_soon(client):
    """Begin the run again, paused and short, so that a fault is sure to strike before its end."""
    client.init(steps=400, paused=True)
    client.task()


@pytest.mark.parametrize("victim", [0, 1])
def test_under_cover_a_run_ends_without_a_stalled_peer_and_says_what_is_unaudited(tmp_path, victim):
    with launched("--out", tmp_path, *COVER) as (launcher, client, _):
        end_soon(client)
        clients = [Client(endpoint) for endpoint in client.status()["peers"]]
        eventually(lambda: clients[1 - victim].status()["agreed_step"] == 64)
        psutil.Process(clients[victim].status()["pid"]).suspend()
        clients[1 - victim].resume()
        result, log = result_of(launcher)
    assert (result["step"], result["digest"]) == (400, undisturbed(None, 400, 2))
    assert result["unaudited"] == [64, 400] and "no second peer has confirmed steps 64 to 399" in log
    assert json.loads(mesh("verify", tmp_path, "--json"))["digest"] == result["digest"]


def test_a_run_goes_on_after_an_eviction(tmp_path):
    with launched("--peers", 3, "--out", tmp_path) as (launcher, client, _):
        end_soon(client)
        other = Client(client.status()["peers"][1])
        other.evict(0)
        other.resume()
        result, log = result_of(launcher)
    assert (result["digest"], result["restarts"]) == (undisturbed(None, 400, 3), 0)
    assert [peer["rank"] for peer in result["peers"]] == [1, 2] and "the others go on without it" in log
    assert run(None, "--steps", 500, "--out", tmp_path)["digest"] == undisturbed(None, 500, 3)


def test_a_restarted_daemon_gets_the_job_that_the_run_began_with(job, tmp_path):
    original = write_job(tmp_path / "original")
    with launched(job) as (launcher, client, daemons):
        end_soon(client)
        write_job(job.parent, optimizer={"lr": 0.5})
        survivor = client.status()["pid"]
        next(daemon for daemon in daemons if daemon.pid != survivor).kill()
        client.resume()
        result, _ = result_of(launcher)
    assert (result["digest"], result["restarts"], result["unaudited"]) == (
        undisturbed(original, 400),
        1,
        None,
    )


def test_under_cover_a_run_outlives_a_peer_that_cannot_be_restarted():
    with launched("--restarts", 0, *COVER) as (launcher, client, daemons):
        end_soon(client)
        survivor = client.status()["pid"]
        next(daemon for daemon in daemons if daemon.pid != survivor).kill()
        client.resume()
        result, log = result_of(launcher)
    assert result["digest"] == undisturbed(None, 400, 2) and "0 restarts are the limit" in log


def test_an_interrupted_run_says_how_to_get_its_weights_and_loses_no_step(job, tmp_path):
    out = tmp_path / "out"
    with launched(job, "--out", out, "--audit-every", 3600) as (launcher, _, _):
        launcher.send_signal(signal.SIGINT)
        steps = int(launcher.communicate()[1].partition("`--steps ")[2].partition("`")[0])
    assert "stopped before its end" in mesh("generate", out, "--prompt", "a", fails=True)
    predict = ["predict", out, job.with_name("data.npz"), "--out"]
    early = subprocess.run([*MESH, *predict, tmp_path / "early.npy"], capture_output=True, env=environment())
    assert f"the run has not ended; its newest checkpoint is of step {steps}\n" in early.stderr.decode()
    result = run(job, "--steps", steps, "--out", out)
    assert result["digest"] == undisturbed(job, steps) and not result["peers"][0]["counters"]["steps"]
    assert (out / "weights.safetensors").exists()
    mesh(*predict, tmp_path / "late.npy")
    assert (tmp_path / "early.npy").read_bytes() == (tmp_path / "late.npy").read_bytes()


def test_a_generation_that_a_kill_left_half_removed_does_not_hide_the_run(tmp_path):
    run(None, "--steps", 100, "--out", tmp_path)
    (tmp_path / "state/generation-2/0").mkdir(parents=True)
    (ledger_only := tmp_path / "state/generation-3/1").mkdir(parents=True)
    shutil.copy(tmp_path / "state/generation-1/1/ledger.sqlite", ledger_only)
    assert json.loads(mesh("verify", tmp_path, "--json"))["step"] == 100
    for name in ("weights.safetensors", "view.bin", "model.json", "losses.csv", "events.csv"):
        (tmp_path / name).unlink()
    result = run(None, "--steps", 150, "--out", tmp_path)
    assert (result["digest"], result["peers"][0]["counters"]["steps"]) == (undisturbed(None, 150, 2), 50)
    assert [path.name for path in (tmp_path / "state").iterdir()] == ["generation-4"]


def test_checkpoints_without_a_ledger_are_not_deleted(tmp_path):
    (precious := tmp_path / "state/generation-1/0/run1-step5.ckpt").parent.mkdir(parents=True)
    precious.touch()
    assert "choose another --out" in mesh("run", "--steps", 1, "--out", tmp_path, fails=True)
    assert precious.exists()


def test_a_run_that_outlasts_its_cosine_says_so(tmp_path):
    job = write_job(tmp_path, steps=20, optimizer={"schedule": "cosine"})

    def log(*arguments):
        command = [*MESH, "run", job, "--peers", "1", "--out", tmp_path / "out", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, env=environment()).stderr

    assert "rate 0" not in log()
    assert "the cosine schedule is at rate 0 after 20 steps" in log("--steps", "21")


def test_a_run_that_an_audit_halted_resumes_from_the_last_agreed_state(make_group, tmp_path):
    group = make_group(2, start=False, audit_every=0.05)
    group.start(0, sabotage=["always_wrong", 1000])
    group.start(1)
    group.ready()
    group[0].init(steps=10**5)
    assert "still differ" in group.agree("halted")["trouble"][0]
    group[0].stop()
    for rank in group.ranks:
        group.exit_status(rank)
        shutil.copytree(group.state(rank), tmp_path / f"out/state/generation-1/{rank}")
    result = run(None, "--steps", 2000, "--out", tmp_path / "out")
    assert (result["digest"], result["unaudited"]) == (undisturbed(None, 2000, 2), None)
    assert json.loads(mesh("verify", tmp_path / "out", "--json"))["digest"] == result["digest"]


def test_a_lone_peers_steps_stay_unaudited_when_more_peers_take_the_run_on(tmp_path):
    assert run(None, "--peers", 1, "--steps", 50, "--out", tmp_path)["unaudited"] == [0, 50]
    for steps in (80, 90):
        assert run(None, "--steps", steps, "--out", tmp_path)["unaudited"] == [0, 50]
