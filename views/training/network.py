"""Put together the program for a job file's layers."""

from functools import cache, partial

from mesh.errors import BadValue
from mesh.kernels import OutOfMemory
from mesh.kernels.core.backend import Backend
from mesh.program import Floats
from mesh.views.data.classes import class_weights
from mesh.views.data.datasets import Data, Examples
from mesh.views.inference.forward import Inference
from mesh.views.inference.metrics import Pairs
from mesh.views.model.model import Model
from mesh.views.model.objective import Objective
from mesh.views.model.resident import ResidentData, place
from mesh.views.spec.card import card_of
from mesh.views.spec.job import Job
from mesh.views.training.footprint import TooLarge, require_room
from mesh.views.training.layer_gradients import LayerGradients
from mesh.views.training.trainer import Trainer
from mesh.views.training.updater import Updater
from mesh.views.training.validation import add_validation


def network_program(job: Job, data: Data, backend: Backend, pretrained: dict[str, Floats]) -> Trainer:
    model = Model(job.model, data.features, job.optimizer.no_decay, job.precision, job.data.augment)
    if not model.parameters.trained:
        raise BadValue("model.layers has nothing to train; add a dense layer, or freeze less")
    objective = Objective(job.model.loss, model)
    objective.check(data)
    if job.model.class_weights:
        assert isinstance(data.train, Examples)
        weights = class_weights(job.model.class_weights, data.train.y, data.features.classes, model.outputs)
        objective = Objective(job.model.loss, model, weights)
    source = LayerGradients(job, objective, data, backend, pretrained)
    try:
        require_room(job, source)
        updater = Updater(job.in_steps(source.epoch_examples), source.workspace, source.terms)
        serving = LayerServing(job, objective, data, backend, updater)
        trainer = Trainer(job, source, updater, serving)
        if data.validation:
            evaluate = partial(serving.evaluate_on, place(backend, data.validation, model, each_once=True))
            epoch_steps, digest = trainer.schedule.epoch_steps, data.digest(data.validation)
            add_validation(trainer, job, epoch_steps, digest, evaluate).require_metric()
        return trainer
    except OutOfMemory as error:
        advice = "" if isinstance(error, TooLarge) else "; shrink it or the batch, or use more shards"
        raise OutOfMemory(
            f"{error}. The model has {model.parameters.size:,} parameters, and {model.activations:,} "
            f"activations for each of a shard's {-(-job.batch // job.shards):,} examples{advice}"
        ) from error


class LayerServing:
    def __init__(
        self, job: Job, objective: Objective, data: Data, backend: Backend, updater: Updater
    ) -> None:
        self.card, model = card_of(job.model, data.features, precision=job.precision), objective.model
        self._objective, self._backend, self._updater = objective, backend, updater
        self._parameters, self._inference = model.parameters, Inference(model, backend)
        self._test = cache(lambda: data.test and place(backend, data.test, model, each_once=True))

    def predict(self, inputs: Floats) -> Floats:
        return self._inference.predict(self._updater.state, inputs)

    def evaluate(self) -> dict[str, float]:
        test = self._test()
        return self.evaluate_on(test, None) if test else {}

    def evaluate_on(self, examples: ResidentData, pairs: Pairs | None) -> dict[str, float]:
        return self._inference.evaluate(self._updater.state, examples, self._objective, pairs)

    def weights(self) -> dict[str, Floats]:
        flat = self._updater.state.narrow(0, 0, self._parameters.size)
        return self._parameters.export(self._backend.peek(flat))

    def statistics(self) -> dict[str, dict[str, float]]:
        return self._parameters.statistics(self._backend, self._updater.state)
