"""Make a program of what a script gives to `join`."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from torch import nn
from torch.optim import Optimizer

from mesh.errors import BadValue, Refused
from mesh.kernels.core.backend import Array
from mesh.limits import Shards, Step
from mesh.program import Floats
from mesh.schema import Range
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.datasets import Collate, DataSet
from mesh.views.pytorch.exact.dispatch import is_exact
from mesh.views.pytorch.exact.precision import current
from mesh.views.pytorch.feed import Feed, Sampler
from mesh.views.pytorch.loop.extras import is_stateful
from mesh.views.pytorch.loop.program import LoopProgram
from mesh.views.pytorch.loop.state import LoopState
from mesh.views.pytorch.runtime import Runtime
from mesh.views.pytorch.weights import adopt, save_pretrained
from mesh.views.pytorch.workers import Workers
from mesh.views.spec.card import card_of
from mesh.views.spec.features import Features
from mesh.views.spec.fingerprint import SCRIPT_FILE, SCRIPT_KIND, fingerprint_of
from mesh.views.spec.job import MAX_WORKERS, epoch_steps
from mesh.views.training.schedule import BatchSchedule


@dataclass(frozen=True)
class Settings:
    """The arguments of `join` that are plain values."""

    batch: Annotated[int, Range(1, 1 << 24)] | None
    shards: Shards
    steps: Step | None
    epochs: Annotated[int, Range(1, 1 << 30)] | None
    seed: int
    drop_last: bool
    workers: Annotated[int, Range(0, MAX_WORKERS)]
    threads: Annotated[int, Range(1, 256)]
    check: bool
    nonfinite: Literal["stop", "pass"]


class ScriptParts:
    """Whatever can be refused without running anything is refused here."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        dataset: Any,
        collate: Collate | None,
        sampler: Sampler | None,
        extras: Any,
        settings: Settings,
    ) -> None:
        if settings.steps is not None and settings.epochs:
            raise BadValue("give `steps` or `epochs`, and not both")
        if dataset is None and (settings.epochs or sampler or settings.drop_last or settings.workers):
            raise BadValue("epochs, sampler, drop_last and workers need a data set")
        if dataset is not None and not settings.batch:
            raise BadValue("join needs `batch`: the examples of a step, over all shards")
        if sampler is not None and not callable(sampler):
            raise BadValue(
                "sampler must be a function of the epoch and a generator, which returns that epoch's indices"
            )
        if not (extras is None or isinstance(extras, dict | list) or is_stateful(extras)):
            raise BadValue(f"state must be a dict, not {type(extras).__name__}")
        self.settings, self._collate, self._sampler = settings, collate, sampler
        self._source = None if dataset is None else DataSet(dataset, collate, "the data set")
        self.state = LoopState(_models(model), _optimizers(optimizer), extras, is_exact())
        self.state.require_saved(warns=False)

    @property
    def length(self) -> int | None:
        """None for no end, and if only the sampler can tell."""
        settings = self.settings
        if settings.epochs and self._source and settings.batch and not self._sampler:
            return settings.epochs * epoch_steps(self._source.count, settings.batch, settings.drop_last)
        return settings.steps

    def open_program(self, stack: ExitStack, script: Path | None, threads: int | None) -> LoopProgram:
        """It lacks its initial state. The stack undoes what it sets for the whole process."""
        settings, state, source = self.settings, self.state, self._source
        # Before the data set runs, which may import more files.
        files = Code.of_script(script).digests() if script else {}
        if state.is_portable != is_exact():
            raise BadValue("`join` and its loop must both be inside `with exact():`, or neither")
        runtime = Runtime(
            state.device, threads or settings.threads, exact=current.precision if state.is_portable else ""
        )
        stack.callback(runtime.close)
        batch = settings.batch or settings.shards
        # Without a data set, there is one epoch without end.
        examples = source.count if source else batch << 62
        schedule = BatchSchedule(settings.seed, batch, examples, settings.shards, 0, settings.drop_last)
        if workers := Workers(source, settings.workers) if source and settings.workers else None:
            stack.callback(workers.close)
        feed = Feed(source, schedule, runtime, workers, self._sampler)
        length = settings.epochs * feed.schedule.epoch_steps if settings.epochs else settings.steps
        program = LoopProgram(state, feed, runtime, length)
        program.collate, program.checks, program.passes_nonfinite = (
            self._collate,
            settings.check,
            settings.nonfinite == "pass" or bool(state.scalers),
        )
        program.serving = ScriptServing(program, script.name if script else "an interactive session")
        data: dict[str, object] = {
            "seed": settings.seed,
            "batch": settings.batch,
            "drop_last": settings.drop_last,
        }
        if source:
            runtime.seed(settings.seed)
            data["the data set"] = source.content_digest()
        if feed.order is not None:
            data["the sampler's first epoch"] = hashlib.sha256(feed.order.data).hexdigest()[:24]
        parts = (
            {key: str(value) for key, value in data.items()},
            {SCRIPT_FILE + name: digest for name, digest in files.items()},
        )
        program.fingerprint = fingerprint_of(SCRIPT_KIND, runtime.fingerprint, state.fingerprint, *parts)
        return program

    def save_pretrained(self, weights: Mapping[str, Array], folder: Path) -> None:
        if len(models := self.state.models) > 1:
            raise BadValue("--format pretrained is for a script that gives join one model")
        adopt(models, weights, strict=True)
        save_pretrained(next(iter(models.values())), folder)


class ScriptServing:
    def __init__(self, program: LoopProgram, script: str) -> None:
        self.card = card_of(None, Features((1,), inputs="compound"), script)
        self._state, self.statistics = program.state, program.statistics

    @property
    def kept(self) -> Sequence[str]:
        return list(self._state.kept)

    def predict(self, inputs: Floats) -> Floats:
        raise Refused("only the script knows how to run its model; export the weights, and load them there")

    def evaluate(self) -> dict[str, float]:
        return {}

    def weights(self) -> dict[str, Floats]:
        return self._state.weights()

    def kept_weights(self, name: str) -> dict[str, Floats]:
        return self._state.weights(name)


def _models(given: Any) -> dict[str, nn.Module]:
    if isinstance(given, nn.Module):
        return {"": given}
    named = (
        given
        if isinstance(given, dict)
        else dict(enumerate(given))
        if isinstance(given, list | tuple)
        else {}
    )
    if not (named and all(isinstance(model, nn.Module) for model in named.values())):
        raise BadValue(
            f"join takes a torch.nn.Module, or a list or dict of them, and not {type(given).__name__}"
        )
    return {f"{name}.": model for name, model in named.items()}


def _optimizers(given: Any) -> list[Optimizer]:
    listed = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    if odd := [
        type(each).__name__ for each in listed if not (is_stateful(each) and hasattr(each, "param_groups"))
    ]:
        raise BadValue(f"join takes an optimiser, or a list of them, and not {odd[0]}")
    return listed
