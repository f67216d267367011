"""Sort a module's tensors into those that train, buffers that training moves, and constants."""

import hashlib
from collections.abc import Callable, Iterable

import torch

from mesh.errors import BadValue
from mesh.program import Floats
from mesh.views.engine.parameters import Parameter, Parameters
from mesh.views.pytorch.examples import raw_bytes


class ModuleTensors:
    """The first two kinds are the training state, as float32. A tied tensor is there once."""

    def __init__(self, module: torch.nn.Module, try_training: Callable[[], object]) -> None:
        self._module = module
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise BadValue("the model has lazy parameters; run it once in the function that builds it")
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad and p.numel()}
        if not trained:
            raise BadValue("the model has no parameter that requires a gradient")
        if odd := next((name for name, p in trained.items() if p.dtype != torch.float32), None):
            raise BadValue(f"{odd} is {trained[odd].dtype}; parameters that train must be float32")
        before = {name: tensor.detach().clone() for name, tensor in self._everything().items()}
        #: Of every tensor's initial value.
        self.digest = _digest(before.values())
        try_training()
        after = self._everything()
        if odd := next((n for n, t in after.items() if n not in before or t.shape != before[n].shape), None):
            raise BadValue(f"{odd} appears or changes its shape in training; the state must keep one layout")
        moved = [n for n in after if n not in trained and raw_bytes(after[n]) != raw_bytes(before[n])]
        # A batch norm's statistics move, even if the trial happened to leave one as it was.
        counters = [name for name in moved if name.endswith("num_batches_tracked")]
        kin = {
            name.replace("num_batches_tracked", f"running_{s}") for name in counters for s in ("mean", "var")
        }
        self._moving = [name for name in after if name in moved or name in kin]
        self._constants = {name: before[name] for name in after if name not in (*trained, *self._moving)}
        self.trained = list(trained.values())
        self.layout = Parameters(
            Parameter(name, tuple(before[name].shape), is_statistic=name not in trained)
            for name in (*trained, *self._moving)
        )
        self.initial: Floats = (
            torch.cat([before[p.name].flatten().float() for p in self.layout.all]).cpu().numpy()
        )
        paths = [name.rpartition(".") for name in self._moving]
        self._homes = [(module.get_submodule(owner), name) for owner, _, name in paths]

    @property
    def moving(self) -> list[torch.Tensor]:
        """Looked up anew, because a module may replace a buffer rather than write to it."""
        return [getattr(owner, name) for owner, name in self._homes]

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """The start of a flat vector, as a view for each tensor of the state."""
        pieces = flat[: self.layout.size].split([p.size for p in self.layout.all])
        return [piece.view(p.shape) for piece, p in zip(pieces, self.layout.all, strict=True)]

    def assign(self, views: list[torch.Tensor]) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self.trained, views[: len(self.trained)])
            for tensor, view in zip(self.moving, views[len(self.trained) :], strict=True):
                tensor.copy_(view if tensor.is_floating_point() else view.round())

    def check_constants(self) -> None:
        now = self._everything()
        for name, tensor in self._constants.items():
            if not (torch.equal(now[name], tensor) or raw_bytes(now[name]) == raw_bytes(tensor)):
                raise BadValue(
                    f"{name} changed in training, but not in the first step, so it is not part of the state"
                )

    def _everything(self) -> dict[str, torch.Tensor]:
        return dict(self._module.named_parameters()) | dict(self._module.named_buffers())


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()[:24]
