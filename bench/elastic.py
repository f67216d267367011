"""What a join costs those who train, and how well shards follow speed."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.works import ROOT, SCRATCH, Row, Trial
from mesh.peers import Client, Unreachable
from tests.support.daemons import free_endpoint
from tests.support.jobs import noise, write_job

#: Three machines that fit on two cores, the last four times as slow as the others.
_STRETCHES = 2, 2, 8
_SHARDS = 16
#: Around the ideal for speeds of 4, 4 and 1.
_SPLITS = (7, 7, 2), (8, 7, 1), (8, 8)


def mlp(*units: int, batch: int, shards: int) -> Path:
    """On 784 random inputs, with Adam."""
    hidden = [each for size in units for each in ({"type": "dense", "units": size}, {"type": "relu"})]
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    layers, optimizer = [*hidden, {"type": "dense", "units": 10}], {"type": "adam", "lr": 1e-4}
    job: Path = write_job(
        folder, layers, x=noise(1, 8192, 784), batch=batch, shards=shards, optimizer=optimizer
    )
    return job


class Peers:
    """Daemons with default options, over loopback TCP."""

    def __init__(
        self,
        stack: ExitStack,
        job: Path,
        devices: Sequence[str],
        counts: Sequence[int],
        stretches: Sequence[int],
    ) -> None:
        self._stack, self._job, self._counts = stack, job, ",".join(map(str, counts))
        self._stretches = stretches
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.endpoints = [free_endpoint() for _ in devices]
        for rank, device in enumerate(devices):
            self._start(rank, device, f"--rank={rank}", f"--peers={','.join(self.endpoints)}")
        for rank in range(len(devices)):
            self.until(rank, lambda status: status["state"] == "idle")
        Client(self.endpoints[0]).init()

    def join(self, device: str) -> int:
        self.endpoints.append(address := free_endpoint())
        self._start(
            rank := len(self.endpoints) - 1, device, f"--join={self.endpoints[0]}", f"--address={address}"
        )
        return rank

    def until(self, rank: int, condition: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        deadline_s = time.monotonic() + 300
        while time.monotonic() < deadline_s:
            with suppress(Unreachable):
                if condition(status := Client(self.endpoints[rank], timeout=1).status(digest=False)):
                    return status
            time.sleep(0.2)
        raise RuntimeError(f"rank {rank} did not get there")

    def ends(self, since_s: float) -> Any:
        """When rank 0's steps have ended, and which."""
        lines = (self._folder / "0.times").read_text().splitlines()[:-1]
        rows = np.array([line.split() for line in lines], float)
        return rows[rows[:, 0] >= since_s].T

    def rate(self, seconds: float) -> float:
        began_s = time.monotonic()
        time.sleep(seconds)
        times, steps = self.ends(began_s)
        return float((steps[-1] - steps[0]) / (times[-1] - times[0]))

    def _start(self, rank: int, device: str, *place: str) -> None:
        stretch = self._stretches[rank] if self._stretches else 1
        program = "-m", "bench.timed_peer", self._folder / f"{rank}.times", self._counts, stretch
        own = f"--device={device}", f"--state={self._folder / str(rank)}", "--quiet"
        command = (
            sys.executable,
            *program,
            "peer",
            self._job,
            *place,
            *own,
            *["--no-balance"] * bool(self._counts),
        )
        process = self._stack.enter_context(subprocess.Popen(list(map(str, command)), cwd=ROOT))
        self._stack.callback(process.kill)


@contextmanager
def training(
    job: Path, *devices: str, counts: Sequence[int] = (), stretches: Sequence[int] = ()
) -> Iterator[Peers]:
    with ExitStack() as stack:
        yield Peers(stack, job, devices, counts, stretches)


def join_pause(founders: int, batch: int) -> Trial:
    """The longest time between two steps of rank 0 during a join, with 101 MB of weights.

    A pair and its newcomer run at half speed, so that they fit on two cores.
    """
    job = mlp(5000, 4250, batch=batch, shards=4)
    with training(job, *["cpu"] * founders, stretches=[founders] * 3) as peers:
        peers.until(0, lambda status: status["step"] > 3)
        usual_s, began_s = 1 / peers.rate(6), time.monotonic()
        newcomer = peers.join("cpu")
        peers.until(newcomer, lambda status: status["counters"]["steps"] > 4)
        return float(np.diff(peers.ends(began_s)[0]).max()), {"a usual step": usual_s}


def slowed_rate(counts: Sequence[int] = ()) -> float:
    job, ranks = mlp(512, 512, batch=4096, shards=_SHARDS), len(counts) or len(_STRETCHES)
    with training(job, *["cpu"] * ranks, counts=counts, stretches=_STRETCHES) as peers:
        time.sleep(2 if counts else 10)
        return peers.rate(8)


def slowed() -> Trial:
    splits = (*_SPLITS, (5, 5, 6))
    return slowed_rate(), {f"the fixed split {counts}": slowed_rate(counts) for counts in splits}


def joined_by_a_cpu(job: Callable[[], Path]) -> Trial:
    """From the newcomer's admission on, so with its first copy of the state, and any that fall due after."""
    with training(job(), "cuda") as peers:
        peers.until(0, lambda status: status["step"])
        time.sleep(1)
        alone = peers.rate(4)
        peers.until(peers.join("cpu"), lambda status: status["rank"] in status.get("members", ()))
        return peers.rate(21), {"alone": alone}


ROWS: dict[str, Row] = {
    "cpu elastic pause of a lone peer s": partial(join_pause, 1, 256),
    "cpu elastic pause of a pair s": partial(join_pause, 2, 256),
    "cpu elastic slowed peer": slowed,
    "gpu elastic mlp joined by a cpu": partial(joined_by_a_cpu, partial(mlp, 256, 128, batch=256, shards=4)),
    "gpu elastic 100 MB joined by a cpu": partial(
        joined_by_a_cpu, partial(mlp, 5000, 4250, batch=256, shards=4)
    ),
}
