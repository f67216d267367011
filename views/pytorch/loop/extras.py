"""Save and load what a loop keeps beside its models: optimisers, and the objects of `state=`."""

import copy
import gc
import logging
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from mesh.errors import BadValue


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def leaves_of(value: Any, depth: int = 0) -> Iterator[Any]:
    if is_stateful(value) or not isinstance(value, Mapping | list | tuple):
        yield value
    elif depth < 8:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves_of(item, depth + 1)


def stateful_objects(value: Any) -> Iterator[Any]:
    return filter(is_stateful, leaves_of(value))


def save_extra(value: Any) -> Any:
    """Optimisers are left out, since they are saved with the others."""
    if is_stateful(value):
        return None if isinstance(value, Optimizer) else value.state_dict()
    if next(stateful_objects(value), None) is None:
        return value
    if isinstance(value, Mapping):
        return {key: save_extra(item) for key, item in value.items()}
    return tuple(map(save_extra, value)) if isinstance(value, tuple) else list(map(save_extra, value))


def load_extra(value: Any, saved: Any, is_portable: bool) -> Any:
    """In place wherever that can be done, since the script may have other names for the parts.

    A portable state does not say on which device a tensor was.
    """
    if is_stateful(value):
        if not isinstance(value, Optimizer):
            value.load_state_dict(saved)
        return value
    if isinstance(value, MutableMapping) and isinstance(saved, Mapping):
        if lost := next((key for key in value if key not in saved and is_stateful(value[key])), None):
            raise BadValue(f"the stored state has no {lost!r}; put each object into `state` before join")
        items = [(key, load_extra(value.get(key), item, is_portable)) for key, item in saved.items()]
        value.clear()
        for key, item in items:
            value[key] = item
        return value
    if isinstance(value, list | tuple) and isinstance(saved, list | tuple):
        parts = [
            load_extra(value[place] if place < len(value) else None, item, is_portable)
            for place, item in enumerate(saved)
        ]
        if isinstance(value, tuple):
            return getattr(value, "_make", type(saved))(parts)
        value[:] = parts
        return value
    if isinstance(value, deque | set) and type(value) is type(saved):
        value.clear()
        value.extend(saved) if isinstance(value, deque) else value.update(saved)
        return value
    arrays = [(a.shape, a.dtype) for a in (value, saved) if isinstance(a, np.ndarray)]
    if len(arrays) == 2 and arrays[0] == arrays[1] and value.flags.writeable:
        value[...] = saved
        return value
    tensors = [
        (t.shape, t.dtype, is_portable or t.device) for t in (value, saved) if isinstance(t, torch.Tensor)
    ]
    if len(tensors) == 2 and tensors[0] == tensors[1]:
        value.detach().copy_(saved)
        return value
    return saved


def save_optimizer(optimizer: Optimizer, names: Mapping[int, str], is_portable: bool) -> dict[str, Any]:
    """`names` has each parameter's, by its id. A script may add groups as it goes, so they are named."""
    groups = [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
    if any(None in group for group in groups):
        raise BadValue("an optimiser has gained a parameter that did not exist at join; make it before")
    state = optimizer.state_dict()
    if is_portable and "param_groups" in state:
        state = state | {"param_groups": list(map(without_form, state["param_groups"]))}
    return {"groups": groups, "state": state}


def without_form(group: Mapping[str, Any]) -> dict[str, Any]:
    """A script may choose an optimiser's form by its device, and in exact mode all forms are one."""
    return {key: None if key in ("foreach", "fused") else value for key, value in group.items()}


def load_optimizer(
    optimizer: Optimizer, saved: Mapping[str, Any], parameters: Mapping[str, nn.Parameter], is_portable: bool
) -> None:
    groups = [[parameters[name] for name in names] for names in saved["groups"]]
    del optimizer.param_groups[len(groups) :]
    optimizer.param_groups += [{} for _ in groups[len(optimizer.param_groups) :]]
    for group, members in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = members
    state, before = saved["state"], list(optimizer.param_groups)
    optimizer.load_state_dict(copy.copy(state))
    # PyTorch makes new groups, which a script that holds one would miss, and casts moments to their
    # weights' type.
    for place, (old, new) in enumerate(zip(before, optimizer.param_groups, strict=True)):
        if old is not new:
            old.clear()
            old.update(new)
            optimizer.param_groups[place] = old
    flat = [parameter for members in groups for parameter in members]
    for index, moments in state.get("state", {}).items():
        if isinstance(index, int) and flat[index] in optimizer.state:
            # The plain form of an optimiser reads its count at each step, and would wait for a GPU.
            is_moved = is_portable and isinstance(moments.get("step"), torch.Tensor)
            optimizer.state[flat[index]].update(
                moments, **{"step": moments["step"].cpu()} if is_moved else {}
            )


def require_saved(optimizers: Sequence[Optimizer], extras: Any, warns: bool) -> None:
    """Look for the objects that are most often left out of `state`, and would start afresh after a crash."""
    saved = list(stateful_objects(extras))
    for scheduler in saved:
        saved += getattr(scheduler, "_schedulers", ())
    kinds = (LRScheduler, AveragedModel, torch.amp.GradScaler) if warns else LRScheduler

    def is_stray(found: Any) -> bool:
        if isinstance(found, LRScheduler) and not any(found.optimizer is ours for ours in optimizers):
            return False
        return getattr(found, "_enabled", True) and not any(found is known for known in saved)

    def strays() -> list[Any]:
        return [found for found in gc.get_objects() if issubclass(type(found), kinds) and is_stray(found)]

    if not strays():
        return
    gc.collect()
    for found in strays():
        if isinstance(found, LRScheduler):
            raise BadValue(
                f"a {type(found).__name__} drives the optimiser, but would be lost in a crash; "
                'pass state={"schedule": it}'
            )
        logging.getLogger("mesh").warning(
            "a %s is not in `state`, and would be lost in a crash", type(found).__name__
        )
