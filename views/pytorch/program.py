"""Put together the program for `model.torch`."""

from pathlib import Path

from mesh.kernels import NUMERICS_VERSION
from mesh.kernels.core.backend import Backend
from mesh.program import Floats
from mesh.views.data.datasets import load_data
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.examples import FromDataset, FromFiles, TorchData
from mesh.views.pytorch.gradients import TorchGradients
from mesh.views.pytorch.module import UserModule
from mesh.views.pytorch.runtime import Runtime
from mesh.views.spec.card import CARD_VERSION, Card
from mesh.views.spec.job import Job, names_function
from mesh.views.spec.saved import read_weights
from mesh.views.training.trainer import Trainer
from mesh.views.training.updater import Updater


def pytorch_program(job: Job, folder: Path, backend: Backend, threads: int) -> Trainer:
    code = Code(folder)
    user = UserModule(job.model, job.seed, code, Runtime(backend, threads))
    if job.model.weights:
        user.adopt(read_weights(folder / Path(job.model.weights).expanduser()), strict=False)
    data = _open_data(job, folder, user)
    source = TorchGradients(job, user, data)
    updater = Updater(job, source.workspace, source.terms)
    return Trainer(job, source, updater, TorchServing(job, user, data, source, updater))


class TorchServing:
    def __init__(
        self, job: Job, user: UserModule, data: TorchData, source: TorchGradients, updater: Updater
    ) -> None:
        self.card = Card(CARD_VERSION, NUMERICS_VERSION, job.model, data.features)
        self._user, self._test, self._source, self._updater = user, data.test, source, updater

    def predict(self, inputs: Floats) -> Floats:
        return self._current().predict(inputs, self.card.features)

    def evaluate(self) -> dict[str, float]:
        return self._current().evaluate(self._test) if self._test else {}

    def weights(self) -> dict[str, Floats]:
        return self._current().export()

    def statistics(self) -> dict[str, dict[str, float]]:
        workspace = self._source.workspace
        return workspace.parameters.statistics(workspace.backend, self._updater.state)

    def _current(self) -> UserModule:
        self._source.assign(self._updater.state)
        return self._user


def _open_data(job: Job, folder: Path, user: UserModule) -> TorchData:
    if not names_function(job.data.train):
        data = load_data(job.data, folder, job.is_classifier)
        test = FromFiles(data.test, data.features, each_once=True) if data.test else None
        return TorchData(data.features, FromFiles(data.train, data.features, False), test, data.digest())

    def dataset(reference: str, key: str) -> FromDataset:
        make = user.code.function(reference)
        user.runtime.seed(job.seed)
        return FromDataset(make(), key)

    with user.code.running("loading the data set"):
        held_out = dataset(job.data.test, "data.test") if job.data.test else None
        train = dataset(job.data.train, "data.train")
        return TorchData(train.features(job.is_classifier), train, held_out, train.sample_digest())
