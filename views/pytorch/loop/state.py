"""The state of a loop: its models, its optimisers, and whatever else it was asked to keep."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from xxhash import xxh3_128

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array
from mesh.limits import KEPT_NAME
from mesh.program import Piece
from mesh.views.pytorch.loop import codec
from mesh.views.pytorch.loop.extras import (
    leaves_of,
    load_extra,
    load_optimizer,
    require_saved,
    save_extra,
    save_optimizer,
    stateful_objects,
    without_form,
)
from mesh.views.pytorch.nested import checksum, map_leaves, raw_bytes
from mesh.views.pytorch.tensors import Modules, buffer_homes, loose_tensors, modules_of
from mesh.views.pytorch.weights import tensors_of, to_array

STATE_VERSION = 1
MOST_KEPT = 16
# Reading the frozen weights for changes takes at most one part in this of the time.
_CHECK_SPACING = 200


class LoopState:
    """Parameters that have never required a gradient are constants, and are not part of it."""

    def __init__(
        self, models: Modules, optimizers: Sequence[Optimizer], extras: Any, is_portable: bool
    ) -> None:
        """For exact mode it `is_portable`: its bytes are the same whichever device holds it."""
        self.is_portable = is_portable
        #: For what peers send each other of metrics and of `map`'s results.
        self.results_placement = codec.on_the_host if is_portable else codec.as_it_is
        self.models, self.modules, self._extras = models, modules_of(models), extras
        others = [found for found in stateful_objects(extras) if isinstance(found, Optimizer)]
        others += [
            inner for outer in optimizers for inner in vars(outer).values() if isinstance(inner, Optimizer)
        ]
        self.optimizers = list({id(optimizer): optimizer for optimizer in (*optimizers, *others)}.values())
        self._names: dict[int, str] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        for prefix, module in self.modules.items():
            self._add((prefix + name, p) for name, p in module.named_parameters(recurse=False))
        for number, optimizer in enumerate(self.optimizers):
            members = (p for group in optimizer.param_groups for p in group["params"])
            self._add((f"parameter {place} of optimiser {number}", p) for place, p in enumerate(members))
        loose = (leaf for leaf in leaves_of(extras) if isinstance(leaf, torch.Tensor) and leaf.requires_grad)
        self._add((f"tensor {place} of state", leaf) for place, leaf in enumerate(loose) if leaf.is_leaf)
        if not self.parameters:
            raise BadValue("the model has no parameters")
        self.device = next(iter(self.parameters.values())).device
        if stray := next((name for name, p in self.parameters.items() if p.device != self.device), None):
            raise BadValue(
                f"{stray} is on {self.parameters[stray].device}, and the others on {self.device}; a "
                "peer has one device"
            )
        if self.device.type not in ("cpu", "cuda"):
            raise BadValue(f"the model is on {self.device}; it must be on the CPU or on a CUDA device")
        # A module of `state` is saved whole, even if it is frozen and is one of the models too.
        whole = {
            id(p)
            for found in stateful_objects(extras)
            if isinstance(found, nn.Module)
            for p in found.parameters()
        }
        self._constants = {
            n: checksum(p) for n, p in self.parameters.items() if not (p.requires_grad or id(p) in whole)
        }
        #: The initial values of the constants that have since trained, by which an earlier state is loaded.
        self._pristine: dict[str, torch.Tensor] = {}
        self._thawed: set[str] = set()
        #: The buffers that a forward pass has written.
        self.moving: set[str] = set()
        self.kept: dict[str, dict[str, torch.Tensor]] = {}
        #: A sampler's indices for the present epoch.
        self.order: Array | None = None
        self._check_due_s = 0.0

    @property
    def fingerprint(self) -> dict[str, str]:
        """As of the script's start."""
        layout, frozen = xxh3_128(), xxh3_128()
        for name, tensor in (self.parameters | self._buffers()).items():
            layout.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\0".encode())
            if name in self._constants:
                frozen.update(raw_bytes(tensor))
        loose = xxh3_128(b"".join(map(raw_bytes, loose_tensors(self.modules))))
        shown = without_form if self.is_portable else dict
        settings = [
            (type(optimizer).__name__, [_settings(shown(group)) for group in optimizer.param_groups])
            for optimizer in self.optimizers
        ]
        return {
            "the model's names, shapes and types": layout.hexdigest()[:24],
            "the frozen weights": frozen.hexdigest()[:24],
            "the tensors outside state_dict": loose.hexdigest()[:24],
            "the optimisers' settings": xxh3_128(repr(settings).encode()).hexdigest()[:24],
        }

    @property
    def scalers(self) -> list[Any]:
        found = stateful_objects(self._extras)
        return [each for each in found if isinstance(each, torch.amp.GradScaler) and each.is_enabled()]

    def require_saved(self, warns: bool) -> None:
        require_saved(self.optimizers, self._extras, warns)

    @contextmanager
    def left_alone(self, by: str) -> Iterator[None]:
        """Only some peers run the block, so it must not change the objects of `state`."""

        def digests() -> dict[Any, bytes]:
            saved = save_extra(self._extras)
            parts = saved if isinstance(saved, dict) else {"": saved}
            return {key: codec.digest_of(codec.encode(part, "state")) for key, part in parts.items()}

        before = digests()
        yield
        if changed := [key for key, digest in digests().items() if before.get(key) != digest]:
            raise BadValue(
                f"{by} changes state[{changed[0]!r}], but each peer calls it for its own shards alone. "
                "Return the figures, as a loss does with its dict of sums; or give a module to join "
                "as a model"
            )

    def name_of(self, parameter: torch.Tensor) -> str | None:
        return self._names.get(id(parameter))

    def thaw(self, names: Iterable[str]) -> bool:
        """Make constants part of the state. Return whether any was not."""
        new = [name for name in names if name in self._constants and name not in self._thawed]
        self._require_unchanged([name for name in new if name not in self._pristine])
        for name in new:
            if name not in self._pristine:
                self._pristine[name] = self.parameters[name].detach().to("cpu", copy=True)
        self._thawed.update(new)
        return bool(new)

    def check_constants(self, now: bool = True) -> None:
        if now or time.monotonic() >= self._check_due_s:
            began_s = time.monotonic()
            self._require_unchanged([name for name in self._constants if name not in self._thawed])
            self._check_due_s = began_s + _CHECK_SPACING * (time.monotonic() - began_s)

    def keep(self, name: str) -> None:
        if not (isinstance(name, str) and re.fullmatch(KEPT_NAME, name)) or name.lower() == "weights":
            raise BadValue(
                f"weights cannot be kept as {name!r}: use letters, digits, - and _, and not 'weights'"
            )
        if name not in self.kept and len(self.kept) == MOST_KEPT:
            raise BadValue(
                f"at most {MOST_KEPT} sets of weights can be kept, since every checkpoint holds them"
            )
        self.kept[name] = {
            key: tensor.detach().to("cpu", copy=True) for key, tensor in self._tensors().items()
        }

    def weights(self, kept: str = "") -> dict[str, Array]:
        self.check_constants()
        values = self._pristine | self.kept[kept] if kept else {}
        names = self._names | {id(tensor): name for name, tensor in self._buffers().items()}
        return {
            name: to_array(values.get(names.get(id(tensor), name), tensor))
            for name, tensor in tensors_of(self.models).items()
        }

    def save(self) -> list[Piece]:
        self.check_constants(now=False)
        record = {
            "version": STATE_VERSION,
            "tensors": self._tensors(),
            "requires_grad": bytes(p.requires_grad for p in self.parameters.values()),
            "training": bytes(module.training for module in self.modules.values()),
            "extra_state": [module.get_extra_state() for module in self._with_extra_state()],
            "moving": self.moving,
            "optimizers": [save_optimizer(each, self._names, self.is_portable) for each in self.optimizers],
            "state": save_extra(self._extras),
            "order": self.order,
            "kept": self.kept,
        }
        return codec.encode(
            record, "the loop's ", codec.on_the_device if self.is_portable else codec.as_it_is
        )

    def load(self, data: Piece) -> None:
        record = codec.decode(data, self.device)
        if record["version"] > STATE_VERSION:
            raise BadValue(
                f"the loop's state has format {record['version']}, from a newer lockstep-mesh; upgrade"
            )
        tensors = record["tensors"]
        ours = self.parameters | self._buffers()
        if odd := next(
            (
                n
                for n, t in tensors.items()
                if (n in self.parameters and t.shape != ours[n].shape) or n not in ours
            ),
            None,
        ):
            raise BadValue(
                f"the stored state has {odd} of shape {tuple(tensors[odd].shape)}, and the model does not"
            )
        self.thaw(tensors)
        for name in self._thawed - tensors.keys():
            ours[name].detach().copy_(self._pristine[name])
        self._thawed &= tensors.keys()
        homes = buffer_homes(self.modules)
        for name, tensor in tensors.items():
            if tensor.shape == ours[name].shape:
                ours[name].detach().copy_(tensor)
            else:
                setattr(*homes[name], tensor)
        for parameter, trains in zip(self.parameters.values(), record["requires_grad"], strict=True):
            parameter.requires_grad_(bool(trains))
        for module, mode in zip(self.modules.values(), record["training"], strict=True):
            module.training = bool(mode)
        for module, value in zip(self._with_extra_state(), record["extra_state"], strict=True):
            module.set_extra_state(value)
        for optimizer, saved in zip(self.optimizers, record["optimizers"], strict=True):
            load_optimizer(optimizer, saved, self.parameters, self.is_portable)
        load_extra(self._extras, record["state"], self.is_portable)
        self.moving, self.order = record["moving"], record["order"]
        self.kept = map_leaves(record["kept"], torch.Tensor.cpu)
        # A scaler makes its scale in the first loss that it sees, and a peer may have no shard.
        for scaler in self.scalers:
            scaler.scale(torch.zeros((), device=self.device))

    def _add(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
        for name, parameter in parameters:
            if id(parameter) not in self._names:
                self._names[id(parameter)], self.parameters[name] = name, parameter

    def _buffers(self) -> dict[str, torch.Tensor]:
        return {name: getattr(*home) for name, home in buffer_homes(self.modules).items()}

    def _tensors(self) -> dict[str, torch.Tensor]:
        trained = {n: p for n, p in self.parameters.items() if n not in self._constants or n in self._thawed}
        return trained | self._buffers()

    def _with_extra_state(self) -> list[nn.Module]:
        return [m for m in self.modules.values() if type(m).get_extra_state is not nn.Module.get_extra_state]

    def _require_unchanged(self, names: Sequence[str]) -> None:
        if not names:
            return
        now = torch.stack([checksum(self.parameters[name]) for name in names])
        if changed := (now != torch.stack([self._constants[name] for name in names])).nonzero().tolist():
            raise BadValue(
                f"{names[changed[0][0]]} has changed, but has never required a gradient, and so is not "
                "saved. Pass its module in `state` too"
            )


def _settings(group: dict[str, Any]) -> list[object]:
    """A scheduler may already have set the rate, by the run's length."""
    values = group | {"lr": group.get("initial_lr", group.get("lr"))}
    plain = {key: value for key, value in values.items() if isinstance(value, int | float | str | tuple)}
    return [len(group["params"]), *sorted(plain.items())]
