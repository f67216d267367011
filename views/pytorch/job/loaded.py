"""Load a job's module, data and loss, and try them, whichever optimiser is to train them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from mesh.errors import BadValue
from mesh.views.data.datasets import load_as_stored, split
from mesh.views.inference.metrics import Pairs
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.datasets import DataSet, Source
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
from mesh.views.spec.job import DataSpec, Job, names_function
from mesh.views.spec.saved import read_weights
from mesh.views.training.schedule import BatchSchedule

SKIP_ADVICE = "set model.check = false"


class LoadedJob:
    def __init__(
        self, job: Job, folder: Path, runtime: Runtime, stored: Mapping[str, str] | None = None
    ) -> None:
        """With the fingerprint of a `stored` run, it is only to read that run's weights, and is not tried."""
        self.code, self.runtime, self._seed = Code(folder, job.exact), runtime, job.seed
        self.user = user = UserModule(
            job.model, job.seed, self.code, runtime, stored is None or CORRECTED_KEY in stored
        )
        self.parameters = user.named(nn.Module.named_parameters)
        if not any(parameter.requires_grad and parameter.numel() for parameter in self.parameters.values()):
            raise BadValue("the model has no parameter that requires a gradient")
        if job.model.weights:
            adopt(user.models, read_weights(folder / Path(job.model.weights).expanduser()), strict=False)
        self._workers: Workers | None = None
        self.data = data = self._open_data(job, folder, stored)
        if stored:
            self.code.warn_of_edits(stored)
        self.job, self.objective = job.in_steps(data.train.count), Objective(job.model, user)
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

    def evaluate(self, source: Source | None, pairs: Pairs | None = None) -> dict[str, float]:
        return self.objective.evaluate(source, self._test_rows, None, pairs) if source else {}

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
        """Meet now, and not hours into a run, an epoch's short last batch and the other sets' two ends."""
        self.require_additive()
        buffers, last = Buffers(self._homes), self.feed.schedule.epoch_steps - 1
        if (cursor := self.feed.cursor(last, 0)).examples < self.feed.cursor(0, 0).examples:
            try:
                with self.code.running(f"step {last}, with {cursor.examples} examples,"):
                    ShardLoss.of(self.loss(self.feed.take(last, 0)[0]), cursor.examples)
            except BadValue as error:
                raise BadValue(f"{error}. drop_last = true leaves out an epoch's short last batch") from error
        for test in filter(None, (self.data.validation, self.data.test)):
            self.objective.evaluate(test, 2, range(0, test.count, max(test.count - 2, 2)))
        buffers.restore()

    def _open_data(self, job: Job, folder: Path, stored: Mapping[str, str] | None) -> TorchData:
        spec = job.data
        if not names_function(spec.train):
            data = load_as_stored(spec, folder, job.is_classifier, False, stored)
            train = FromFiles(data.train, data.features, data.target_shape, False, spec.augment)
            test, validation = (
                FromFiles(examples, data.features, data.target_shape, each_once=True) if examples else None
                for examples in (data.test, data.validation)
            )
            digest = data.digest(data.validation) if validation else ""
            return TorchData(data.features, train, test, data.digest(), validation, digest)
        with self.code.running("loading the data set"):
            held_out = self.dataset(spec, spec.test, "data.test") if spec.test else None
            judged = (
                self.dataset(spec, spec.validation_file, "data.validation") if spec.validation_file else None
            )
            given = self.dataset(spec, spec.train, "data.train")
            if spec.validation_share:
                kept, held = split(np.zeros(given.count), spec.validation_share)
                given, judged = given.part(kept, given.name), given.part(held, "data.validation")
            self._workers = Workers(given, spec.workers) if spec.workers else None
            result = TorchData(features_of(given, job.is_classifier), given, held_out, sample_digest(given))
            if judged is None:
                return result
            self.runtime.seed(job.seed)
            return result._replace(validation=judged, validation_digest=judged.content_digest())

    def dataset(self, spec: DataSpec, reference: str, name: str) -> DataSet:
        collate, make = (
            self.code.function(spec.collate) if spec.collate else None,
            self.code.function(reference),
        )
        self.runtime.seed(self._seed)
        return DataSet(make(), collate, name)
