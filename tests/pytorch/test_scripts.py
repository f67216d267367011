"""Scripts as real peers: the same bytes on any number of them, and through faults."""

import json
import os
import shutil
import signal
import textwrap
from pathlib import Path

import pytest

from tests.support.daemons import eventually, free_endpoint, mesh
from tests.support.fleet import finish, spawn

torch = pytest.importorskip("torch")
SCRIPTS = Path(__file__).with_name("scripts")

LINE = """
import sys, time
import torch
from mesh.torch import init, join

torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD([{"params": model.weight}, {"params": model.bias, "lr": 0.05}], 0.125)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
rows = torch.randn(40, 3)
loss = lambda x: (model(x)[:, 0] - x.sum(1)).square().mean()
for step in join(model, optimizer, rows, batch=8, steps=30, state={"schedule": schedule}, out=sys.argv[1]):
    step.backward(loss)
    optimizer.step()
    schedule.step()
"""


def script_with(folder, body="", after=""):
    (folder / "train.py").write_text(LINE + textwrap.indent(textwrap.dedent(body), "    ") + "\n" + after)
    return folder / "train.py"


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("name", "alone", "together"), [("gan", [1], [1]), ("classifier", [0], [2]), ("windows", [], [])]
)
def test_the_same_bytes_on_1_and_3_peers_and_through_a_kill(
    tmp_path, make_fleet, device, name, alone, together
):
    script = SCRIPTS / f"{name}.py"
    one = make_fleet(1, script, tmp_path / "one", *alone, device=device).begin().wait()
    three = make_fleet(3, script, tmp_path / "three", *together, device=device).through_a_kill(9).wait()
    assert files_in(tmp_path / "one") == files_in(tmp_path / "three") != {}
    assert not any("mismatch" in (log := three.log(rank)) or "checked" in log for rank in three.ranks)
    if name == "classifier":
        assert files_in(tmp_path / "one").keys() == {"weights.safetensors", "best.safetensors"}
        assert len(set(files_in(tmp_path / "one").values())) == 2
        said = [
            [line for line in log.splitlines() if line.startswith(("validated", "the end"))]
            for log in (one.log(0), *map(three.log, three.ranks))
        ]
        assert 4 < len(said[0]) < 40 and set(said[0]) == set(said[1])
        assert said[2] == said[3] == [said[0][-1].replace("True", "False")]


def test_peers_take_the_first_ones_initial_state_and_it_outlives_its_folder(tmp_path, make_fleet):
    fleet = make_fleet(2, SCRIPTS / "gan.py", out := tmp_path / "out", on_loss="cover", timeout=1)
    fleet.begin(paused=True)[1].set_lr(0.002, at_step=12)
    fleet[0].resume(until=5)
    fleet.until(1, lambda status: status["step"] == 5)
    fleet.kill(0)
    fleet[1].resume(until=15)
    assert fleet.until(1, lambda status: status["step"] == 15)["covering"] == [0]
    shutil.rmtree(fleet.state(0))
    fleet.start(0)
    fleet.until(0, lambda status: status["step"] == 15)
    assert fleet[0].statistics() == fleet[1].statistics()
    fleet[1].resume()
    fleet.wait()
    shutil.copy(out / "weights.safetensors", fleet.state(0))
    assert json.loads(mesh("verify", fleet.state(0), "--json"))["step"] == 24


def test_set_lr_scales_every_group_and_the_scheduler_does_not_see_it(tmp_path, make_fleet):
    watch = """
    if step.number in (9, 10):
        print("rates", *schedule.get_last_lr(), *(group["lr"] for group in optimizer.param_groups))
        before = [p.detach().clone() for p in model.parameters()]
        for p in model.parameters():
            p.grad = torch.ones_like(p)
        optimizer.step()
        print("moved", *((old - p).mean().item() for old, p in zip(before, model.parameters())))
    """
    fleet = make_fleet(1, script_with(tmp_path, watch), tmp_path / "out").begin(paused=True)
    fleet[0].set_lr(0.5, at_step=10), fleet[0].resume()
    lines = [line.split() for line in fleet.wait().log(0).splitlines() if line.startswith(("rates", "moved"))]
    figures = [list(map(float, line[1:])) for line in lines]
    for done, factor, (rates, moved) in ((10, 1, figures[:2]), (11, 4, figures[2:])):
        assert rates == pytest.approx([0.125 * 0.9**done, 0.05 * 0.9**done] * 2)
        assert moved == pytest.approx([factor * rate for rate in rates[:2]], rel=1e-4)


