"""Sort a module's tensors for the built-in optimisers: those that train, buffers that move, constants."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

import torch
from torch import nn

from mesh.errors import BadValue
from mesh.program import Floats
from mesh.views.engine.parameters import Parameter, Parameters, undecayed_names
from mesh.views.pytorch.job.module import UserModule
from mesh.views.pytorch.nested import checksum, have_equal_bits, raw_bytes
from mesh.views.pytorch.tensors import copy_all


class ModuleTensors:
    """The first two kinds are the training state, as float32. A tied tensor is there once."""

    def __init__(
        self,
        user: UserModule,
        no_decay: Collection[str],
        written: Collection[str],
        try_training: Callable[[], object],
    ) -> None:
        """The frozen parameters in `written` count as buffers."""
        self._user, self._written = user, written
        trained = {
            n: p for n, p in user.named(nn.Module.named_parameters).items() if p.requires_grad and p.numel()
        }
        exempt = undecayed_names(no_decay, {name: p.dim() for name, p in trained.items()})
        trained = dict(sorted(trained.items(), key=lambda item: item[0] in exempt))
        self.trained = list(trained.values())
        #: Of every tensor's initial value.
        self.digest = _digest(self._everything().values())
        self._constants = {name: checksum(t) for name, t in self._everything().items() if name not in trained}
        before = {name: t.detach().clone() for name, t in (trained | self._buffers()).items()}
        moving = self._find_moving(before, trained, try_training)
        self._constants = {name: value for name, value in self._constants.items() if name not in moving}
        layout = (
            Parameter(name, tuple(before[name].shape), is_statistic=name in moving)
            for name in (*trained, *moving)
        )
        self.layout = Parameters(layout, undecayed=exempt)
        self.initial: Floats = (
            torch.cat([before[p.name].flatten().float() for p in self.layout.all]).cpu().numpy()
        )
        self._homes = [user.home_of(name) for name in moving]

    @property
    def moving(self) -> list[torch.Tensor]:
        """Looked up anew, because a module may replace a buffer rather than write to it."""
        return [getattr(owner, name) for owner, name in self._homes]

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """The start of a flat vector, as a view for each tensor of the state."""
        pieces = flat[: self.layout.size].split([p.size for p in self.layout.all])
        return [piece.view(p.shape) for piece, p in zip(pieces, self.layout.all, strict=True)]

    def assign(self, views: list[torch.Tensor], with_weights: bool = True) -> None:
        if with_weights:
            copy_all(self.trained, views[: len(self.trained)])
        pairs = zip(moving := self.moving, views[len(self.trained) :], strict=True)
        copy_all(moving, [view if tensor.is_floating_point() else view.round() for tensor, view in pairs])

    def check_constants(self) -> None:
        now = self._everything()
        for name, value in self._constants.items():
            if checksum(now[name]) != value:
                raise BadValue(
                    f"{name} changed in training, but not in the first step, so it is not part of the state. "
                    "With optimizer.torch, a buffer may begin to change at any step"
                )

    def _find_moving(
        self, before: dict[str, torch.Tensor], trained: Collection[str], try_training: Callable[[], object]
    ) -> list[str]:
        """The second try has other weights, since a buffer that follows them may start out at rest."""
        moved: set[str] = set()
        for _ in range(2):
            try_training()
            after = self._buffers()
            if odd := next(
                (n for n, t in after.items() if n not in before or t.shape != before[n].shape), None
            ):
                raise BadValue(
                    f"{odd} appears or changes its shape in training; the state must keep one layout"
                )
            moved.update(name for name, tensor in after.items() if not have_equal_bits(tensor, before[name]))
            copy_all(self.trained, [p.detach() * (1 + 0.01 * torch.randn_like(p)) for p in self.trained])
        copy_all(self.trained, [before[name] for name in trained])
        # A batch norm's statistics move, even if the trial happened to leave one as it was.
        counters = [name for name in moved if name.endswith("num_batches_tracked")]
        kin = {
            name.replace("num_batches_tracked", f"running_{s}") for name in counters for s in ("mean", "var")
        }
        return [name for name in after if name in moved or name in kin]

    def _buffers(self) -> dict[str, torch.Tensor]:
        written = {name: getattr(*self._user.home_of(name)) for name in self._written}
        return written | self._user.named(nn.Module.named_buffers)

    def _everything(self) -> dict[str, torch.Tensor]:
        return self._user.named(nn.Module.named_parameters) | self._user.named(nn.Module.named_buffers)


def require_plain_parameters(parameters: dict[str, torch.Tensor]) -> None:
    """Our update is in float32, and writes each parameter apart."""
    for name, parameter in parameters.items():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            raise BadValue(
                f"{name} is {parameter.dtype}; the built-in optimisers train float32, and "
                "optimizer.torch 16 bits too"
            )
    stretches = sorted(
        (p.data_ptr(), p.data_ptr() + p.nbytes, name) for name, p in parameters.items() if p.numel()
    )
    for (_, end, one), (start, _, other) in pairwise(stretches):
        if start < end and (parameters[one].requires_grad or parameters[other].requires_grad):
            raise BadValue(
                f"{one} and {other} share their memory; tie them as one parameter, with a.weight = b.weight"
            )


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()[:24]
