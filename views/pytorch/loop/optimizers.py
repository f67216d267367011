"""Around each optimiser's step: OP_SET_LR, and the guard against gradients that are not finite."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from mesh.errors import BadValue
from mesh.program import DIVERGED


def initial_rate(optimizers: Sequence[Optimizer]) -> float:
    """The first group's, before any schedule; 0 if it has none."""
    group = optimizers[0].param_groups[0] if optimizers else {}
    return float(group.get("initial_lr", group.get("lr")) or 0)


class _Doubt(NamedTuple):
    step: int
    #: 1 if the gradients are not finite: on the device, and on the host once `arrived`.
    flag: torch.Tensor
    copy: torch.Tensor
    arrived: Any


class OptimizerHooks:
    """The rate is scaled only during the step, so that schedulers go on seeing their own."""

    def __init__(
        self, optimizers: Sequence[Optimizer], factor: Callable[[], float], trains: Callable[[Any], bool]
    ) -> None:
        """Any other optimiser is refused if it has a parameter that the loop `trains`."""
        self._optimizers, self._factor, self._trains = optimizers, factor, trains
        self._running: list[tuple[Optimizer, ExitStack]] = []
        self._doubt: _Doubt | None = None
        self.steps = 0

    def installed(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(register_optimizer_step_pre_hook(self._before))
        stack.enter_context(register_optimizer_step_post_hook(self._after))
        return stack

    def defer(self, step: int, evidence: torch.Tensor) -> None:
        """Go on before the GPU has said whether `evidence` is finite. No optimiser steps if it is not."""
        self.settle()
        flag = (~evidence.isfinite()).float()
        self._doubt = _Doubt(
            step,
            flag,
            flag.to("cpu", non_blocking=True),
            torch.cuda.current_stream(flag.device).record_event(),
        )

    def settle(self) -> None:
        if doubt := self._doubt:
            doubt.arrived.synchronize()
            if doubt.copy:
                raise BadValue(DIVERGED.format(step=doubt.step))
            self._doubt = None

    def _before(self, optimizer: Optimizer, *_: Any) -> None:
        undo = ExitStack()
        # One optimiser may wrap another, or call the step of its base class.
        if not self._running:
            if not any(optimizer is ours for ours in self._optimizers):
                if any(self._trains(p) for group in optimizer.param_groups for p in group["params"]):
                    raise BadValue(
                        f"this {type(optimizer).__name__} was not given to join, which takes a list "
                        "of optimisers"
                    )
                return
            self._guard(optimizer, undo)
            self.steps += 1
            factor = self._factor()
            for group in optimizer.param_groups if factor != 1 else ():
                undo.callback(group.__setitem__, "lr", group["lr"])
                group["lr"] = group["lr"] * factor
        self._running.append((optimizer, undo))

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._running and self._running[-1][0] is optimizer:
            self._running.pop()[1].close()

    def _guard(self, optimizer: Optimizer, undo: ExitStack) -> None:
        """A fused optimiser can skip its step on the device, as it does for a GradScaler."""
        if self._doubt and all(group.get("fused") for group in optimizer.param_groups):
            optimizer.found_inf = self._doubt.flag
            undo.callback(delattr, optimizer, "found_inf")
        else:
            self.settle()
