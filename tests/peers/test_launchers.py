"""Under a real Slurm and a real torchrun, job files and scripts lose a task, resume, and keep their bits."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mesh.peers.store.checkpoints import listing
from mesh.peers.store.outdir import state_folders
from tests.support.daemons import PATIENCE_S, environment, eventually, free_port
from tests.support.hosts import hosts
from tests.support.jobs import ROOT, undisturbed
from tests.support.slurm import slurm
from tests.support.tasks import SCRIPT, resumed_steps, status_past, task_maker

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
make_task = pytest.fixture(task_maker)
STEPS, LONG_S = 10000, 5 * PATIENCE_S
TORCHRUN = "-m", "torch.distributed.run"


@pytest.fixture
def cluster(tmp_path):
    with slurm(tmp_path) as started:
        yield started
    for log in tmp_path.glob("slurm-*.out"):
        print(log.read_text())


@pytest.fixture
def lone_weights(tmp_path):
    """Writes train.py, and leaves it crawling."""
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "train.py", "lone"], cwd=tmp_path, env=environment(), check=True)
    (tmp_path / "downloaded").unlink()
    (tmp_path / "crawl").touch()
    return (tmp_path / "lone/weights.safetensors").read_bytes()


def saved_step(out):
    return max((step for folder in state_folders(out) for _, step, _ in listing(folder)), default=0)


def results_in(log):
    return [json.loads(line) for line in log.splitlines() if line.startswith("{")]


def kill_task(pids, variable):
    """The process of task 1 that its launcher has started, and not that one's daemon."""
    tasks = [p for p in map(psutil.Process, pids) if "python" in p.exe() and p.environ().get(variable) == "1"]
    (task,) = [process for process in tasks if process.parent() not in tasks]
    task.kill()


class Batch:
    def __init__(self, cluster, *arguments):
        self.slurm, self.id = cluster, cluster("sbatch", "--parsable", *arguments).strip()

    @property
    def log(self):
        path = self.slurm.cwd / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def wait_for_start(self, count):
        def has_started():
            assert self.slurm.field(self.id, "JobState") not in ("FAILED", "COMPLETED"), self.log
            return self.log.count("mesh monitor") >= count

        eventually(has_started, LONG_S)

    def requeue_on(self, nodes):
        self.slurm("scontrol", "requeuehold", self.id)
        eventually(lambda: self.slurm.field(self.id, "JobState") == "PENDING")
        self.slurm("scontrol", "update", f"JobId={self.id}", f"NumNodes={nodes}-{nodes}", f"NumTasks={nodes}")
        self.slurm("scontrol", "release", self.id)

    def wait_for_end(self):
        eventually(lambda: self.slurm.field(self.id, "JobState") in ("COMPLETED", "FAILED"), LONG_S)
        assert self.slurm.field(self.id, "JobState") == "COMPLETED", self.log


def test_slurm_runs_a_job_file_through_a_lost_task_and_two_requeues(cluster, job, tmp_path):
    options = "--out=out", f"--steps={STEPS}", "--checkpoint-every=0.2", "--audit-every=0.2", "--json"
    batch = Batch(cluster, ROOT / "deploy/train.sbatch", job, *options)
    batch.wait_for_start(1)
    eventually(lambda: saved_step(tmp_path / "out"))
    kill_task(cluster.nodes[1].pids(), "SLURM_PROCID")
    batch.wait_for_start(2)
    eventually(lambda: saved_step(tmp_path / "out") > resumed_steps(batch.log)[0])
    batch.requeue_on(1)
    batch.wait_for_end()
    ((result,), (first, second)) = results_in(batch.log), resumed_steps(batch.log)
    assert "task 1 is lost" in batch.log and "tcp://10.78.0.1:" in batch.log and 0 < first < second < STEPS
    assert result["digest"] == undisturbed(job, STEPS) and len(result["peers"]) == 1
    assert cluster.field(batch.id, "Restarts") == "2"


