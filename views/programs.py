"""Load the program that a job file names, or the cubic."""

from pathlib import Path
from typing import Protocol

from mesh.kernels.core.backend import Tier
from mesh.kernels.devices import open_tier
from mesh.program import Floats, Program
from mesh.views.cubic import Cubic
from mesh.views.spec.card import Card
from mesh.views.spec.job import Job, read_job

#: Among a PyTorch model's facts, the number of threads that a replay must use too.
THREADS_FACT = "--threads"


class Served(Program, Protocol):
    """What a daemon needs from a program, beyond its rounds."""

    @property
    def tier(self) -> Tier: ...

    @property
    def job(self) -> Job | None: ...

    @property
    def card(self) -> Card: ...

    @property
    def facts(self) -> dict[str, str]:
        """Everything of the job and its data that decides the bits, by field."""

    @property
    def default_shards(self) -> int | None:
        """None for one a peer."""

    @property
    def default_steps(self) -> int | None:
        """None for no end."""

    def predict(self, inputs: Floats) -> Floats:
        """One flat row of outputs for each flat row of raw inputs."""

    def evaluate(self) -> dict[str, float]:
        """The figures on the test set, if there is one."""

    def weights(self) -> dict[str, Floats]:
        """The parameters by name, in PyTorch's shapes."""

    def statistics(self) -> dict[str, dict[str, float]]:
        """Each parameter's min, max, mean, std and norm."""


def load_program(job_path: Path | None, device: str, threads: int = 1, text: bytes | None = None) -> Served:
    """`text` stands for the contents of the job's file."""
    if job_path is None:
        return Cubic(open_tier(device))
    return build_program(read_job(job_path, text), job_path.parent, device, threads)


def build_program(job: Job, folder: Path, device: str, threads: int = 1) -> Served:
    """The job's paths start from `folder`."""
    # These modules take a while to import, and the cubic needs none of them.
    if job.model.torch:
        from mesh.views.pytorch.program import TorchProgram

        return TorchProgram(job, folder, open_tier(device), threads)
    from mesh.views.data.datasets import load_data
    from mesh.views.inference.saved import read_weights
    from mesh.views.model.blueprint import expand
    from mesh.views.training.network import Network

    tier, takes_ids = open_tier(device, threads), expand(job.model.layers)[0].type == "embedding"
    pretrained = read_weights(folder / Path(job.model.weights).expanduser()) if job.model.weights else {}
    return Network(job, load_data(job.data, folder, job.is_classifier, takes_ids), tier, pretrained)
