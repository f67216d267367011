"""`mesh run --cluster` with real processes and made-up variables. test_launchers.py has the real thing."""

import os
import signal
import socket
import stat
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from mesh.errors import BadValue, StorageError
from mesh.peers import Client, MeshError
from mesh.peers.files import lock_folder
from mesh.peers.launch.cluster import invitation
from mesh.peers.launch.cluster.coordinator import Coordinator
from mesh.peers.launch.cluster.rendezvous import Cluster
from mesh.peers.launch.cluster.task import Task, find_task
from mesh.peers.launch.cluster.worker import Worker
from mesh.peers.store.outdir import OutDir
from tests.support.daemons import eventually
from tests.support.jobs import undisturbed
from tests.support.tasks import (
    SCRIPT,
    resumed_steps,
    slurm_variables,
    status_past,
    task_maker,
    torchrun_variables,
)

make_task = pytest.fixture(task_maker)
ENDLESS = "--steps", 10**9


@pytest.fixture
def srun(make_task, tmp_path):
    def start(size, *arguments, **place):
        command = "-m", "mesh", "run", "--cluster=slurm", "--out", tmp_path / "out", "--shards=4", "--json"
        return [make_task([*command, *arguments], slurm_variables(r, size, **place)) for r in range(size)]

    return start


def found(monkeypatch, variables, cluster=None):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        return find_task(cluster)


def test_only_one_of_several_tasks_is_found_unasked(monkeypatch):
    uneven = {"SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NODEID": "2", "SLURM_LOCALID": "1"}
    task = found(monkeypatch, step := slurm_variables(7, 8) | uneven)
    assert (task.cluster, task.rank, task.size, task.local_rank, task.local_size) == ("slurm", 7, 8, 1, 2)
    assert task.launch != found(monkeypatch, step | {"SLURM_RESTART_COUNT": "1"}).launch
    assert found(monkeypatch, step | torchrun_variables(1, 2)).cluster == "torchrun"
    batch = {name: value for name, value in slurm_variables(0, 8).items() if "STEP" not in name}
    shell = slurm_variables(0, 8) | {"SLURM_STEP_ID": "4294967290"}
    for lone in (batch, shell, slurm_variables(0, 1), step | torchrun_variables(0, 1), {"RANK": "1"}):
        assert found(monkeypatch, lone) is None
    assert found(monkeypatch, step, "none") is None
    assert found(monkeypatch, slurm_variables(0, 1), "slurm").size == 1
    for variables, cluster, cause in (
        (batch, "slurm", "tasks that srun"),
        (step, "torchrun", "tasks that torchrun"),
        (step | torchrun_variables(1, 2), "slurm", "its cluster is torchrun"),
        (step, "pbs", "cannot be 'pbs'"),
        (step | {"SLURM_PROCID": "8"}, None, "SLURM_PROCID is 8"),
        (step | {"SLURM_LOCALID": "x"}, None, "SLURM_LOCALID must be a whole number"),
    ):
        with pytest.raises(BadValue, match=cause):
            found(monkeypatch, variables, cluster)


def test_without_the_option_each_task_trains_by_itself_as_in_the_first_release(make_task, job, tmp_path):
    def sweep(rank, *options):
        arguments = job, "--peers=1", "--steps=20", "--out", tmp_path / f"out{rank}", "--json", *options
        return make_task(["-m", "mesh", "run", *arguments], slurm_variables(rank, 2))

    warned, told = sweep(0), sweep(1, "--cluster=none")
    assert warned.result()["digest"] == told.result()["digest"] == undisturbed(job, 20)
    assert "Pass --cluster slurm" in warned.log and "--cluster" not in told.log


def test_what_cannot_be_a_group_is_refused(make_task, tmp_path):
    out = "--cluster=slurm", "--out", tmp_path / "out"
    for arguments, size, cause in (
        (out[:1], 2, "needs --out"),
        ((*out, "--peers=3"), 2, "has started 2 tasks"),
        ((*out, "--link=shm"), 2, "the tasks are on several"),
        ((*out, "--device=cpu,cpu,cpu"), 2, "lists 3 devices"),
        ((*out, "--interface=absent0"), 2, "has no interface 'absent0'"),
        (out, 65, "at most 64 peers"),
    ):
        assert cause in make_task(["-m", "mesh", "run", *arguments], slurm_variables(0, size, 1)).failure()
    assert not (tmp_path / "out").exists()


def cluster(rank, size=2):
    return Cluster(Task("slurm", rank, size, rank, size, "7 0 0"), start_timeout_s=1, timeout_s=0.1)


def test_a_task_that_waits_in_vain_says_for_what(tmp_path):
    with pytest.raises(MeshError, match="All tasks must share that folder"), Worker(cluster(1), tmp_path):
        pass
    with Coordinator(cluster(0, 3), tmp_path) as coordinator, Worker(cluster(1, 3), tmp_path):
        with pytest.raises(MeshError, match="tasks of rank 2 have not come"):
            coordinator.gather()
        with pytest.raises(MeshError, match="another process is its task 1"), Worker(cluster(1, 3), tmp_path):
            pass


