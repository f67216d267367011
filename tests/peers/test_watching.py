"""Metrics, JSON logs, the loss history and its picture, and the self-test."""

import importlib.util
import json
import subprocess
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from mesh.peers.cli.plot import draw
from mesh.peers.store.loss_log import LossLog
from tests.support.daemons import MESH, environment, eventually, free_port, mesh, run
from tests.support.jobs import train_alone


def test_metrics_follow_the_status(make_group):
    group, address = make_group(2, start=False, timeout=0.2), f"127.0.0.1:{free_port()}"
    group.start(0, metrics=address)
    group.start(1, metrics=address.replace("127.0.0.1", "127.0.0.2"))
    group.ready()
    group[0].init(steps=300, paused=True)
    group[0].task()
    group.kill(1)
    group[0].resume()
    status = group.until(0, lambda status: status["pending"])
    with urllib.request.urlopen(f"http://{address}/metrics") as page:
        samples = [
            s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples
        ]
    values = {(s.name, s.labels.get("state")): s.value for s in samples if s.labels.get("rank") == "0"}
    assert values["mesh_step", None] == values["mesh_steps_total", None] == 64
    assert values["mesh_loss", None] == status["loss"] and values["mesh_timeouts_total", None] >= 1
    assert (values["mesh_state", "waiting"], values["mesh_state", "running"]) == (1, 0)
    group.start(1, metrics=address)
    assert f"cannot serve metrics on {address}" in group.refusal(1)
    assert "--metrics takes HOST:PORT" in mesh("run", "--metrics", "9700", fails=True)


def test_json_logs_have_one_object_a_line_whatever_the_text(tmp_path, job):
    (job := job.rename(job.with_name('odd\n"\x1b.toml'))).with_name("data.npz").write_text("no")
    for arguments, level in ((["--steps", "9"], "info"), ([job], "error")):
        command = [*MESH, "run", *arguments, "--log-format", "json"]
        lines = subprocess.run(command, capture_output=True, text=True, env=environment()).stderr.splitlines()
        records = list(map(json.loads, lines))
        assert {tuple(record) for record in records} == {("time", "level", "rank", "message")}
        assert records[-1]["level"] == level


@pytest.mark.needs("pandas")
def test_the_history_has_each_step_once_through_a_kill_and_is_drawn(make_group, job, tmp_path):
    import pandas as pd

    group = make_group(2, job, timeout=0.3, checkpoint_every=1000)
    group[0].init(steps=200, paused=True)
    group[0].set_lr(0.02, at_step=150)
    group[0].resume(until=100)
    group.agree("paused")
    group.kill(0)
    for checkpoint in group.state(0).glob("*.ckpt"):
        checkpoint.unlink()
    with (group.state(0) / "run1-losses.csv").open("a") as torn:
        torn.write("100,0.5")
    group[1].resume()
    group.until(1, lambda status: status["pending"])
    group.start(0)
    group.agree("finished")
    expected = train_alone(job, 200, rates=[(150, 0.02)]).page.losses[:200]
    for rank in group.ranks:
        path = group.state(rank) / "run1-losses.csv"
        eventually(lambda path=path: "\n199," in path.read_text())
        table = pd.read_csv(path)
        assert table.step.tolist() == list(range(200)) and (table.loss.astype("f4") == expected).all()
        assert table.lr.tolist() == [0.001] * 150 + [0.02] * 50
    assert "timed out awaiting rank 0" in pd.read_csv(group.state(1) / "run1-events.csv").event[0]
    (axes,) = draw(group.state(1)).axes
    marks = {lines.get_label(): {line[0, 0] for line in lines.get_segments()} for lines in axes.collections}
    assert marks == {"rate changed": {150}, "fault or restart": {100}}
    assert "wrote" in mesh("plot", group.state(1), "--out", tmp_path / "loss.svg")
    assert "<svg" in (tmp_path / "loss.svg").read_text()
    assert "picture's format" in mesh("plot", group.state(1), "--out", tmp_path / "loss", fails=True)
    assert "holds no run" in mesh("plot", tmp_path, fails=True)


def test_a_resumed_run_keeps_its_history_and_a_long_one_is_thinned(job, tmp_path):
    for peers, steps in ((2, 40), (1, 90)):
        run(job, "--peers", peers, "--steps", steps, "--out", tmp_path / "out")
    rows = np.loadtxt(tmp_path / "out/losses.csv", delimiter=",", skiprows=1, dtype=np.float32)
    assert (rows[:, 0] == np.arange(90)).all() and (rows[:, 1] == train_alone(job, 90).page.losses[:90]).all()
    run(None, "--peers", 1, "--steps", 2**24, "--out", tmp_path / "long")
    steps = [
        int(line.split(b",")[0]) for line in LossLog.read([tmp_path / "long/state/generation-1/0"], 1).losses
    ]
    assert steps[-1] == 2**24 - 256 and all(step % 256 == 0 for step in steps if step > 2**23 + 256)


@pytest.mark.parametrize("fault", ["seldom_looks", "hidden_libzmq"])
def test_a_quick_pair_keeps_every_loss(make_group, fault):
    group = make_group(2, start=False, checkpoint_every=10**6)
    group.start(0, sabotage=[fault])
    group.start(1)
    group.ready()
    group[0].init(steps=5000)
    group.agree("finished")
    for rank in group.ranks:
        eventually(lambda rank=rank: "\n4999," in (group.state(rank) / "run1-losses.csv").read_text())
        rows = LossLog.read([group.state(rank)], 1).losses
        assert [int(row.split(b",")[0]) for row in rows] == list(range(5000))


def test_selftest_shows_equal_digests(device):
    *lines, verdict = mesh("selftest").splitlines()[1:]
    references = [line.split()[-1] for line in lines if line.startswith("reference")]
    rows = [line for line in lines if not line.startswith("reference")]
    assert len(set(references)) == 1 + bool(importlib.util.find_spec("torch"))
    assert {row.split()[-2] for row in rows} == set(references)
    assert verdict == f"all {len(rows)} runs gave the same bits"
    assert any(row.startswith(device) and "kill -9" in row for row in rows)


def test_selftest_fails_where_a_digest_differs(monkeypatch, capsys):
    from mesh.errors import MeshError
    from mesh.peers.cli import selftest
    from mesh.peers.cli.launch import selftest as command

    digests = selftest.REFERENCES["layers"], "0" * 64
    monkeypatch.setattr(
        selftest, "trials", lambda: [selftest.Trial("layers", ["cpu"], False, d) for d in digests]
    )
    with pytest.raises(MeshError, match="1 of 2 runs differ"):
        command()
    assert "DIFFERS" in capsys.readouterr().out
