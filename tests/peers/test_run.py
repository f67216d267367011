"""`mesh run`, and the commands that read what it leaves."""

import contextlib
import csv
import json
import re
import signal

import numpy as np
import psutil
import pytest

from mesh.peers import Refused
from mesh.peers.store import checkpoints
from mesh.peers.store.ledger import DigestRecord, Ledger
from mesh.peers.store.outdir import state_folders
from tests.support.daemons import eventually, launched, mesh, run
from tests.support.jobs import EXAMPLES, noise, undisturbed, write_job


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_default_is_the_cubic_on_a_pair(tmp_path):
    (not_ours := tmp_path / "out/state/0").mkdir(parents=True)
    result = run(None, "--steps", 500, "--out", tmp_path / "out")
    assert not_ours.exists()
    assert (result["step"], result["digest"]) == (500, undisturbed(None, 500, 2))
    assert len({status["pid"] for status in result["peers"]}) == 2 and result["steps_per_s"] > 0
    page = np.fromfile(tmp_path / "out/view.bin", "<f4")
    assert page.size == 1024 and page[0x900 // 4 + 499 % 256] == np.float32(result["loss"])
    assert float(mesh("predict", tmp_path / "out").splitlines()[-1]) == pytest.approx(page[:4].sum())


def test_a_table_with_word_labels_trains_and_predicts(tmp_path):
    result = run(EXAMPLES / "spirals.toml", "--peers", 3, "--out", tmp_path)
    with (EXAMPLES / "spirals_test.csv").open() as file:
        truth = [row["colour"] for row in csv.DictReader(file)]
    guesses = mesh("predict", tmp_path, EXAMPLES / "spirals_test.csv").split()
    assert np.mean(np.array(guesses) == truth) == result["test_accuracy"] > 0.95


def test_standardized_targets_come_back_in_their_own_units(tmp_path, make_group):
    x = noise(1, 130, 7)
    prices = 4e5 + 1e5 * x[:, :2]
    data = {"train": "prices.npz", "standardize_targets": True}
    model = {"loss": "mse", "layers": [{"type": "dense", "units": 2}]}
    job = write_job(tmp_path, data=data, model=model, optimizer={"type": "sgd", "lr": 0.2}, steps=200)
    np.savez(tmp_path / "prices.npz", x=x, y=prices)
    group = make_group(1, job)
    group[0].init()
    group.agree("finished")
    np.testing.assert_allclose(live := group[0].predict(x), prices, rtol=1e-4)
    with pytest.raises(Refused, match="has finished at step 200"):
        group[0].resume()
    group[0].export(tmp_path / "out")
    mesh("predict", tmp_path / "out", tmp_path / "prices.npz", "--out", tmp_path / "saved.npy")
    assert np.load(tmp_path / "saved.npy").tobytes() == live.tobytes()


def test_resuming_mid_epoch_on_other_numbers_of_peers(job, tmp_path):
    """An epoch has five steps, and its last batch has two examples for five shards."""
    out, whole = tmp_path / "out", tmp_path / "whole"
    for peers, steps in ((2, 0), (3, 7), (1, 13), (6, 24)):
        assert run(job, "--peers", peers, "--steps", steps, "--out", out)["digest"] == undisturbed(job, steps)
    run(job, "--steps", 24, "--out", whole)
    assert (out / "weights.safetensors").read_bytes() == (whole / "weights.safetensors").read_bytes()
    assert json.loads(mesh("verify", out, "--json"))["digest"] == undisturbed(job, 24)


def test_another_jobs_results_are_never_overwritten(job, tmp_path):
    out = tmp_path / "out"
    run(job, "--steps", 9, "--out", out)

    def contents():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    before, other = contents(), write_job(tmp_path / "other", seed=2)
    assert "another job: seed differs" in mesh("run", other, "--steps", 20, "--out", out, fails=True)
    assert "already at step 9" in mesh("run", job, "--steps", 5, "--out", out, fails=True)
    assert "5 shards" in mesh("run", job, "--shards", 2, "--out", out, fails=True)
    assert contents() == before
    (tmp_path / "weights.safetensors").write_bytes(b"precious")
    assert "choose another --out" in mesh("run", job, "--steps", 1, "--out", tmp_path, fails=True)
    assert (tmp_path / "weights.safetensors").read_bytes() == b"precious"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_daemon_and_resumes_with_its_rate(tmp_path, number):
    with launched("--out", tmp_path) as (launcher, client, daemons):
        rates = [(client.set_lr(0.02), 0.02)]
        reached = client.status()["step"]
        launcher.send_signal(number)
        assert "Traceback" not in launcher.communicate()[1] and launcher.returncode
        assert len(daemons) == 2 and eventually(lambda: all(map(is_gone, daemons)))
    saved = max(checkpoints.listing(folder)[0][1] for folder in state_folders(tmp_path))
    steps = max(saved, rates[0][0]) + 50
    assert saved >= reached
    assert run(None, "--peers", 1, "--steps", steps, "--out", tmp_path)["digest"] == undisturbed(
        None, steps, 2, rates
    )


def test_nohup_holds_and_a_crashed_peer_is_restarted_a_bounded_number_of_times():
    with launched("--restarts", 1, under=["nohup"]) as (launcher, client, daemons):
        launcher.send_signal(signal.SIGHUP)
        daemons[0].kill()
        assert re.search(
            r"rank \d crashed \(it was killed by SIGKILL\); restart 1 of 1", next(launcher.stderr)
        )
        status = eventually(lambda: (s := client.status())["counters"]["steps"] > 100 and s)
        assert status["digest"] == undisturbed(None, status["step"], 2)
        (heir,) = set(psutil.Process(launcher.pid).children()) - set(daemons)
        heir.kill()
        assert "1 restarts are the limit" in launcher.stderr.read() and launcher.wait() == 1
        assert is_gone(daemons[1])


def test_failures_are_reported_once(tmp_path):
    wild = write_job(tmp_path / "wild", optimizer={"type": "sgd", "lr": 1e30})
    assert "training diverged at step" in mesh("run", wild, "--steps", 50, fails=True)
    (tmp_path / "wild/data.npz").unlink()
    message = mesh("run", wild, "--steps", 50, fails=True)
    assert message.count("data.npz") == 1 and "No such file" in message
    assert "lists 2 devices" in mesh("run", "--device", "cpu,cpu", "--peers", 3, fails=True)
    assert "--timeout must be" in mesh("run", "--timeout", 0, fails=True)


def test_verify_names_the_first_digest_that_differs(job, tmp_path, device):
    out = tmp_path / "out"
    for steps in (10, 20, 30):
        run(job, "--peers", 1, "--steps", steps, "--out", out)
    assert f"confirmed on {device}; step 30" in mesh("verify", out, "--device", device)
    weights = bytearray((out / "weights.safetensors").read_bytes())
    weights[-1] ^= 1
    (out / "weights.safetensors").write_bytes(weights)
    assert "is not what the run gave" in mesh("verify", out, fails=True)
    with contextlib.closing(Ledger(state_folders(out)[0])) as ledger:
        ledger.add_digests(1, [DigestRecord(20, ledger.digests(1)[0].tag, bytes(32))])
    assert "differs is at step 20" in mesh("verify", out, "--device", device, fails=True)


def test_verify_replays_a_range_from_a_checkpoint(job, tmp_path, device):
    out = tmp_path / "out"
    for steps in (10, 11):
        run(job, "--peers", 1, "--steps", steps, "--device", device, "--out", out)
    with contextlib.closing(Ledger(state_folders(out)[0])) as ledger:
        ledger.add_digests(1, [DigestRecord(step, ledger.digests(1)[0].tag, bytes(32)) for step in (5, 20)])
    (out / "weights.safetensors").write_bytes(b"of a step outside the range")
    result = json.loads(mesh("verify", out, "--from", 10, "--until", 19, "--json"))
    assert result == {"from": 10, "step": 11, "digest": undisturbed(job, 11), "confirmed": 1, "device": "cpu"}
    for arguments, words in [
        ((), "differs is at step 5"),
        (("--from", 11), "differs is at step 20"),
        (("--from", 12), "no good checkpoint of step 12; its folder has those of [10, 11]"),
        (("--from", 30), "no digest in that range"),
        (("--from", 11, "--until", 10), "no digest in that range"),
    ]:
        assert words in mesh("verify", out, *arguments, fails=True)
