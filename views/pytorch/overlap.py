"""Hand on parameters' gradients while the backward pass that makes them goes on."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import nn

from mesh.views.carrier.reduction import Outflow
from mesh.views.pytorch.losses import ShardLoss
from mesh.views.pytorch.nested import checksum

#: Writes or adds the gradients of some of the parameters to the last of a pass's sums.
Place = Callable[[slice], None]

# Below this, a count may become 0 as a float32, and the gradients are then dropped.
_LEAST_COUNT = 2.0**-126


class Habits:
    """Which parameters' gradients are final when autograd first accumulates them, as a first pass showed.

    Reentrant checkpointing accumulates a shared parameter more than once, and a hook may change any.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        """They lie one after the other from a vector's start."""
        self.parameters = parameters
        self.starts = [0, *accumulate(parameter.numel() for parameter in parameters)]
        #: The places of the others, which wait for the pass's end. None before the first pass.
        self.held: set[int] | None = None


class LastPass:
    """The backward pass of a peer's last shard. Its gradients end in sums[0] + (sums[1] + ... + sums[-1])."""

    def __init__(self, habits: Habits, outflow: Outflow) -> None:
        self._habits, self._outflow = habits, outflow
        #: For the caller to fill, before `backward`.
        self.sums: list[torch.Tensor] = []
        self._marks = [start for start, _ in reversed(outflow.buckets.early) if start]
        # Parameters from `_first` up to `_end` have been placed, and from `_ready` on, they could be.
        self._first = self._ready = self._end = habits.starts.index(outflow.buckets.split)
        self._arrived: set[int] = set()
        self._arrived_again: set[int] = set()
        # Each gradient, and its version, when it was placed or first observed.
        self._seen: dict[int, tuple[torch.Tensor, int]] = {}
        self._checksums: dict[int, torch.Tensor] = {}

    @property
    def rest(self) -> tuple[slice, slice]:
        """The parameters that the caller has to place after `backward`."""
        return slice(self._first), slice(self._end, None)

    def backward(self, loss: ShardLoss, shrink: float, place: Place) -> tuple[float, float]:
        """As `loss.backward`."""
        habits = self._habits
        if not (self._marks and float(loss.count) >= _LEAST_COUNT):
            return loss.backward(shrink)
        arrive = self._observe if habits.held is None else partial(self._arrive, place, _stream(self.sums[0]))
        with ExitStack() as hooks:
            for index, parameter in enumerate(habits.parameters[: self._end]):
                if parameter.requires_grad and index not in (habits.held or ()):
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(arrive, index)))
            result = loss.backward(shrink)
        changed = self._arrived_again | set(filter(self._has_changed, self._seen))
        if habits.held is None:
            habits.held = changed
        elif changed:
            habits.held = set(range(len(habits.parameters)))
            self._outflow.recall(
                "a gradient changed after it had left, so from now on they leave after the backward pass"
            )
        return result

    def finish(self) -> None:
        """Everything has been placed."""
        self._add_up(0, self._habits.starts[self._first])
        self._add_up(self._habits.starts[self._end], len(self.sums[0]))

    def _observe(self, index: int, parameter: nn.Parameter) -> None:
        """A write through `.data` leaves a tensor's version as it was, so this pass also reads the values."""
        if index not in self._seen and (gradient := parameter.grad) is not None:
            self._seen[index] = gradient, gradient._version
            self._checksums[index] = _checksum(gradient)

    def _arrive(self, place: Place, stream: object, index: int, parameter: nn.Parameter) -> None:
        if index in self._seen:
            self._arrived_again.add(index)
        # Autograd orders other streams before ours only at the pass's end.
        if parameter.grad is None or _stream(parameter) != stream:
            return
        self._arrived.add(index)
        while self._ready - 1 in self._arrived:
            self._ready -= 1
        starts = self._habits.starts
        if self._marks and starts[self._ready] <= self._marks[-1]:
            with torch.no_grad():
                place(slice(self._ready, self._first))
                self._add_up(starts[self._ready], starts[self._first])
            for placed in range(self._ready, self._first):
                gradient = self._habits.parameters[placed].grad
                self._seen[placed] = gradient, 0 if gradient is None else gradient._version
            self._first = self._ready
            self._marks = [mark for mark in self._marks if mark < starts[self._first]]
            self._outflow.release(starts[self._first])

    def _has_changed(self, index: int) -> bool:
        (gradient, version), before = self._seen[index], self._checksums.get(index)
        if self._habits.parameters[index].grad is not gradient:
            return True
        return gradient is not None and (
            gradient._version != version or (before is not None and bool(_checksum(gradient) != before))
        )

    def _add_up(self, start: int, end: int) -> None:
        for inner, outer in pairwise(reversed(self.sums)) if start < end else ():
            outer[start:end].add_(inner[start:end])


def _checksum(gradient: torch.Tensor) -> torch.Tensor:
    return checksum(gradient._values() if gradient.is_sparse else gradient)


def _stream(tensor: torch.Tensor) -> int | None:
    return int(torch._C._cuda_getCurrentRawStream(tensor.device.index)) if tensor.is_cuda else None
