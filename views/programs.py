"""Load the program that a job file names, or the cubic."""

from pathlib import Path

from mesh.kernels.devices import open_backend
from mesh.views.cubic import Cubic
from mesh.views.spec.job import Job, read_job
from mesh.views.spec.workload import Workload


def load_program(job_path: Path | None, device: str, threads: int = 1, text: bytes | None = None) -> Workload:
    """`text` stands for the contents of the job's file."""
    if job_path is None:
        return Cubic(open_backend(device))
    return build_program(read_job(job_path, text), job_path.parent, device, threads)


def build_program(job: Job, folder: Path, device: str, threads: int = 1) -> Workload:
    """The job's paths start from `folder`."""
    # These modules take a while to import, and the cubic needs none of them.
    if job.model.torch:
        from mesh.views.pytorch.program import TorchProgram

        return TorchProgram(job, folder, open_backend(device), threads)
    from mesh.views.data.datasets import load_data
    from mesh.views.inference.saved import read_weights
    from mesh.views.model.blueprint import expand
    from mesh.views.training.network import Network

    backend, takes_ids = open_backend(device, threads), expand(job.model.layers)[0].type == "embedding"
    pretrained = read_weights(folder / Path(job.model.weights).expanduser()) if job.model.weights else {}
    return Network(job, load_data(job.data, folder, job.is_classifier, takes_ids), backend, pretrained)