def test_workers_pass_over_what_a_killed_coordinator_has_left(tmp_path):
    with Coordinator(cluster(0), tmp_path) as coordinator:
        # Its address is even that of a live coordinator, but its keys are not.
        (addresses,) = invitation.find(tmp_path, cluster(0).task).values()
        invitation.publish(stale := invitation.create(tmp_path, cluster(0).task), addresses)
        with Worker(cluster(1), tmp_path) as worker:
            coordinator.gather()
            assert worker.folder == coordinator.folder
            assert eventually(lambda: worker.plan.endpoints) == coordinator.plan.endpoints
        stale.chmod(0o755)
        assert list(invitation.find(tmp_path, cluster(0).task)) == [coordinator.folder]
        coordinator.open_out(tmp_path).close(publish=False)
        assert not stale.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


def test_two_torchrun_jobs_that_differ_only_in_their_first_host_keep_apart(tmp_path, monkeypatch):
    def on_host(address, rank, master):
        own = [SimpleNamespace(family=socket.AF_INET, address=each) for each in ("127.0.0.1", address)]
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": own})
        return Task("torchrun", rank, 4, rank % 2, 2, "none 29500", master)

    folders = []
    for address, master in ("192.0.2.1", "127.0.0.1"), ("192.0.2.2", "198.51.100.2"):
        folders.append(invitation.create(tmp_path, on_host(address, 0, master)))
        invitation.publish(folders[-1], [])
    for address, master, job in (
        ("192.0.2.1", "127.0.0.1", 0),
        ("192.0.2.3", "192.0.2.1", 0),
        ("192.0.2.4", "192.0.2.2", 1),
        ("192.0.2.4", "198.51.100.2", 1),
    ):
        assert list(invitation.find(tmp_path, on_host(address, 1, master))) == [folders[job]]


def test_a_leftover_peer_keeps_its_folder(tmp_path):
    with (
        lock_folder(tmp_path / "state/generation-1/1", "daemon"),
        pytest.raises(StorageError, match="generation-1/1 is in use by another daemon"),
    ):
        OutDir(tmp_path, patience_s=0.2)
    OutDir(tmp_path, patience_s=0.2).close(publish=False)


def test_a_lost_task_ends_the_others_and_the_run_resumes_on_another_number(srun, tmp_path):
    first, second = srun(2, *ENDLESS, "--timeout=1", "--audit-every=0.1", "--checkpoint-every=0.1")
    client, keys = first.client()
    assert not any(stat.S_IMODE(p.stat().st_mode) & 0o077 for p in (Path(keys), *Path(keys).glob("*.key*")))
    with pytest.raises(MeshError, match="needs --keys"):
        Client(client.endpoint, timeout=1).status()
    saved = eventually(lambda: client.status()["checkpoint_step"])
    end = client.pause() + 200
    second.process.kill()
    assert "task 1 is lost" in first.failure()
    (lone,) = srun(1, "--steps", end, restarts=1)
    assert lone.result()["digest"] == undisturbed(None, end, 4)
    assert resumed_steps(lone.log)[0] >= saved
    assert not list((tmp_path / "out").glob(".rendezvous*"))


def test_the_result_is_printed_once(make_task, job, tmp_path):
    command = (
        "-m",
        "mesh",
        "run",
        job,
        "--cluster=torchrun",
        "--out",
        tmp_path / "out",
        "--steps=30",
        "--json",
    )
    first, second = (make_task(command, torchrun_variables(rank, 2)) for rank in range(2))
    assert first.result()["digest"] == undisturbed(job, 30) and len(first.result()["peers"]) == 2
    assert second.result() is None and (tmp_path / "out/weights.safetensors").exists()


