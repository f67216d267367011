"""Put together the program for a job with `model.torch`."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from mesh.errors import BadValue
from mesh.kernels.core.backend import Backend
from mesh.kernels.devices import open_backend
from mesh.program import Floats
from mesh.views.data.datasets import read_examples
from mesh.views.inference.metrics import Evaluation, Pairs
from mesh.views.pytorch.datasets import DataSet, Source
from mesh.views.pytorch.job.examples import FromFiles
from mesh.views.pytorch.job.gradients import TorchGradients
from mesh.views.pytorch.job.loaded import SKIP_ADVICE, LoadedJob
from mesh.views.pytorch.job.module import LOSS_PREFIX
from mesh.views.pytorch.loop.extras import is_stateful
from mesh.views.pytorch.loop.program import LoopProgram
from mesh.views.pytorch.loop.state import LoopState
from mesh.views.pytorch.runtime import Runtime, choose_device
from mesh.views.pytorch.weights import adopt
from mesh.views.spec.card import card_of
from mesh.views.spec.features import Features
from mesh.views.spec.fingerprint import THREADS_KEY
from mesh.views.spec.job import Job, names_function
from mesh.views.spec.saved import read_weights
from mesh.views.training.trainer import Trainer
from mesh.views.training.updater import Updater
from mesh.views.training.validation import add_validation

if TYPE_CHECKING:
    from mesh.kernels.cuda.backend import CudaBackend


def pytorch_program(
    job: Job, folder: Path, device: str, threads: int, stored: Mapping[str, str] | None = None
) -> Trainer | LoopProgram:
    """See LoadedJob for `stored`."""
    program: Trainer | LoopProgram
    if job.optimizer.torch:
        loaded = LoadedJob(job, folder, Runtime(choose_device(device), threads, exact=job.exact), stored)
        program = _with_their_optimizer(loaded, job)
    else:
        backend = open_backend(device)
        runtime = Runtime(choose_device(backend.name), threads, backend.description, job.exact)
        if backend.name == "cuda":
            # One stream for PyTorch's launches and ours keeps them in order.
            torch.cuda.set_stream(torch.cuda.ExternalStream(int(cast("CudaBackend", backend).stream)))
        program = _with_our_optimizer(loaded := LoadedJob(job, folder, runtime, stored), job, backend)
    if loaded.data.validation:
        evaluate = partial(cast(TorchServing, program.serving).evaluate_on, loaded.data.validation)
        epoch_steps, digest = loaded.feed.schedule.epoch_steps, loaded.data.validation_digest
        add_validation(program, job, epoch_steps, digest, evaluate).require_metric()
    return program


def stored_evaluation(
    job: Job,
    folder: Path,
    stored: Mapping[str, str],
    features: Features,
    weights: Path,
    data: Path | None,
    device: str,
) -> Evaluation:
    """Of a stored run's weights: on `data`, or else on its test set, or else on its validation set."""
    runtime = Runtime(choose_device(device), int(stored.get(THREADS_KEY, 1)), exact=job.exact)
    loaded = LoadedJob(replace(job, model=replace(job.model, weights="")), folder, runtime, stored)
    is_shared_out = job.data.validation_share and not (data or job.data.test)
    if is_shared_out and loaded.data.validation_digest != stored.get("data.validation"):
        raise BadValue(f"{job.data.train} has changed since the model was trained")
    adopt(loaded.user.models, read_weights(weights), strict=True)
    train, source = loaded.data.train, loaded.data.test or loaded.data.validation
    if data and names_function(str(data)) != isinstance(train, DataSet):
        raise BadValue(f"{data} and {job.data.train} must both be files, or both be functions")
    if data and isinstance(train, FromFiles):
        source = FromFiles(read_examples(data, features), features, train.image_targets, each_once=True)
    elif data:
        with loaded.code.running("loading the data set"):
            source = loaded.dataset(job.data, str(data.absolute()), data.name)
    return partial(loaded.evaluate, source)


def _with_our_optimizer(loaded: LoadedJob, job: Job, backend: Backend) -> Trainer:
    source = TorchGradients(loaded, backend)
    updater = Updater(loaded.job, source.workspace, source.terms)

    def statistics() -> dict[str, dict[str, float]]:
        return source.workspace.parameters.statistics(backend, updater.state)

    return Trainer(
        job, source, updater, TorchServing(loaded, lambda: source.assign(updater.state), statistics)
    )


class TorchServing:
    def __init__(
        self,
        loaded: LoadedJob,
        assign: Callable[[], None],
        statistics: Callable[[], dict[str, dict[str, float]]],
    ) -> None:
        """`assign` gives the module the present state."""
        self.card = card_of(loaded.job.model, loaded.data.features, precision=loaded.job.precision)
        self.statistics = statistics
        self._loaded, self._assign = loaded, assign

    def predict(self, inputs: Floats) -> Floats:
        self._assign()
        return self._loaded.user.predict(inputs, self.card.features)

    def evaluate(self) -> dict[str, float]:
        return self.evaluate_on(self._loaded.data.test, None)

    def evaluate_on(self, source: Source | None, pairs: Pairs | None) -> dict[str, float]:
        self._assign()
        return self._loaded.evaluate(source, pairs)

    def weights(self) -> dict[str, Floats]:
        self._assign()
        return self._loaded.user.export()


def _with_their_optimizer(loaded: LoadedJob, job: Job) -> LoopProgram:
    """The loop that a script would have, with the job's parts in it."""
    optimizer, scheduler = _optimizer_of(loaded)
    state = LoopState(loaded.user.models, [optimizer], {"scheduler": scheduler}, job.model.exact)
    program = LoopProgram(state, loaded.feed, loaded.runtime, loaded.job.steps if job.epochs else None)
    program.job, program.default_steps = loaded.job, loaded.job.steps
    program.checks, program.skip_advice = job.model.check, SKIP_ADVICE
    program.note_tried(loaded.objective)
    initial = b"".join(state.save())
    program.initial = lambda: initial
    program.fingerprint = loaded.fingerprint(hashlib.sha256(initial).hexdigest()[:24]) | state.fingerprint
    program.serving = TorchServing(loaded, lambda: None, program.statistics)

    def loop() -> None:
        number = program.step
        while True:
            running = loaded.code.running(f"step {number}")
            with running, program.hooks.installed(), program.stepping(number, lambda: False) as step:
                step.backward(loaded.objective)
                if job.optimizer.clip:
                    torch.nn.utils.clip_grad_norm_(state.parameters.values(), job.optimizer.clip)
                optimizer.step()
                if scheduler:
                    scheduler.step()
            number = program.next_step()

    program.hand_to(loop)
    return program


def _optimizer_of(loaded: LoadedJob) -> tuple[Optimizer, Any]:
    reference = loaded.job.optimizer.torch
    make = loaded.code.function(reference)
    loaded.runtime.seed(loaded.job.seed)
    with loaded.code.running(reference):
        made = make(loaded.user.module)
    optimizer, scheduler = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    if not (isinstance(optimizer, Optimizer) and (scheduler is None or is_stateful(scheduler))):
        raise BadValue(f"{reference} must return an optimiser, or (optimiser, scheduler)")
    if isinstance(scheduler, ReduceLROnPlateau):
        raise BadValue(
            f"{reference}: a plateau scheduler needs a validation loss; write the loop with mesh.torch.join"
        )
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if loss := loaded.user.models.get(LOSS_PREFIX):
        for name, parameter in loss.named_parameters():
            if parameter.requires_grad and id(parameter) not in held:
                raise BadValue(f"{reference} leaves out the loss's parameter {name}; add it, or freeze it")
    return optimizer, scheduler