def test_a_corrupt_peer_is_repaired_and_nobody_leads_the_replay(tmp_path, make_fleet):
    body = """
    if step.leader:
        print("led", step.number)
    if step.number == 12 and init().rank == 1 and not globals().get("struck"):
        struck = model.weight.data.add_(1) is not None
    """
    finish(script := script_with(tmp_path, body), "one", folder=tmp_path)
    fleet = make_fleet(2, script, tmp_path / "two").begin().wait()
    assert files_in(tmp_path / "one") == files_in(tmp_path / "two") and "replaying" in fleet.log(1)
    led = [line for rank in fleet.ranks for line in fleet.log(rank).splitlines() if line.startswith("led")]
    assert led == [f"led {number}" for number in range(30)]


@pytest.mark.parametrize("number", [3, 29])
def test_a_round_that_only_the_leader_makes_is_named(tmp_path, make_fleet, number):
    script = script_with(tmp_path, f"step.leader and step.number == {number} and step.map(len, rows)")
    fleet = make_fleet(2, script, tmp_path / "out", timeout=1).begin()
    eventually(lambda: "must not depend on step.leader" in fleet.log(0) + fleet.log(1))
    assert not (tmp_path / "out/weights.safetensors").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_lone_script_that_is_interrupted_does_not_go_on_and_resumes(tmp_path, number):
    body = "if step.number == 7 and sys.argv[2:]:\n    print('slow', flush=True)\n    time.sleep(1)"
    finish(script := script_with(tmp_path, body, "print('after the loop')"), "whole", folder=tmp_path)
    (log := tmp_path / "log").touch()
    process = spawn([script, "cut", "slowly"], tmp_path, log)
    eventually(lambda: "slow\n" in log.read_text())
    os.kill(process.pid, number)
    process.join(60)
    assert process.exitcode and "after the loop" not in log.read_text() and not files_in(tmp_path / "cut")
    if number == signal.SIGTERM:
        assert "not by break" not in log.read_text()
        assert "its newest checkpoint is of step 8" in mesh_says(
            "export", tmp_path / "cut", "--out", tmp_path / "early"
        )
    said = finish(script, "cut", folder=tmp_path)
    assert ("from the checkpoint of step 8" in said) == (number != signal.SIGKILL)
    assert "the script's arguments were ['cut', 'slowly']" in said
    assert files_in(tmp_path / "cut") == files_in(tmp_path / "whole")


def mesh_says(*arguments, **options):
    return finish(*arguments, folder=Path(arguments[1]).parent, **options)


def test_mesh_run_takes_the_scripts_out_moves_its_end_and_lets_it_finish(tmp_path):
    after = """
with init().main_first():
    if init().leader:
        time.sleep(0.5)
        open("made", "w").close()
    print("after", open("made").read(), init().leader)
"""
    script = script_with(tmp_path, after=after)
    finish(script, "alone", folder=tmp_path)
    (tmp_path / "made").unlink()
    said = mesh(
        "run", script_with(tmp_path, after=after), "--steps", 12, "--out", "run", "--", "unused", cwd=tmp_path
    )
    assert sorted(line for line in said.splitlines() if line.startswith("after")) == [
        "after  False",
        "after  True",
    ]
    assert not (tmp_path / "unused").exists() and files_in(tmp_path / "run") != files_in(tmp_path / "alone")
    result = json.loads(mesh("run", script, "--peers", 1, "--json", "--", "run", cwd=tmp_path))
    assert result["peers"][0]["counters"]["steps"] == 18 and files_in(tmp_path / "run") == files_in(
        tmp_path / "alone"
    )


def test_an_exception_shows_its_traceback_and_names_the_peer(tmp_path):
    script = script_with(
        tmp_path, "if step.number == 3 and init().rank == 1:\n    raise KeyError('the cause')"
    )
    said = mesh_says("run", script, "--out", "out", "--restarts", 0, "--", "out", fails=True)
    assert "rank 1: Traceback" in said and 'train.py", line 17' in said
    assert "the script failed on rank 1: KeyError: 'the cause'" in said.splitlines()[-1]


