"""Refuse a job of layers that cannot fit its device, and say how many shards would."""

from mesh.kernels import OutOfMemory
from mesh.kernels.core.jit import blocks
from mesh.limits import MAX_SHARDS
from mesh.views.spec.job import Job
from mesh.views.training.layer_gradients import LayerGradients
from mesh.views.training.optimizer import Optimizer
from mesh.views.training.updater import state_copies


class TooLarge(OutOfMemory):
    """Its message has the advice."""


def require_room(job: Job, source: LayerGradients) -> None:
    """It counts what a peer needs alone: the state, a vector for each level of the tree, and one pass."""
    backend, floats = source.workspace.backend, Optimizer(job, source.workspace.parameters).state_size

    def needed(shards: int) -> int:
        vectors = max(1, (shards - 1).bit_length()) * source.workspace.width
        state = state_copies(job, backend, floats) * floats
        return 4 * (state + vectors) + source.pass_bytes(1, blocks(job.batch, shards))

    if (size := needed(shards := job.shards)) <= backend.capacity:
        return
    advice = "More shards would not help: shrink the model"
    while shards < min(job.batch, MAX_SHARDS):
        if (less := needed(shards := min(2 * shards, job.batch, MAX_SHARDS))) <= backend.capacity:
            advice = f"Use more shards: with {shards}, it needs {less:,}"
            break
    room = f"the {backend.description} has {backend.capacity:,}"
    raise TooLarge(f"out of memory: training needs {size:,} bytes, and {room}. {advice}")
