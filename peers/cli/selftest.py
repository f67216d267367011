"""`mesh selftest`: train one small job in several ways on this machine, and compare the digests."""

import logging
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mesh.kernels import DeviceError
from mesh.kernels.common.counter import uniform
from mesh.kernels.devices import open_backend
from mesh.peers.client import Client
from mesh.peers.launch.run import Run, RunOptions, open_run

_log = logging.getLogger("mesh")
#: What an x86-64 CPU and an H100 gave. It changes only with the numerics version.
REFERENCE = "4782120745f3588f8206a0ff6d67ee1460945516cd2c66fc2c317fcc60d390b2"
_STEPS = 200
_JOB = f"""
steps = {_STEPS}
batch = 48
shards = 6
data = {{ train = "data.npz" }}
optimizer = {{ type = "adamw", lr = 0.01, clip = 1.0, schedule = "cosine" }}

[model]
loss = "cross_entropy"
layers = [
  {{ type = "conv", filters = 8, stride = 2 }}, {{ type = "batch_norm" }}, {{ type = "gelu" }},
  {{ type = "flatten" }}, {{ type = "dropout", p = 0.1 }}, {{ type = "dense", units = 4 }},
]
"""


class Trial(NamedTuple):
    devices: Sequence[str]
    killed: bool
    digest: str


def trials() -> Iterator[Trial]:
    ways = [(["cpu"] * count, False) for count in (1, 2, 3)] + [(["cpu", "cpu"], True)]
    try:
        open_backend("cuda")
        ways += [(["cuda"], False), (["cuda", "cpu"], False), (["cuda", "cpu"], True)]
    except DeviceError as error:
        _log.info("only the CPU is tried: %s", error.__cause__ or error)
    with tempfile.TemporaryDirectory(prefix="mesh-") as folder:
        x, job = uniform(1, 500 * 64, 1.0).reshape(500, 8, 8, 1), Path(folder, "job.toml")
        np.savez(job.with_name("data.npz"), x=x, y=x[:, 3, 2:6, 0].argmax(axis=1))
        job.write_text(_JOB)
        for devices, killed in ways:
            with open_run(RunOptions(job, devices)) as run:
                run.begin(paused=killed)
                if killed:
                    _kill_in_flight(run)
                digest = run.finish()[0]["digest"]
            yield Trial(devices, killed, digest)


def _kill_in_flight(run: Run) -> None:
    """The pause just before the end makes sure that the run is not over when the kill comes."""
    run.call(lambda client: client.resume(until=_STEPS - 1))
    victim = run.until(lambda status: status["step"] > 0)["pid"]
    os.kill(victim, signal.SIGKILL)
    run.until(lambda status: status["pid"] != victim and status["step"] == _STEPS - 1)
    run.call(Client.resume)
