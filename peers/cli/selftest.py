"""`mesh selftest`: train small jobs in several ways on this machine, and compare the digests."""

import importlib.util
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
from mesh.peers.launch.options import RunOptions
from mesh.peers.launch.run import Run, open_run

_log = logging.getLogger("mesh")
#: Each model's digest. They change only with the numerics version, and with that of exact mode.
REFERENCES = {
    "layers": "4782120745f3588f8206a0ff6d67ee1460945516cd2c66fc2c317fcc60d390b2",
    "PyTorch": "7cdec1a5ae46ede69654d023b788b8a2c4b81ac5b83edc70fb825bc7c42824de",
}
_STEPS = {"layers": 200, "PyTorch": 20}
_JOB = """
batch = 48
shards = 6
data = { train = "data.npz" }
optimizer = { type = "adamw", lr = 0.01, clip = 1.0, schedule = "cosine" }

[model]
loss = "cross_entropy"
"""
_MODELS = {
    "layers": """layers = [
  { type = "conv", filters = 8, stride = 2 }, { type = "batch_norm" }, { type = "gelu" },
  { type = "flatten" }, { type = "dropout", p = 0.1 }, { type = "dense", units = 4 },
]""",
    "PyTorch": 'torch = "model.py:build"\nexact = true',
}
_MODULE = """
from torch import nn

def build():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(2),
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Flatten(), nn.Linear(128, 4),
    )
"""


class Trial(NamedTuple):
    model: str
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
    plans = [("layers", *way) for way in ways]
    if importlib.util.find_spec("torch"):
        # PyTorch is slow to start, so it runs only alone and through the kills.
        brief = [(on, killed) for on, killed in ways if killed or len(on) == 1]
        plans += [("PyTorch", on, killed) for on, killed in brief if "cuda" not in on or _pytorch_has_gpu()]
    with tempfile.TemporaryDirectory(prefix="mesh-") as folder:
        x, job = uniform(1, 500 * 64, 1.0).reshape(500, 8, 8, 1), Path(folder, "job.toml")
        np.savez(job.with_name("data.npz"), x=x, y=x[:, 3, 2:6, 0].argmax(axis=1))
        job.with_name("model.py").write_text(_MODULE)
        for model, devices, killed in plans:
            job.write_text(f"steps = {_STEPS[model]}{_JOB}{_MODELS[model]}")
            with open_run(RunOptions(job, devices)) as run:
                run.begin(paused=killed)
                if killed:
                    _kill_in_flight(run, _STEPS[model])
                digest = run.finish()[0]["digest"]
            yield Trial(model, devices, killed, digest)


def _pytorch_has_gpu() -> bool:
    from mesh.views.pytorch.runtime import choose_device

    return bool(choose_device("auto").type == "cuda")


def _kill_in_flight(run: Run, steps: int) -> None:
    """The pause just before the end makes sure that the run is not over when the kill comes."""
    run.call(lambda client: client.resume(until=steps - 1))
    victim = run.until(lambda status: status["step"] > 0)["pid"]
    os.kill(victim, signal.SIGKILL)
    run.until(lambda status: status["pid"] != victim and status["step"] == steps - 1)
    run.call(Client.resume)
