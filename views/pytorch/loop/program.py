"""The program of a PyTorch loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from mesh.errors import BadValue, MeshError
from mesh.limits import MAX_SHARDS
from mesh.program import Piece, Validating
from mesh.views.caller import CallerProgram
from mesh.views.pytorch.datasets import Collate
from mesh.views.pytorch.exact.launch import unchecked
from mesh.views.pytorch.feed import Feed
from mesh.views.pytorch.loop import codec
from mesh.views.pytorch.loop.backward import Layout
from mesh.views.pytorch.loop.gather import MOST_FLOATS
from mesh.views.pytorch.loop.optimizers import OptimizerHooks, initial_rate
from mesh.views.pytorch.loop.state import LoopState
from mesh.views.pytorch.loop.step import Step
from mesh.views.pytorch.losses import Loss
from mesh.views.pytorch.nested import to_device
from mesh.views.pytorch.runtime import Runtime
from mesh.views.pytorch.tensors import buffer_homes
from mesh.views.pytorch.trial import Trial
from mesh.views.spec.job import Job
from mesh.views.spec.workload import Serving

_log = logging.getLogger("mesh")
_STATISTICS = "min", "max", "mean", "std", "norm"


class LoopProgram(CallerProgram):
    """Whoever makes it sets `fingerprint`, `serving` and `initial`."""

    fused_loop = None
    job: Job | None = None
    default_steps: int | None = None
    serving: Serving | None = None
    validator: Validating | None = None
    collate: Collate | None = None
    checks, passes_nonfinite = True, False
    #: Whether no other peer could repair a step that is not finite, so that it may be found a little late.
    may_defer = False
    skip_advice = "pass check=False"

    def __init__(self, state: LoopState, feed: Feed, runtime: Runtime, length: int | None) -> None:
        buffers = [getattr(*home) for home in buffer_homes(state.modules).values()]
        widest = sum(tensor.numel() + 1 for tensor in (*state.parameters.values(), *buffers)) + 2 * MAX_SHARDS
        super().__init__(max(widest, MOST_FLOATS), initial_rate(state.optimizers), length)
        self.state, self.feed, self.backend, self.default_shards = state, feed, runtime, feed.schedule.shards
        self.scalers = state.scalers
        self.fingerprint: dict[str, str] = {}
        #: Gives the state from which a run starts.
        self.initial: Callable[[], Piece] = bytes
        #: Told the name of weights that the leader has just kept.
        self.on_keep: Callable[[str], None] = lambda _name: None
        self.layout = lru_cache(maxsize=8)(
            lambda names: Layout({name: state.parameters[name] for name in names})
        )
        #: The step whose methods may be called now.
        self.turn: Step | None = None
        # The losses that this process has tried, and the ids of the tensors that they gave gradients.
        self._tried: set[object] = set()
        self._leaves: set[int] = set()
        self.hooks = OptimizerHooks(state.optimizers, self._factor, self._trains)
        self._first_seen: int | None = None
        self._has_warned = False

    @contextmanager
    def stepping(self, number: int, leads: Callable[[], bool]) -> Iterator[Step]:
        self.feed.order = self.state.order
        self.feed.begin(number)
        self.state.order, updates = self.feed.order, self.hooks.steps
        is_first = self._first_seen is None
        self._first_seen = number if self._first_seen is None else self._first_seen
        self.turn = step = Step(self, number, leads)
        yield step
        if self.turn is not step:
            raise MeshError(
                f"the loop went on after an exception in step {number}; run the script again to resume"
            )
        self.turn = None
        if is_first:
            self.state.check_constants()
            self.state.require_saved(warns=True)
        is_wasted = self.loss is not None and self.hooks.steps == updates and not self.passes_nonfinite
        if is_wasted and self.state.optimizers and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "no optimiser stepped in step %d. Gradients do not add up across steps; raise batch "
                "and shards",
                number,
            )

    def note_tried(self, loss: Loss, names: tuple[str, ...] | None = None) -> bool:
        """Return whether that is news. It changes the tensors of `names`; by default, all that train."""
        names = names or tuple(name for name, p in self.state.parameters.items() if p.requires_grad)
        known = len(self._tried)
        self._tried.add((getattr(loss, "__code__", type(loss)), names, self.feed.schedule.shards))
        return len(self._tried) > known

    def try_loss(self, loss: Loss, names: tuple[str, ...], step: int, is_new: bool) -> None:
        """Each process tries each loss once. After a resume, a sum that seems wrong only warns."""
        if not self.note_tried(loss, names):
            return
        state = self.state
        tensors = state.modules, state.parameters, buffer_homes(state.modules)
        trial = Trial(
            lambda batch: loss(to_device(batch, state.device)),
            *tensors,
            self.feed,
            self.backend,
            self.skip_advice,
        )
        with state.left_alone("the loss"):
            trial.require_repeatable(step, self.checks)
        try:
            if self.checks:
                trial.require_additive(step)
        except BadValue as error:
            if is_new or self._first_seen == self.feed.schedule.first_step:
                raise
            _log.warning("at step %d, %s", step, error)
        self._leaves |= trial.leaves

    def statistics(self) -> dict[str, dict[str, float]]:
        figures = {}
        for name, parameter in self.state.parameters.items():
            with unchecked():
                if (values := parameter.detach().double()).numel():
                    numbers = (
                        values.min(),
                        values.max(),
                        values.mean(),
                        values.std(correction=0),
                        values.norm(),
                    )
                    figures[name] = dict(zip(_STATISTICS, map(float, numbers), strict=True))
        return figures

    def _factor(self) -> float:
        return self.page.lr / float(np.float32(self.initial_rate)) if self.initial_rate else 1.0

    def _trains(self, tensor: object) -> bool:
        return self.turn is not None and (
            id(tensor) in self._leaves or self.state.name_of(tensor) is not None
        )

    def _reset_state(self, shards: int, first_step: int) -> None:
        self.feed.reset(shards, first_step)
        self.page.set_batch(self.feed.schedule.batch)
        self._load_state(memoryview(self.initial()))

    def _save_state(self) -> list[Piece]:
        self.hooks.settle()
        return self.state.save()

    def _load_state(self, state: memoryview) -> None:
        self.state.load(state)
        if codec.digest_of(self.state.save()) != codec.digest_of([state]):
            raise BadValue(
                "the state changes when it is loaded and saved again, so a crash would change the run. "
                "An optimiser or an object of `state` has a load_state_dict that does not undo its state_dict"
            )
