"""Apply OP_SET_LR around each optimiser's step, so that schedulers go on seeing their own rates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from mesh.errors import BadValue


def initial_rate(optimizers: Sequence[Optimizer]) -> float:
    """The first group's, before any schedule; 0 if it has none."""
    group = optimizers[0].param_groups[0] if optimizers else {}
    return float(group.get("initial_lr", group.get("lr")) or 0)


@contextmanager
def rates_scaled(
    optimizers: Sequence[Optimizer], factor: Callable[[], float], trains: Callable[[Any], bool]
) -> Iterator[None]:
    """Any other optimiser is refused if it has a parameter that the loop `trains`."""
    running: list[tuple[Optimizer, list[Any]]] = []

    def before(optimizer: Optimizer, *_: Any) -> None:
        rates = []
        # One optimiser may wrap another, or call the step of its base class.
        if not running and any(optimizer is ours for ours in optimizers):
            if (scale := factor()) != 1:
                rates = [group["lr"] for group in optimizer.param_groups]
                for group in optimizer.param_groups:
                    group["lr"] = group["lr"] * scale
        elif not running and any(trains(p) for group in optimizer.param_groups for p in group["params"]):
            raise BadValue(
                f"this {type(optimizer).__name__} was not given to join, which takes a list of optimisers"
            )
        elif not running:
            return
        running.append((optimizer, rates))

    def after(optimizer: Optimizer, *_: Any) -> None:
        if running and running[-1][0] is optimizer:
            for group, rate in zip(optimizer.param_groups, running.pop()[1], strict=False):
                group["lr"] = rate

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield
