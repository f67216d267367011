"""Load a job's module, data and loss, and try them, whichever optimiser is to train them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from mesh.errors import BadValue
from mesh.views.data.datasets import load_data
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.datasets import DataSet
from mesh.views.pytorch.feed import Feed
from mesh.views.pytorch.job.examples import FromFiles, TorchData, features_of, sample_digest
from mesh.views.pytorch.job.module import INFERENCE_ROWS, UserModule
from mesh.views.pytorch.job.objective import Objective
from mesh.views.pytorch.job.survey import survey
from mesh.views.pytorch.job.tensors import require_plain_parameters
from mesh.views.pytorch.losses import ShardLoss
from mesh.views.pytorch.nested import to_device
from mesh.views.pytorch.runtime import Runtime
from mesh.views.pytorch.tensors import Buffers, buffer_homes, modules_of
from mesh.views.pytorch.trial import Trial
from mesh.views.pytorch.weights import adopt
from mesh.views.pytorch.workers import Workers
from mesh.views.spec.fingerprint import CORRECTED_KEY, pytorch_fingerprint
from mesh.views.spec.job import Job, names_function
from mesh.views.spec.saved import read_weights
from mesh.views.training.schedule import BatchSchedule

SKIP_ADVICE = "set model.check = false"


class LoadedJob:
    def __init__(
        self, job: Job, folder: Path, runtime: Runtime, stored: Mapping[str, str] | None = None
    ) -> None:
        """With the fingerprint of a `stored` run, it is only to read that run's weights, and is not tried."""
        self.code, self.runtime = Code(folder, job.exact), runtime
        self.user = user = UserModule(
            job.model, job.seed, self.code, runtime, stored is None or CORRECTED_KEY in stored
        )
        self.parameters = user.named(nn.Module.named_parameters)
        if not any(parameter.requires_grad and parameter.numel() for parameter in self.parameters.values()):
            raise BadValue("the model has no parameter that requires a gradient")
        if job.model.weights:
            adopt(user.models, read_weights(folder / Path(job.model.weights).expanduser()), strict=False)
        self._workers: Workers | None = None
        self.data = data = self._open_data(job, folder)
        self.job, self.objective = job.in_steps(data.train.count), Objective(job.model.loss, user)
        schedule = BatchSchedule(job.seed, job.batch, data.train.count, job.shards, 0, job.drop_last)
        self.feed = Feed(data.train, schedule, runtime, self._workers)
        self._test_rows = schedule.rows if data.features.inputs == "compound" else INFERENCE_ROWS
        self._homes, frozen = buffer_homes(saved := modules_of(user.models)), {}
        if not job.optimizer.torch:
            # The built-in optimisers also keep frozen parameters, and buffers that `state_dict` leaves out.
            frozen = {name: user.home_of(name) for name, p in self.parameters.items() if not p.requires_grad}
            self._homes |= buffer_homes(saved, persistent=False)
        with self.code.running("a trial step"):
            # This comes before any forward pass, since the first may be the only one that writes.
            trial = self._trial(frozen)
            with suppress(*[BadValue] * (stored is not None)):
                if not job.optimizer.torch:
                    require_plain_parameters(self.parameters)
                survey(self.objective, user, data, schedule.rows, job.shards)
                trial.require_repeatable(0, job.model.check)
            #: The frozen parameters that a forward pass writes.
            self.written = [name for name in frozen if name in trial.moved]
            self._homes |= {name: frozen[name] for name in self.written}
            if stored is None:
                self._try_the_rest()

    def loss(self, batch: Any) -> Any:
        """The Loss, for a batch on the host."""
        return self.objective(to_device(batch, self.runtime.device), self.feed.schedule.shards == 1)

    def evaluate(self) -> dict[str, float]:
        return self.objective.evaluate(self.data.test, self._test_rows) if self.data.test else {}

    def require_additive(self) -> None:
        if self.job.model.check:
            with self.code.running("a trial step"):
                self._trial().require_additive(self.feed.schedule.first_step)

    def fingerprint(self, weights: str) -> dict[str, str]:
        # Reading every example may import more files, which stored runs do not list.
        settings, sources, content = self.runtime.fingerprint, self.code.digests(), ""
        if isinstance(train := self.data.train, DataSet):
            self.runtime.seed(self.job.seed)
            with self.code.running("loading the data set"):
                content = train.content_digest(None if train.collate else train.fetch)
        return pytorch_fingerprint(
            self.job, settings, sources, self.data.digest, weights, content, self.user.corrections
        )

    def _trial(self, more: Mapping[str, tuple[nn.Module, str]] | None = None) -> Trial:
        homes = {**self._homes, **(more or {})}
        return Trial(
            self.loss, self.user.modules, self.parameters, homes, self.feed, self.runtime, SKIP_ADVICE
        )

    def _try_the_rest(self) -> None:
        """Meet now, and not hours into a run, an epoch's short last batch and the test set's two ends."""
        self.require_additive()
        buffers, last = Buffers(self._homes), self.feed.schedule.epoch_steps - 1
        if (cursor := self.feed.cursor(last, 0)).examples < self.feed.cursor(0, 0).examples:
            try:
                with self.code.running(f"step {last}, with {cursor.examples} examples,"):
                    ShardLoss.of(self.loss(self.feed.take(last, 0)[0]), cursor.examples)
            except BadValue as error:
                raise BadValue(f"{error}. drop_last = true leaves out an epoch's short last batch") from error
        if test := self.data.test:
            self.objective.evaluate(test, 2, range(0, test.count, max(test.count - 2, 2)))
        buffers.restore()

    def _open_data(self, job: Job, folder: Path) -> TorchData:
        if not names_function(job.data.train):
            data = load_data(job.data, folder, job.is_classifier)
            train = FromFiles(data.train, data.features, data.target_shape, each_once=False)
            test = (
                FromFiles(data.test, data.features, data.target_shape, each_once=True) if data.test else None
            )
            return TorchData(data.features, train, test, data.digest())
        collate = self.code.function(job.data.collate) if job.data.collate else None

        def dataset(reference: str, key: str) -> DataSet:
            make = self.code.function(reference)
            self.runtime.seed(job.seed)
            return DataSet(make(), collate, key)

        with self.code.running("loading the data set"):
            held_out = dataset(job.data.test, "data.test") if job.data.test else None
            given = dataset(job.data.train, "data.train")
            self._workers = Workers(given, job.data.workers) if job.data.workers else None
            return TorchData(features_of(given, job.is_classifier), given, held_out, sample_digest(given))
