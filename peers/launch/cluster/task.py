"""Learn from the environment whether this process is one of the tasks of Slurm or torchrun."""

import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass

import psutil

from mesh.errors import BadValue

# Slurm numbers a batch script's step, and salloc's shell, from here on.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Task:
    #: slurm or torchrun.
    cluster: str
    rank: int
    size: int
    #: Among the tasks of its host.
    local_rank: int
    local_size: int
    #: Equal on the tasks that were started together. Those of an earlier start may have had it too.
    launch: str
    #: A name under which the other hosts know task 0's.
    first_host: str = ""
    #: The cores that it was given, if the cluster says.
    cores: int | None = None

    @property
    def is_on_one_host(self) -> bool:
        return self.local_size == self.size


def find_task(cluster: str | None) -> Task | None:
    """`cluster` is slurm, torchrun or none. Without it, this finds only a task that is one of several."""
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if not cluster:
        task = _torchrun_task() if is_torchrun else _slurm_task()
        return task if task and task.size > 1 else None
    if cluster == "none":
        return None
    if cluster not in ("slurm", "torchrun"):
        raise BadValue(f"the cluster cannot be {cluster!r}; expected slurm, torchrun or none")
    if cluster == "slurm" and is_torchrun:
        raise BadValue("torchrun has started this process, so its cluster is torchrun, also inside Slurm")
    if task := _slurm_task() if cluster == "slurm" else _torchrun_task():
        return task
    starter = "srun (without --pty)" if cluster == "slurm" else "torchrun"
    raise BadValue(f"--cluster {cluster} is for the tasks that {starter} starts, and this process is not one")


def _torchrun_task() -> Task | None:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    rank, size = _place("RANK", "WORLD_SIZE")
    # Hosts may differ in their count of restarts, and in how they spell MASTER_ADDR.
    launch = " ".join(os.environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT"))
    if (local_size := _number("LOCAL_WORLD_SIZE", 1) or 1) == size:
        launch += f" {socket.gethostname()}"
    first_host = os.environ.get("MASTER_ADDR", "").strip("[]")
    return Task("torchrun", rank, size, _number("LOCAL_RANK"), local_size, launch, first_host)


def _slurm_task() -> Task | None:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, but it runs once. So does a shell of --pty."""
    if not os.environ.keys() >= {"SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"}:
        return None
    if _number("SLURM_STEP_ID") >= _SPECIAL_STEPS or _is_in_batch_step():
        return None
    rank, size = _place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    if "SLURM_PTY_PORT" in os.environ and size > 1 and psutil.Process().terminal():
        return None
    counts = [
        int(count)
        for count, repeats in re.findall(
            r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
        )
        for _ in range(int(repeats or 1))
    ]
    node = _number("SLURM_NODEID")
    local_size = counts[node] if node < len(counts) else size if _number("SLURM_STEP_NUM_NODES") == 1 else 1
    launch = " ".join(os.environ.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    first_host, cores = os.environ.get("SLURMD_NODENAME", ""), _number("SLURM_CPUS_PER_TASK") or None
    return Task("slurm", rank, size, _number("SLURM_LOCALID"), local_size, launch, first_host, cores)


def _is_in_batch_step() -> bool:
    """A job that was submitted from inside a step inherits that step's variables."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if (title := " ".join(parent.cmdline()).strip()).startswith("slurmstepd"):
                return title.endswith(".batch]")
    return False


def _place(rank_name: str, size_name: str) -> tuple[int, int]:
    if (rank := _number(rank_name)) >= (size := _number(size_name)):
        raise BadValue(f"{rank_name} is {rank}, but {size_name} is only {size}")
    return rank, size


def _number(name: str, default: int = 0) -> int:
    if not (text := os.environ.get(name) or str(default)).isdecimal():
        raise BadValue(f"the variable {name} must be a whole number; got {text!r}")
    return int(text)
