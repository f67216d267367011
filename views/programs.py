"""Pick the code for a job file or a saved model: layers, PyTorch, or with neither, the cubic."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from mesh.carrier import Carrier
from mesh.errors import BadValue
from mesh.kernels import DeviceError
from mesh.kernels.core.backend import Array
from mesh.kernels.core.communication import CommStream
from mesh.kernels.devices import open_backend
from mesh.program import Floats
from mesh.views.carrier.buckets import BUCKET_FLOATS
from mesh.views.cubic import Cubic, evaluate_cubic
from mesh.views.spec.card import Card
from mesh.views.spec.job import Job, read_job
from mesh.views.spec.saved import read_weights
from mesh.views.spec.workload import Workload

if TYPE_CHECKING:
    from mesh.kernels.cuda.backend import CudaBackend
    from mesh.views.pytorch.loop.program import LoopProgram
    from mesh.views.pytorch.runtime import Runtime


class SavedModel(Protocol):
    def predict(self, inputs: Array) -> Floats:
        """One flat row of outputs for each flat row of raw inputs."""


class _SavedCubic(NamedTuple):
    params: Floats

    def predict(self, inputs: Array) -> Floats:
        return evaluate_cubic(self.params, inputs.astype(np.float32))


class StoredJob(NamedTuple):
    job: Job
    #: Its paths start from here.
    folder: Path
    fingerprint: Mapping[str, str]


def load_program(
    job_path: Path | None, device: str, threads: int = 1, text: bytes | None = None, shards: int | None = None
) -> Workload:
    """`text` stands for the contents of the job's file, and `shards` for its key."""
    if job_path is None:
        return Cubic(open_backend(device))
    job = read_job(job_path, text)
    return build_program(replace(job, shards=shards or job.shards), job_path.parent, device, threads)


def build_program(
    job: Job, folder: Path, device: str, threads: int = 1, stored: Mapping[str, str] | None = None
) -> Workload:
    """The job's paths start from `folder`. With a `stored` run's fingerprint, it need only read that run."""
    # These modules take a while to import, and the cubic needs none of them.
    if job.model.torch:
        from mesh.views.pytorch.job.program import pytorch_program

        return pytorch_program(job, folder, device, threads, stored)
    from mesh.views.data.datasets import load_as_stored
    from mesh.views.model.blueprint import expand
    from mesh.views.training.network import network_program

    backend, takes_ids = open_backend(device, threads), expand(job.model.layers)[0].type == "embedding"
    pretrained = read_weights(folder / Path(job.model.weights).expanduser()) if job.model.weights else {}
    data = load_as_stored(job.data, folder, job.is_classifier, takes_ids, stored)
    return network_program(job, data, backend, pretrained)


def open_carrier(
    program: Workload, stream: CommStream | None = None, bucket_floats: int = BUCKET_FLOATS
) -> Carrier:
    """For `--link nccl`, unless `stream` is another way. Call it on the thread that made the program."""
    if isinstance(program, Cubic):
        raise BadValue("--link nccl is for layers and PyTorch models; the cubic has only four gradients")
    from mesh.views.training.carrier import TrainerCarrier
    from mesh.views.training.trainer import Trainer

    stream = stream or _open_nccl(program)
    if isinstance(program, Trainer):
        return TrainerCarrier(program, stream, bucket_floats)
    from mesh.views.pytorch.loop.carrier import LoopCarrier

    return LoopCarrier(cast("LoopProgram", program), stream, bucket_floats)


def _open_nccl(program: Workload) -> CommStream:
    if program.backend.name != "cuda":
        raise BadValue("--link nccl carries gradients between GPUs, and this peer's model is on the CPU")
    try:
        from mesh.kernels.cuda.comm_stream import NcclStream
    except ImportError as error:
        raise DeviceError(f"--link nccl needs the [nccl] extra of lockstep-mesh ({error})") from error
    card = cast("CudaBackend | Runtime", program.backend)
    return NcclStream(card.ordinal, lambda: int(card.stream))


def load_model(path: Path, card: Card, device: str) -> SavedModel:
    """The model of layers, or the cubic, that has that card and the weights in `path`."""
    backend, spec = open_backend(device), card.model
    if spec is None:
        if (params := read_weights(path).get("params")) is None or params.shape != (4,):
            raise BadValue(f"the weights in {path.parent} are not the cubic's")
        return _SavedCubic(params)
    from mesh.views.inference.saved import SavedNetwork

    return SavedNetwork(spec, card.features, read_weights(path), backend, card.precision)


def evaluate_model(
    weights: Path, card: Card, stored: StoredJob | None, data: Path | None, device: str
) -> dict[str, Any]:
    """The metrics on `data`, or else on the job's test set, or else on its validation set."""
    from mesh.views.inference.metrics import measure

    assert card.model
    if stored is None and card.model.torch:
        raise BadValue(f"an export does not say where {card.model.torch} is; evaluate the run's own folder")
    if data is None and not (stored and stored.job.data.has_held_out):
        raise BadValue("give a file to evaluate on: no test set and no validation set is recorded")
    if stored and card.model.torch:
        from mesh.views.pytorch.job.program import stored_evaluation

        job, folder, fingerprint = stored
        evaluate = stored_evaluation(job, folder, fingerprint, card.features, weights, data, device)
    else:
        from mesh.views.data.datasets import held_out_examples, read_examples
        from mesh.views.inference.saved import SavedNetwork

        network = SavedNetwork(
            card.model, card.features, read_weights(weights), open_backend(device), card.precision
        )
        if data:
            examples = read_examples(data, card.features)
        else:
            assert stored
            examples = held_out_examples(stored.job.data, stored.folder, card.features, stored.fingerprint)
        evaluate = partial(network.evaluate, examples)
    return measure(evaluate, card.features, card.model.loss)
