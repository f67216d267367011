"""What stands in for the forms of PyTorch's optimisers."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Tensor as Ours
from mesh.kernels.pointwise.adam import update
from mesh.views.pytorch.exact.dispatch import is_exact, require_subnormals
from mesh.views.pytorch.exact.launch import as_stored, launch, unchecked
from mesh.views.pytorch.exact.layouts import are_apart

_FORMS = "_single_tensor_", "_multi_tensor_", "_fused_"
_LAYOUTS = torch.contiguous_format, torch.channels_last
_NUMBERS = "lr", "beta1", "beta2", "weight_decay", "eps"
_ODD_OPTIONS = "amsgrad", "maximize", "capturable", "differentiable"


@cache
def optimizer_forms() -> list[tuple[Any, str, Any]]:
    """The `foreach` and `fused` forms round in their own ways, so the plain one stands in."""
    names = (found.name for found in pkgutil.iter_modules(torch.optim.__path__) if not found.ispkg)
    return [
        (module, name, partial(_adam, plain) if name == form + "adam" else plain)
        for module in (importlib.import_module(f"torch.optim.{name}") for name in names)
        for name, value in vars(module).items()
        for form in _FORMS
        if name.startswith(form) and getattr(value, "__module__", None) == module.__name__
        for plain in [vars(module)[_FORMS[0] + name.removeprefix(form)]]
    ]


def _adam(plain: Callable[..., None], *lists: list[Tensor], **options: Any) -> None:
    """The plain form's bits, in one launch a tensor where that has nine."""
    weights, gradients, firsts, seconds, _, steps = lists
    groups = list(zip(weights, gradients, firsts, seconds, strict=True))
    with unchecked():
        is_usual = _is_usual(options) and all(map(_is_alike, groups))
        is_usual = is_usual and len({(step.device, step.shape) for step in steps}) == 1
        is_usual = is_usual and are_apart(chain(*groups, steps))
    if not (is_exact() and is_usual):
        return plain(*lists, **options)
    require_subnormals()
    rate, beta1, beta2, decay, eps = (options[name] for name in _NUMBERS)
    shrink, decay = (1 - rate * decay, 0.0) if options.get("decoupled_weight_decay") else (1.0, decay)
    shared = {"shrink": shrink, "decay": decay, "take1": 1 - beta1, "keep2": beta2, "take2": 1 - beta2}
    with unchecked():
        torch._foreach_add_(steps, 1)
        # A fused optimiser counts on the device, so each reading is a wait.
        for group, count in zip(groups, torch.stack(steps).flatten().tolist(), strict=True):
            root, step = (1 - beta2**count) ** 0.5, -(rate / (1 - beta1**count))
            launch(_plan_adam, *group, **shared, eps=eps, root=root, step=step)
    torch.autograd.graph.increment_version([*weights, *firsts, *seconds])
    return None


def _is_usual(options: dict[str, Any]) -> bool:
    return (
        not any(options[name] for name in _ODD_OPTIONS)
        and options["grad_scale"] is options["found_inf"] is None
        and all(type(options[name]) in (int, float) and abs(options[name]) < 1e9 for name in _NUMBERS)
        and 0.51 < options["beta1"] < 1
        and 0 <= options["beta2"] < 1
    )


def _is_alike(group: tuple[Tensor, ...]) -> bool:
    """Whether they are float32, and fill their memory in the same order."""
    kind = torch.float32, torch.strided, group[0].shape
    return all((x.dtype, x.layout, x.shape) == kind for x in group) and any(
        all(x.is_contiguous(memory_format=layout) for x in group) for layout in _LAYOUTS
    )


def _plan_adam(*tensors: Ours) -> Launch:
    return update(*map(as_stored, tensors), tensors[0].size, *[0.0] * 8)
