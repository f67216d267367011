"""Enter and leave exact mode, with the settings that keep PyTorch from choosing by device."""

import math
import threading
from collections.abc import Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager
from typing import Any

import torch
from torch.backends import opt_einsum
from torch.optim import swa_utils

from mesh.errors import BadValue
from mesh.schema import choose
from mesh.views.pytorch.exact.dispatch import ExactMode, is_exact, override_composites
from mesh.views.pytorch.exact.optimizers import optimizer_forms
from mesh.views.pytorch.exact.precision import current
from mesh.views.pytorch.runtime import seed_host
from mesh.views.spec.job import PRECISIONS

_lock = threading.Lock()
# What undoes each `exact` that is open, on any thread; and what undoes the settings that they share.
_open: dict[tuple["exact", int], list[ExitStack]] = {}
_shared = ExitStack()


class exact(ContextDecorator):
    """Inside it, PyTorch gives the same bits on any CPU and GPU, or raises NotExact. See docs/exact.md.

    `seed` seeds the generators of PyTorch, NumPy and Python, since models draw from all three. `precision` is
    "fp32" or "fixed16". Its default is that of an `exact` around this one, or else "fp32".
    """

    def __init__(self, seed: int | None = None, precision: str | None = None) -> None:
        self._seed, self._precision = (
            seed,
            None if precision is None else choose(precision, PRECISIONS, "precision"),
        )

    def __enter__(self) -> None:
        with ExitStack() as undo:
            # The backward pass could not tell which products were whose.
            if is_exact() and self._precision not in (None, current.precision):
                raise BadValue(
                    f"exact mode cannot change from {current.precision} to {self._precision} inside itself"
                )
            if self._seed is not None:
                seed_host(self._seed)
            if not is_exact():
                undo.callback(setattr, current, "precision", current.precision)
                current.precision = self._precision or "fp32"
                # On a GPU's own thread, autograd may add a tensor's gradients in another order.
                undo.enter_context(torch.autograd.set_multithreading_enabled(False))
                # TorchScript's fusers would bypass the mode.
                undo.enter_context(torch.jit.optimized_execution(False))
                undo.enter_context(ExactMode())
            with _lock:
                if not _open:
                    _shared.enter_context(_process_settings())
                _open.setdefault((self, threading.get_ident()), []).append(undo.pop_all())

    def __exit__(self, *_exception: object) -> None:
        with _lock:
            _open[key := (self, threading.get_ident())].pop().close()
            if not _open[key]:
                del _open[key]
            if not _open:
                _shared.close()


@contextmanager
def _process_settings() -> Iterator[None]:
    with ExitStack() as undo:
        override_composites(undo.enter_context(torch.library._scoped_library("aten", "IMPL")))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # With this one on, a GPU interpolates and pads by other operators than a CPU.
        if torch.are_deterministic_algorithms_enabled():
            warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, True, warn_only=warns_only)
            torch.use_deterministic_algorithms(False)
        for owner, name, value in (
            (torch.backends.cudnn, "enabled", False),
            # It orders a long einsum's products, but only where its package is installed.
            (opt_einsum, "enabled", False),
            (torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal),
            (swa_utils, "_get_foreach_kernels_supported_devices", list),
            *optimizer_forms(),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _truncated_normal(
    tensor: torch.Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
) -> torch.Tensor:
    """By the inverse of the distribution. PyTorch's releases differ in their methods."""
    with torch.no_grad():
        ends = torch.tensor([(end - mean) / (std * math.sqrt(2)) for end in (a, b)], device="cpu")
        # Short of 1 either way, where the inverse is infinite.
        low, high = ends.erf().clamp(2**-24 - 1, 1 - 2**-24).tolist()
        if high - low < 2**-12 <= (b - a) / std:
            raise BadValue("in exact mode, trunc_normal_ needs bounds within 3.5 deviations of the mean")
        tensor.uniform_(low, high, generator=generator).erfinv_()
        return tensor.mul_(std * math.sqrt(2)).add_(mean).clamp_(a, b)
