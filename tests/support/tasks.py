"""Real processes with the variables that Slurm or torchrun would give them, and a run for them to train."""

import json
import os
import re
import subprocess
import sys
import tempfile

from mesh.peers import Client, MeshError
from tests.support import forks
from tests.support.daemons import PATIENCE_S, environment, eventually

# While a file names a step, the loop crawls from there on. So the run is unfinished whenever a fault comes.
SCRIPT = """
import os, sys, time
from pathlib import Path
import torch
from mesh.torch import init, join

with init().main_first():
    if init().leader:
        time.sleep(0.5)
        Path("downloaded").touch()
    assert Path("downloaded").exists()
torch.manual_seed(0)
model, rows = torch.nn.Linear(3, 1), torch.randn(40, 3)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for step in join(model, optimizer, rows, batch=8, steps=400, out=sys.argv[1]):
    step.backward(lambda x: (model(x)[:, 0] - x.sum(1).sin()).square().mean())
    optimizer.step()
    if step.number >= 10 and Path("crawl").exists():
        time.sleep(0.5)
print("the end", init().leader, Path(sys.argv[1], "weights.safetensors").exists())
"""


def resumed_steps(log):
    return [int(step) for step in re.findall(r"resuming .*from step (\d+)", log)]


def slurm_variables(rank, size, per_node=None, restarts=0):
    per_node = per_node or size
    place = {"PROCID": rank, "LOCALID": rank % per_node, "NODEID": rank // per_node, "NTASKS": size}
    step = {"STEP_NUM_TASKS": size, "STEP_TASKS_PER_NODE": f"{per_node}(x{size // per_node})", "STEP_ID": 0}
    job = {"JOB_ID": 7, "RESTART_COUNT": restarts}
    return {f"SLURM_{name}": str(value) for name, value in (place | step | job).items()}


def torchrun_variables(rank, size):
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
    launch = {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    return {name: str(value) for name, value in (place | launch).items()}


class Task:
    """`arguments` are Python's. Without a host, `mesh` is forked, which spares its imports."""

    def __init__(self, arguments, variables, host=None, cwd=None):
        self._files = out, errors = [tempfile.TemporaryFile("a+") for _ in range(2)]  # noqa: SIM115
        arguments = list(map(str, arguments))
        if forks.is_wanted() and arguments[:2] == ["-m", "mesh"] and not (host or cwd):
            command = __name__, json.dumps(variables), *arguments[2:]
            self.process = forks.Fork(command, environment(), out.fileno(), errors.fileno())
            self.process.stdin.close()
        else:
            command = *(host.prefix if host else ()), sys.executable, *arguments
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": errors}
            self.process = subprocess.Popen(command, env=environment(**variables), cwd=cwd, **streams)

    @property
    def output(self):
        return os.pread(self._files[0].fileno(), 1 << 24, 0).decode()

    @property
    def log(self):
        return os.pread(self._files[1].fileno(), 1 << 24, 0).decode()

    def end(self):
        return self.process.wait(4 * PATIENCE_S)

    def result(self):
        assert self.end() == 0 and "Traceback" not in self.log, self.log
        return json.loads(self.output or "null")

    def failure(self):
        assert self.end() != 0 and "Traceback" not in self.log and not self.output, self.log
        return self.log

    def client(self, nth=1):
        """Of the peer that its nth hint for the monitor names."""

        def hints():
            assert self.process.poll() is None, self.log
            return [line for line in self.log.splitlines() if "mesh monitor" in line][nth - 1 :]

        *_, keys, endpoint = eventually(hints, 3 * PATIENCE_S)[0].split()
        return Client(endpoint, keys=keys, timeout=30), keys

    def close(self):
        self.process.kill()
        self.process.wait()
        print(f"--- a task\n{self.log[-4000:]}")
        for file in self._files:
            file.close()


def status_past(client, step):
    def look():
        try:
            return (status := client.status(digest=False))["step"] > step and status
        except MeshError:
            return None

    return eventually(look, 3 * PATIENCE_S)


def task_maker():
    """The body of a fixture."""
    tasks = []

    def make(*arguments, **options):
        tasks.append(Task(*arguments, **options))
        return tasks[-1]

    yield make
    for task in tasks:
        task.close()


if __name__ == "__main__":
    from mesh.peers.cli import main

    os.environ.update(json.loads(sys.argv.pop(1)))
    main()