@pytest.mark.gpu
@pytest.mark.needs("transformers")
@pytest.mark.timeout(500)
def test_a_compiled_bf16_model_with_ragged_batches_on_1_and_2_peers(tmp_path, make_fleet):
    fleets = [
        make_fleet(peers, SCRIPTS / "compiled.py", tmp_path / str(peers), device="cuda", recheck=0.5)
        for peers in (1, 2)
    ]
    for fleet in fleets:
        fleet.begin()
    logs = [fleet.wait().log(0) for fleet in fleets]
    assert files_in(tmp_path / "1") == files_in(tmp_path / "2") != {} and "mismatch" not in logs[1]
    assert int(logs[0].rpartition("graphs:")[2]) >= 3


def test_a_scripts_peers_join_move_and_leave(tmp_path, make_fleet, device):
    """The newcomer starts with other weights."""
    (script := tmp_path / "train.py").write_text(
        LINE.replace("rows = ", "model.to(init().device).bias.data += 0 if init().leader else 1\nrows = ")
        .replace("torch.manual_seed(0)", "with init().main_first():\n    torch.manual_seed(0)")
        .replace("steps=30", "steps=600")
        .replace("0.9)", "0.999)")
    )
    make_fleet(1, script, tmp_path / "one", device=device).begin().wait()
    fleet = make_fleet(1, script, tmp_path / "two", device=device).begin(paused=True)
    fleet[0].resume(until=5)
    fleet.until(newcomer := fleet.join(0), lambda status: "run" in status)
    fleet[0].resume(until=300)
    fleet.until(newcomer, lambda status: status["step"] == 300 and status["paths"]["all_gather"])
    fleet.move(newcomer)
    fleet[0].resume(until=590)
    fleet.until(newcomer, lambda status: status["step"] > 300)
    assert fleet[0].leave() == 0
    # The member that its --join names is gone.
    fleet.kill(newcomer)
    fleet.start(newcomer)
    fleet.until(newcomer, lambda status: "run" in status)
    fleet[newcomer].resume()
    fleet.wait()
    assert files_in(tmp_path / "one") == files_in(tmp_path / "two") != {}
    assert "mismatch" not in fleet.log(0) + fleet.log(newcomer)


def test_a_peer_with_other_arguments_is_refused(tmp_path, make_fleet):
    fleet = make_fleet(1, script := script_with(tmp_path), "out", "--smoothing=0").begin(paused=True)
    place = f"--join={fleet.endpoints[0]}", f"--address={free_endpoint()}", f"--state={tmp_path / 'state'}"
    log = finish(
        "peer", script, *place, "--device=cpu", "--", "out", "--smoothing=0.3", folder=tmp_path, fails=True
    )
    assert "command line differs: out --smoothing=0.3 here, out --smoothing=0 there" in log
    assert fleet[0].status()["members"] == [0]


def test_a_script_cannot_join_a_group_that_runs_none(tmp_path, make_group):
    (group := make_group(1))[0].init(paused=True)
    place = f"--join={group.endpoints[0]}", f"--address={free_endpoint()}", f"--state={tmp_path / 'state'}"
    log = finish(
        "peer", script_with(tmp_path), *place, "--device=cpu", "--", "out", folder=tmp_path, fails=True
    )
    assert "does not run a script" in log


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gan", "classifier"])
def test_the_same_bytes_over_nccl_and_through_a_kill(tmp_path, make_fleet, name):
    script, argument = SCRIPTS / f"{name}.py", int(name == "gan")
    make_fleet(1, script, tmp_path / "one", argument, device="cuda").begin().wait()
    pair = make_fleet(2, script, tmp_path / "two", argument, device="cuda", link="nccl").begin(paused=True)
    for until in (5, 10):
        for rank in (1, 0):
            pair.until(rank, lambda status: status.get("nccl") == "up")
        pair[0].resume(until=until)
        assert pair.until(1, lambda status, until=until: status["step"] == until)["paths"]["nccl"]
        pair[0].resume(until=until + 2)
        pair.kill(1)
        pair.start(1)
        pair.until(1, lambda status, until=until: status["step"] == until + 2)
    pair[0].resume()
    pair.wait()
    assert files_in(tmp_path / "one") == files_in(tmp_path / "two") != {}
