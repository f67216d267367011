"""A model's buffers and plain attributes, which a forward pass may write; and models that cannot be peers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from mesh.errors import BadValue
from mesh.views.pytorch.nested import checksum

#: Each module of the model, under the start of its tensors' names.
Modules = Mapping[str, nn.Module]


def modules_of(models: Modules) -> dict[str, nn.Module]:
    """Raises BadValue for those that cannot work."""
    found: dict[int, tuple[str, nn.Module]] = {}
    for prefix, model in models.items():
        for name, module in model.named_modules():
            found.setdefault(id(module), (plain_name(f"{prefix}{name}." if name else prefix), module))
    for prefix, module in found.values():
        where = prefix[:-1] or "the model"
        if isinstance(module, nn.SyncBatchNorm):
            raise BadValue(
                f"{where} is a SyncBatchNorm, but shards are computed apart. Use BatchNorm, which "
                "sees one shard"
            )
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise BadValue(f"{where} is a {type(module).__name__}; give the module inside it")
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise BadValue(f"{where} has lazy parameters; run it once when you build it")
    # A compiled module has the name of the one inside it, which comes later and so wins.
    return dict(found.values())


def plain_name(name: str) -> str:
    """Without what `torch.compile` puts in."""
    return name.replace("_orig_mod.", "")


class Buffers:
    """Buffers as they are now. A module may replace one, so each goes by its owner and its name."""

    def __init__(self, homes: Mapping[str, tuple[nn.Module, str]]) -> None:
        self._homes = homes
        self.tensors = [getattr(*home) for home in homes.values()]
        self.values = [tensor.detach().clone() for tensor in self.tensors]

    def now(self) -> list[torch.Tensor]:
        tensors = [getattr(*home) for home in self._homes.values()]
        for name, tensor, before in zip(self._homes, tensors, self.values, strict=True):
            if tensor is None or tensor.shape != before.shape:
                raise BadValue(
                    f"{name} changes its shape in the forward pass; the state must keep one layout"
                )
        return tensors

    def restore(self) -> None:
        for (owner, name), tensor in zip(self._homes.values(), self.tensors, strict=True):
            if getattr(owner, name) is not tensor:
                setattr(owner, name, tensor)
        copy_all(self.tensors, self.values)


def buffer_homes(modules: Modules, persistent: bool = True) -> dict[str, tuple[nn.Module, str]]:
    """Those that `state_dict` has, or else the others."""
    return {
        prefix + name: (module, name)
        for prefix, module in modules.items()
        for name, tensor in module._buffers.items()
        if tensor is not None and (name in module._non_persistent_buffers_set) != persistent
    }


def attributes(modules: Modules, buffers: Iterable[str]) -> dict[str, Any]:
    """The numbers, texts and tensors' checksums that the modules hold beside parameters and `buffers`."""
    found = {
        prefix + name: value
        for prefix, module in modules.items()
        for name, value in (vars(module) | module._buffers).items()
        if name != "training"
    }
    for name in buffers:
        found.pop(name, None)
    plain = {name: repr(value) for name, value in found.items() if isinstance(value, int | float | str)}
    return plain | {
        name: int(checksum(value)) for name, value in found.items() if isinstance(value, torch.Tensor)
    }


def loose_tensors(modules: Modules) -> Iterator[torch.Tensor]:
    """Those that `state_dict` leaves out, but for the ones that a hook derives from parameters."""
    yield from (getattr(*home) for home in buffer_homes(modules, persistent=False).values())
    for module in modules.values():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and not (
                value.requires_grad or hasattr(module, f"{name}_orig")
            ):
                yield value


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)
