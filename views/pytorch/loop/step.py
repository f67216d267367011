"""What a loop's body gets at each step."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from mesh.errors import BadValue, MeshError
from mesh.kernels.common.counter import derive_key
from mesh.tree import share
from mesh.views.pytorch.datasets import Collate, DataSet
from mesh.views.pytorch.exact.dispatch import is_exact
from mesh.views.pytorch.loop import codec
from mesh.views.pytorch.loop.backward import Backward, add_metrics
from mesh.views.pytorch.loop.gather import gather
from mesh.views.pytorch.loop.leading import require_everyone
from mesh.views.pytorch.losses import Loss, ShardLoss, noting_scale
from mesh.views.pytorch.nested import have_equal_bits, to_device
from mesh.views.pytorch.tensors import Buffers, buffer_homes

if TYPE_CHECKING:
    from mesh.views.pytorch.loop.program import LoopProgram

# The first place in a key that is derived from a step's.
_BODY_STREAM, _MAP_STREAM = 1 << 32, 2 << 32


class Step:
    """One turn of the loop. Every peer must make the same calls of its methods."""

    def __init__(self, program: "LoopProgram", number: int, leads: Callable[[], bool]) -> None:
        #: It jumps after a resume or a state copy, and goes back for a replay.
        self.number = number
        self.epoch = program.feed.schedule.epoch(number)
        #: Of the latest `backward`: the whole batch's count, and the sums that its loss returned third.
        self.count = 0.0
        self.metrics: dict[str, Any] = {}
        self._program, self._state, self._feed, self._leads = program, program.state, program.feed, leads
        self._key, self._calls = program.feed.schedule.at(number).noise_key, 0
        self._clear_gradients()
        program.backend.seed(derive_key(self._key, _BODY_STREAM, 0))

    @property
    def leader(self) -> bool:
        """True on one live peer, and never in a replay: for printing and logging."""
        return not self._program.is_void and self._leads()

    def backward(self, loss: Loss, params: Iterable[torch.Tensor] | nn.Module | None = None) -> float:
        """Set `.grad` to the whole batch's gradient, and return its loss.

        `loss` gets each of our shards' batches. It returns the mean over those examples, or (sum, count),
        or (sum, count, a dict of sums).
        """
        program, state = self._program, self._state
        if not callable(loss):
            raise BadValue("backward takes the function that computes a shard's loss, and not a loss")
        chosen = self._choose(params)
        others = [(p, p.grad) for name, p in state.parameters.items() if name not in chosen]

        with self._call():
            is_new = state.thaw(chosen)
            self._clear_gradients()
            program.try_loss(loss, tuple(chosen), self.number, is_new)
            moving = set(state.moving)
            while woken := (result := self._all_reduce(loss, chosen, moving)).woken:
                moving.update(woken)
                if not (is_new or self.number == self._feed.schedule.first_step):
                    self._clear_gradients()
                    program.try_loss(loss, tuple(moving), self.number, True)
            state.moving = moving
            shards = self._feed.schedule.shards
            sums = gather(program, result.metrics, shards, result.metric_sizes)
            result.assign()
        for parameter, gradient in others:
            parameter.grad = gradient
        self.count, self.metrics = result.count, add_metrics(sums, state.device)
        if program.loss is None and math.isfinite(result.loss):
            program.loss = result.loss
        return result.loss

    def map(
        self, fn: Callable[[Any], Any], dataset: Any, batch: int | None = None, collate: Collate | None = None
    ) -> list[Any]:
        """The results of `fn` for each batch of `dataset`, in order. Peers share the batches out.

        By default, a batch has as many examples as a shard, and is made by the collate function of `join`.
        """
        require_everyone(self, "map")
        feed, state = self._feed, self._state
        source, size = (
            DataSet(dataset, collate or self._program.collate, "the data set of map"),
            batch or feed.schedule.rows,
        )
        if not (isinstance(size, int) and size > 0):
            raise BadValue(f"batch must be a whole number from 1 up, not {batch!r}")
        starts, homes = range(0, source.count, size), buffer_homes(state.modules)
        before = Buffers(homes)

        @cache
        def results(shard: int) -> bytes:
            pieces = []
            for start in starts[slice(*share(len(starts), feed.schedule.shards, shard))]:
                indices = np.arange(start, min(start + size, source.count))
                examples = feed.fetch(indices, derive_key(self._key, _MAP_STREAM, self._calls, start), source)
                # At once, so that no result holds on to its graph.
                result = fn(to_device(examples, state.device))
                pieces.append(b"".join(codec.encode(result, "the result of map", state.results_placement)))
                del result
            for name, *pair in zip(homes, before.now(), before.values, strict=True):
                if not have_equal_bits(*pair):
                    raise BadValue(
                        f"map's function changes {name}, for each peer in its own way; call "
                        "model.eval() first"
                    )
            return b"".join(codec.encode(pieces, "the results"))

        with self._call(), state.left_alone("map's function"):
            shards = gather(self._program, results, feed.schedule.shards)
        return [
            codec.decode(data, state.device) for shard in shards for data in codec.decode(shard, state.device)
        ]

    def keep(self, name: str) -> None:
        """Keep the weights as they are now, as NAME.safetensors in `out`."""
        require_everyone(self, "keep")
        self._require_turn()
        self._program.hooks.settle()
        self._state.keep(name)
        if self.leader:
            self._program.on_keep(name)

    def stop(self) -> None:
        """End the run after this step. A resume stays ended."""
        require_everyone(self, "stop")
        self._require_turn()
        self._program.has_ended = True

    def _require_turn(self) -> None:
        if self._program.turn is not self:
            raise MeshError(
                f"step {self.number} is over, is inside another call, or was interrupted by an exception. "
                "After one, run the script again to resume"
            )

    @contextmanager
    def _call(self) -> Iterator[None]:
        """After an exception, the turn is not given back: the other peers' round cannot be left."""
        self._require_turn()
        self._program.turn = None
        yield
        self._program.turn, self._calls = self, self._calls + 1
        self._program.backend.seed(derive_key(self._key, _BODY_STREAM, self._calls))

    def _choose(self, params: Iterable[torch.Tensor] | nn.Module | None) -> dict[str, nn.Parameter]:
        state = self._state
        if params is None:
            chosen = {name: p for name, p in state.parameters.items() if p.requires_grad}
        else:
            given = (
                params.parameters()
                if isinstance(params, nn.Module)
                else [params]
                if isinstance(params, torch.Tensor)
                else params
            )
            if None in (names := {state.name_of(parameter) for parameter in given}):
                raise BadValue(
                    "params has a tensor that belongs to none of the models and optimisers of join"
                )
            chosen = {name: p for name, p in state.parameters.items() if name in names and p.requires_grad}
        if not chosen:
            raise BadValue(
                "backward has no parameter that requires a gradient; was `params` a used-up generator?"
            )
        return chosen

    def _clear_gradients(self) -> None:
        for parameter in self._state.parameters.values():
            parameter.grad = None

    def _all_reduce(self, loss: Loss, chosen: dict[str, nn.Parameter], moved: set[str]) -> Backward:
        program, state, feed = self._program, self._state, self._feed

        def run_shard(shard: int) -> tuple[ShardLoss, int] | None:
            batch, examples = feed.take(self.number, shard)
            if not examples:
                return None
            if self._calls:
                program.backend.seed(derive_key(feed.cursor(self.number, shard).noise_key, self._calls))
            self._clear_gradients()
            with noting_scale(program.scalers) as scales:
                result = ShardLoss.of(loss(to_device(batch, state.device)), examples)
            result.scale = next(iter(scales), 1.0)
            return result, examples

        def is_finite(evidence: torch.Tensor) -> bool:
            if not (program.may_defer and program.is_alone and evidence.is_cuda) or is_exact():
                return math.isfinite(evidence)
            program.hooks.defer(self.number, evidence)
            return True

        homes = buffer_homes(state.modules)
        moving = {name: homes.pop(name) for name in list(homes) if name in moved}
        layout, shards = program.layout(tuple(chosen)), feed.schedule.shards
        result = Backward(
            run_shard,
            layout,
            moving,
            homes,
            shards,
            program.backend,
            None if program.passes_nonfinite else is_finite,
            state.results_placement,
        )
        program.all_reduce(result)
        if appeared := buffer_homes(state.modules).keys() - homes.keys() - moving.keys():
            raise BadValue(f"{min(appeared)} appears in the forward pass; make it when you build the model")
        return result
