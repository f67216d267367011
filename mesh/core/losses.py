"""Hand each step's loss out before it leaves the page's ring."""

from collections.abc import Sequence
from typing import NamedTuple

from mesh.page import LOSS_RING
from mesh.state.replica import Replica


class Losses(NamedTuple):
    run: int
    #: The run's first step.
    origin: int
    #: If given, the losses that were handed out from this step on are void.
    void_from: int | None
    #: Steps that share a rate, with that rate.
    stretches: Sequence[tuple[range, float]]
    #: Step t's loss is at t mod the length.
    ring: Sequence[float]


class LossFeed:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._run = self._jumps = self._step = 0

    @property
    def is_due(self) -> bool:
        """Whether losses will soon leave the ring, or the state has been replaced."""
        return self._replica.step - self._step >= LOSS_RING // 2 or self._replica.jumps != self._jumps

    def take(self) -> list[Losses]:
        """Those since the last call, if there are any."""
        replica, void_from = self._replica, None
        if not replica.run or (replica.jumps, replica.step) == (self._jumps, self._step):
            return []
        if replica.jumps != self._jumps:
            # Steps that are taken again may come out differently: after a repair, or a later op.
            void_from = self._step = (
                min(self._step, replica.landed) if replica.run == self._run else replica.landed
            )
        origin, stretches = replica.log.init.step, []
        step = max(self._step, replica.step - LOSS_RING, origin)
        while step < replica.step:
            rate, until = replica.log.rate_at(step, replica.program.initial_rate)
            stretches.append((range(step, min(until, replica.step)), rate))
            step = until
        self._run, self._jumps, self._step = replica.run, replica.jumps, replica.step
        return [Losses(replica.run, origin, void_from, stretches, replica.page.losses.copy().data)]