@pytest.mark.parametrize(
    "command", ["python train.py out", "mesh run train.py --cluster slurm --out out -- out"]
)
def test_slurm_runs_a_script_through_a_lost_task_and_a_requeue(cluster, lone_weights, tmp_path, command):
    text = (ROOT / "deploy/train.sbatch").read_text().replace('mesh run --cluster slurm "$@"', command)
    (tmp_path / "train.sbatch").write_text(text)
    batch = Batch(cluster, "train.sbatch")
    batch.wait_for_start(1)
    eventually(lambda: saved_step(tmp_path / "out"))
    kill_task(cluster.nodes[1].pids(), "SLURM_PROCID")
    batch.wait_for_start(2)
    # The other command stays on two nodes, so that the end of a group's run is seen too.
    if command.startswith("python"):
        batch.requeue_on(1)
    (tmp_path / "crawl").unlink()
    batch.wait_for_end()
    assert "task 1 is lost" in batch.log and resumed_steps(batch.log)[0] > 0
    assert batch.log.count("the end True True") == 1
    assert (tmp_path / "out/weights.safetensors").read_bytes() == lone_weights


def test_a_batch_script_without_srun_is_a_lone_peer(cluster, lone_weights, tmp_path):
    """Also if it was submitted from a step, whose variables it then has."""
    (tmp_path / "crawl").unlink()
    submit = "sbatch --parsable --nodes=2 --wrap 'python train.py out'"
    job = cluster("srun", "--ntasks=2", "sh", "-c", f"test $SLURM_PROCID = 1 || {submit}").strip()
    eventually(lambda: cluster.field(job, "JobState") == "COMPLETED", LONG_S)
    assert (tmp_path / "out/weights.safetensors").read_bytes() == lone_weights
    assert len(state_folders(tmp_path / "out")) == 1


def test_srun_takes_several_tasks_a_node(cluster, job):
    command = "srun", "--nodes=2", "--ntasks=3", "mesh", "run", job, "--steps=50", "--out=out", "--json"
    result = json.loads(cluster(*command, "--cluster=slurm"))
    assert result["digest"] == undisturbed(job, 50) and len(result["peers"]) == 3


@pytest.mark.needs("torch")
def test_torchrun_restarts_a_job_file_and_its_orphans_stop(make_task, job, tmp_path):
    def torchrun(*launcher):
        options = "--cluster=torchrun", "--out", out, f"--steps={STEPS}", "--checkpoint-every=0.2", "--json"
        place = "--master-addr=127.0.0.1", f"--master-port={port}"
        return make_task([*TORCHRUN, *place, *launcher, "run", job, *options], {})

    out, port = tmp_path / "out", free_port()
    agent = torchrun("--nproc-per-node=2", "--max-restarts=1", "-m", "mesh")
    agent.client()
    eventually(lambda: saved_step(out))
    kill_task([child.pid for child in psutil.Process(agent.process.pid).children()], "RANK")
    status_past(agent.client(2)[0], (first := resumed_steps(agent.log)[0]))
    # Its workers live on, in sessions of their own, and still have the folder.
    agent.process.kill()
    again = torchrun("--nproc-per-node=3", "--no-python", Path(sys.executable).with_name("mesh"))
    assert again.result()["digest"] == undisturbed(job, STEPS) and len(again.result()["peers"]) == 3
    assert "that started task 0 has gone" in agent.log and 0 < first < resumed_steps(again.log)[0] < STEPS


def test_torchrun_restarts_a_script_and_resumes_it_on_two_hosts(make_task, lone_weights, tmp_path):
    with hosts(2) as (one, two):
        one.connect(two, "cable", "10.78.0.1/24", "10.78.0.2/24")
        place = "--master-addr=127.0.0.1", "--nproc-per-node=3", "--max-restarts=1"
        agent = make_task([*TORCHRUN, *place, "train.py", "out"], {}, one, tmp_path)
        agent.client()
        eventually(lambda: saved_step(tmp_path / "out"))
        kill_task(one.pids(), "RANK")
        agent.client(2)
        os.kill(agent.process.pid, signal.SIGTERM)
        assert agent.end() and resumed_steps(agent.log)[0] > 0
        (tmp_path / "crawl").unlink()
        place = "--master-addr=10.78.0.1", "--nnodes=2"
        agents = [
            make_task([*TORCHRUN, *place, f"--node-rank={rank}", "train.py", "out"], {}, host, tmp_path)
            for rank, host in enumerate((one, two))
        ]
        assert [agent.end() for agent in agents] == [0, 0]
        assert [agent.output for agent in agents] == ["the end True True\n", "the end False True\n"]
    assert (tmp_path / "out/weights.safetensors").read_bytes() == lone_weights