def test_one_tasks_refusal_ends_them_all(make_task, srun, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/weights.safetensors").touch()
    assert all("is not from a run that can be resumed" in task.failure() for task in srun(2))
    (tmp_path / "out/weights.safetensors").unlink()
    assert all("cuda:77: there is no such card" in task.failure() for task in srun(2, "--device=cpu,cuda:77"))


@pytest.mark.slow
def test_preemption_stops_the_group_at_one_step(srun):
    tasks = srun(3, *ENDLESS)
    seen = status_past(tasks[0].client()[0], 100)["step"]
    for task in tasks:
        task.process.send_signal(signal.SIGTERM)
    assert [task.end() for task in tasks] == [143] * 3
    step = int(tasks[0].log.partition("`--steps ")[2].partition("`")[0])
    first, _ = srun(2, "--steps", step + 100, restarts=1)
    assert first.result()["digest"] == undisturbed(None, step + 100, 4)
    assert resumed_steps(first.log) == [step] and step >= seen


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_preemption_waits_for_steps_of_seconds(make_task, tmp_path):
    def start(steps):
        options = "--cluster=slurm", "--out=out", "--audit-every=3600", f"--steps={steps}", "--json"
        command = "-m", "mesh", "run", "train.py", *options, "--", "out"
        return [make_task(command, slurm_variables(rank, 2), cwd=tmp_path) for rank in range(2)]

    (tmp_path / "train.py").write_text(SCRIPT.replace("(0.5)\nprint", "(3)\nprint"))
    (tmp_path / "crawl").touch()
    tasks = start(400)
    status_past(tasks[0].client()[0], 9)
    for task in tasks:
        task.process.send_signal(signal.SIGTERM)
    assert [task.end() for task in tasks] == [143] * 2
    (tmp_path / "crawl").unlink()
    first, _ = start(20)
    assert first.result()["step"] == 20 and resumed_steps(first.log)[0] > 10


@pytest.mark.slow
def test_a_crashed_daemon_is_restarted_and_a_lost_task_is_covered(srun):
    first, second, third = srun(3, "--steps=20000", "--on-loss=cover", "--timeout=1")
    client, keys = first.client()
    client.pause()
    other = Client(client.status()["peers"][1], keys=keys, timeout=60)
    os.kill(victim := other.status()["pid"], signal.SIGKILL)
    eventually(lambda: (status := other.status())["pid"] != victim and status["state"] == "paused")
    third.process.kill()
    eventually(lambda: "task 2 is lost" in first.log)
    client.resume()
    result = first.result()
    assert (result["digest"], result["restarts"]) == (undisturbed(None, 20000, 4), 1)
    assert second.result() is None and len(result["peers"]) == 2


@pytest.mark.slow
def test_without_task_0_the_others_exit_and_leave_no_daemon(srun):
    first, second = srun(2, *ENDLESS, "--on-loss=cover", "--timeout=1")
    status_past(first.client()[0], 10)
    daemons = [child for task in (first, second) for child in psutil.Process(task.process.pid).children()]
    first.process.kill()
    assert "task 0 is lost" in second.failure() and len(daemons) == 2
    assert eventually(lambda: not any(d.is_running() and d.status() != psutil.STATUS_ZOMBIE for d in daemons))


@pytest.mark.slow
@pytest.mark.needs("torch")
@pytest.mark.timeout(900)
def test_scripts_that_are_tasks_themselves(make_task, tmp_path):
    def start(size, out="out", script="train.py", **more):
        variables = [slurm_variables(rank, size) | {"MESH_TIMEOUT": "2"} | more for rank in range(size)]
        return [make_task([script, out.format(r)], variables[r], cwd=tmp_path) for r in range(size)]

    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "crawl").touch()
    assert "has out=" in start(2, "own{}")[0].failure()
    tasks = start(2)
    status_past(tasks[0].client()[0], 12)
    tasks[1].process.terminate()
    assert all("task 1 got SIGTERM" in task.failure() for task in tasks[:1]) and tasks[1].failure()
    first, second, third = start(3, MESH_ON_LOSS="cover")
    status_past(first.client()[0], 16)
    third.process.kill()
    (tmp_path / "crawl").unlink()
    assert [first.end(), second.end()] == [0, 0] and "resuming" in first.log
    assert [first.output, second.output] == ["the end True True\n", "the end False True\n"]
    assert [task.end() for task in start(2)] == [0, 0]
    (tmp_path / "crawl").touch()
    stayer, leaver = start(2, "less")
    client, keys = stayer.client()
    status_past(client, 11)
    with pytest.raises(MeshError, match="task 0 keeps the folder"):
        client.leave()
    assert Client(client.status()["peers"][1], keys=keys).leave() == 1
    assert (leaver.end(), leaver.output) == (0, "") and "not by break" not in leaver.log
    (tmp_path / "crawl").unlink()
    assert (stayer.end(), stayer.output) == (0, "the end True True\n")
    assert [task.end() for task in start(2, "own{}", MESH_CLUSTER="none")] == [0, 0]
    weights = {
        (tmp_path / out / "weights.safetensors").read_bytes() for out in ("out", "less", "own0", "own1")
    }
    assert len(weights) == 1
    (tmp_path / "broken.py").write_text(SCRIPT.replace("    optimizer.step()", "    1 / init().leader"))
    first, second = start(2, "broken", "broken.py")
    assert "task 1 has left" in first.failure() and second.end() and "ZeroDivisionError" in second.log
    caught = "with __import__('contextlib').suppress(OSError), init().main_first():\n    open('absent')\n"
    (tmp_path / "catches.py").write_text(SCRIPT.replace("torch.manual_seed", caught + "torch.manual_seed"))
    assert [task.end() for task in start(2, "caught", "catches.py")] == [0, 0]
    (tmp_path / "brief.py").write_text(
        SCRIPT.replace("    optimizer.step()", "    if step.number == 3: break")
    )
    assert [(task.end(), task.output[-5:]) for task in start(2, "brief", "brief.py")] == [(0, "True\n")] * 2
