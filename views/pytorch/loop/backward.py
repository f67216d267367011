"""One `step.backward`: compute shards, add them by the fixed tree on the device, and divide last."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from mesh.errors import BadValue
from mesh.limits import MAX_SHARDS
from mesh.program import Floats
from mesh.tree import Span, children
from mesh.views.caller import Total
from mesh.views.pytorch.loop import codec
from mesh.views.pytorch.losses import ShardLoss
from mesh.views.pytorch.nested import as_bytes, have_equal_bits
from mesh.views.pytorch.overlap import LastPass
from mesh.views.pytorch.runtime import Runtime
from mesh.views.pytorch.tensors import Buffers, copy_all

Homes = Mapping[str, tuple[nn.Module, str]]

# A vector has the gradients and the moving buffers, which stay on the device, and then a tail for the host:
# these three, each parameter's use, whether each other buffer has moved, and the size of each shard's
# metrics.
_TOTAL, _COUNT, _EXAMPLES, _USES = range(4)
# What a shard adds to a parameter's use.
_SPARSE, _DENSE = 1, 2 * MAX_SHARDS
_MOST_METRIC_BYTES = 2**24


class Layout:
    """Where some parameters' gradients lie in a flat vector."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                raise BadValue(
                    f"{name} is {parameter.dtype}; gradients are added in float32, which would round it"
                )
        self.parameters, self.size = list(parameters.values()), 0
        self.has_float16 = any(parameter.dtype == torch.float16 for parameter in self.parameters)
        self._places = []
        for parameter in self.parameters:
            self._places.append(
                (parameter.shape, torch.empty_like(parameter, device="meta").stride(), self.size)
            )
            self.size += parameter.numel()

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        offset = flat.storage_offset()
        return [flat.as_strided(shape, strides, offset + start) for shape, strides, start in self._places]


@dataclass
class DeviceTotal:
    """A Total whose gradients and buffers need not leave the device. They are not ours to change."""

    flat: torch.Tensor
    tail: Floats

    def __call__(self, out: Floats) -> None:
        torch.from_numpy(out[: len(self.flat)]).copy_(self.flat)
        out[len(self.flat) :] = self.tail


class Backward:
    """A round. Until `assign`, the buffers are as before it."""

    def __init__(
        self,
        run_shard: Callable[[int], tuple[ShardLoss, int] | None],
        layout: Layout,
        moving: Homes,
        resting: Homes,
        shards: int,
        runtime: Runtime,
        is_finite: Callable[[torch.Tensor], bool] | None,
        placement: codec.Placement,
    ) -> None:
        """`run_shard` clears all gradients, and gives a shard's loss and examples, if it has any.

        Without `is_finite`, gradients that overflow are left to a GradScaler.
        """
        self._run_shard, self.layout, self._shards, self._runtime = run_shard, layout, shards, runtime
        self._moving, self._resting, self._resting_names = Buffers(moving), Buffers(resting), list(resting)
        self._is_finite, self._placement = is_finite, placement
        # Shards give their changes, so that what they leave alone stays exact.
        self._origin = _doubles(self._moving.values).nan_to_num(0, 0, 0) if moving else None
        #: How many floats come before the tail.
        self.device_floats = layout.size + sum(tensor.numel() for tensor in self._moving.values)
        self._woken_at = _USES + len(layout.parameters)
        self._sizes_at = self._woken_at + len(resting)
        self.width = self.device_floats + self._sizes_at + shards
        self._metrics: dict[int, bytes] = {}

    @property
    def count(self) -> float:
        return float(self._tail[_COUNT])

    @property
    def loss(self) -> float:
        return float(self._tail[_TOTAL] / self._tail[_COUNT]) if self.count else float("nan")

    @property
    def woken(self) -> list[str]:
        """Buffers that had never moved, and did. The round is then void, and must be run with them."""
        return [
            self._resting_names[place] for place in self._tail[self._woken_at : self._sizes_at].nonzero()[0]
        ]

    @property
    def metric_sizes(self) -> list[int]:
        return [int(size) for size in self._tail[self._sizes_at :]]

    def metrics(self, shard: int) -> bytes:
        if shard not in self._metrics:
            self._shard(shard, self._empty(), None, adds=False)
        return self._metrics[shard]

    def compute(self, node: Span, out: Floats) -> None:
        host = torch.from_numpy(out[: self.device_floats])
        flat = host if self._runtime.name == "cpu" else self._empty()
        out[self.device_floats :] = self._sum_watching(node, flat)
        if flat is not host:
            host.copy_(flat)

    def compute_on_device(self, node: Span, flat: torch.Tensor, last: LastPass | None) -> Floats:
        """As `compute`, but return the tail. `last` runs the backward pass of the subtree's last shard."""
        if last:
            last.sums.append(flat)
        tail = self._sum_watching(node, flat, None, last)
        if last:
            last.finish()
        return tail

    def finish(self, total: Total | None) -> bool:
        if isinstance(total, DeviceTotal):
            self._flat, self._tail = total.flat.clone(), total.tail
            self._views = self.layout.views(self._flat)
        elif total:
            host = torch.frombuffer(self._runtime.staging(4 * self.width), dtype=torch.float32)
            total(array := host.numpy())
            self._flat, self._tail = (
                host[: self.device_floats].to(self._runtime.device),
                array[self.device_floats :].copy(),
            )
            self._views = self.layout.views(self._flat)
        else:
            self._flat = self._empty()
            self._views = self.layout.views(self._flat)
            self._tail = self._sum_watching((0, self._shards), self._flat, self._views)
        gradients = self._flat[: self.layout.size]
        if self.count:
            gradients.div_(self.count)
        if self._is_finite is None or self.woken:
            return True
        return bool(np.isfinite(self._tail[[_TOTAL, _COUNT]]).all() and self._is_finite(gradients.sum()))

    def assign(self) -> None:
        """Set the gradients and the buffers to the whole batch's."""
        uses = self._tail[_USES : self._woken_at].tolist()
        for parameter, view, use in zip(self.layout.parameters, self._views, uses, strict=True):
            gradient = view if view.dtype == parameter.dtype else view.to(parameter.dtype)
            parameter.grad = gradient if use >= _DENSE else _touched_rows(gradient) if use else None
        if self._origin is not None:
            means = self._origin + self._flat[self.layout.size :].double() / float(self._tail[_EXAMPLES])
            tensors = self._moving.tensors
            parts = zip(means.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
            copy_all(
                tensors,
                [(mean if t.is_floating_point() else mean.round()).view(t.shape) for mean, t in parts],
            )

    def _empty(self) -> torch.Tensor:
        return torch.empty(self.device_floats, dtype=torch.float32, device=self._runtime.device)

    def _sum_watching(
        self,
        node: Span,
        flat: torch.Tensor,
        views: list[torch.Tensor] | None = None,
        last: LastPass | None = None,
    ) -> Floats:
        tail, resting = self._sum(node, flat, views, last), self._resting
        if resting.values and not torch.equal(_bytes(now := resting.now()), _bytes(resting.values)):
            pairs = zip(now, resting.values, strict=True)
            tail[self._woken_at : self._sizes_at] = [not have_equal_bits(*pair) for pair in pairs]
            resting.restore()
        return tail

    def _sum(
        self,
        node: Span,
        flat: torch.Tensor,
        views: list[torch.Tensor] | None = None,
        last: LastPass | None = None,
    ) -> Floats:
        """With `last`, the additions that follow the last shard are left to that."""
        views = views or self.layout.views(flat)
        if node[1] - node[0] == 1:
            return self._shard(node[0], flat, views, adds=False, last=last)
        left, right = children(node)
        tail = self._sum(left, flat, views)
        if right[1] - right[0] == 1:
            other = self._shard(right[0], flat, views, adds=True, last=last)
        elif last:
            last.sums.append(spare := self._empty())
            other = self._sum(right, spare, None, last)
        else:
            other = self._sum(right, spare := self._empty())
            flat += spare
        with np.errstate(over="ignore", invalid="ignore"):
            return tail + other

    def _shard(
        self,
        shard: int,
        flat: torch.Tensor,
        views: list[torch.Tensor] | None,
        adds: bool,
        last: LastPass | None = None,
    ) -> Floats:
        """Write a shard's sums to `flat`, or add them. What it lacks counts as -0, which adds nothing."""
        tail, self._metrics[shard] = np.zeros(self.width - self.device_floats, np.float32), b""
        if (result := self._run_shard(shard)) is None:
            if not adds:
                flat.fill_(-0.0)
            return tail
        loss, examples = result
        # In float16, the gradients of a sum would overflow long before those of the batch's mean.
        is_narrow = self.layout.has_float16 or self._is_finite is None
        growth = 2.0 ** math.frexp(float(loss.count) * self._shards)[1] / 2 if is_narrow else 1.0
        targets, parameters = views or self.layout.views(flat), self.layout.parameters

        def place(which: slice, gradients: Sequence[torch.Tensor | None]) -> None:
            if growth != 1:
                gradients = [g if g is None else g.float() * growth for g in gradients]
            _place(targets[which], gradients, adds)

        def place_early(which: slice) -> None:
            place(which, [parameter.grad for parameter in parameters[which]])

        with np.errstate(over="ignore"):
            sums = last.backward(loss, 1 / growth, place_early) if last else loss.backward(1 / growth)
            tail[:_USES] = *sums, examples
        gradients = [p.grad if tail[_COUNT] else None for p in parameters]
        tail[_USES : self._woken_at] = [
            0 if g is None else _SPARSE if g.is_sparse else _DENSE for g in gradients
        ]
        with torch.no_grad():
            for which in last.rest if last else [slice(None)]:
                place(which, gradients[which])
            if self._origin is not None:
                changes = ((_doubles(self._moving.now()) - self._origin) * examples).float()
                _place([flat[self.layout.size :]], [changes], adds)
                self._moving.restore()
        if loss.metrics:
            self._metrics[shard] = b"".join(codec.encode(loss.metrics, "the loss's metrics", self._placement))
            if (size := len(self._metrics[shard])) > _MOST_METRIC_BYTES:
                raise BadValue(
                    f"a shard's metrics have {size:,} bytes, and the limit is {_MOST_METRIC_BYTES:,}"
                )
            tail[self._sizes_at + shard] = size
        return tail


def add_metrics(shards: Sequence[bytes], device: torch.device) -> dict[str, Any]:
    """In the shards' order. Single numbers are added as Python's, and so are exact or in float64."""
    totals: dict[str, Any] = {}
    for data in filter(None, shards):
        for name, value in codec.decode(data, device).items():
            value = value.item() if getattr(value, "ndim", None) == 0 else value
            totals[name] = totals[name] + value if name in totals else value
    return totals


def _place(views: list[torch.Tensor], values: Sequence[torch.Tensor | None], adds: bool) -> None:
    targets = [view for view, value in zip(views, values, strict=True) if value is not None]
    sources = [_dense(value) if value.is_sparse else value for value in values if value is not None]
    if targets:
        (torch._foreach_add_ if adds else torch._foreach_copy_)(targets, sources)
    if not adds and len(targets) < len(views):
        for view, value in zip(views, values, strict=True):
            if value is None:
                view.fill_(-0.0)


def _dense(sparse: torch.Tensor) -> torch.Tensor:
    """Only rows that were not looked up are -0, and sums keep that."""
    sparse = sparse.coalesce()
    dense = torch.full(sparse.shape, -0.0, dtype=sparse.dtype, device=sparse.device)
    return dense.index_put_(tuple(sparse.indices()), sparse.values() + 0.0)


def _touched_rows(dense: torch.Tensor) -> torch.Tensor:
    rows = ((dense != 0) | ~dense.signbit()).reshape(len(dense), -1).any(1).nonzero().T
    return torch.sparse_coo_tensor(
        rows, dense[rows[0]], dense.shape, is_coalesced=True, check_invariants=False
    )


def _doubles(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def _bytes(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([as_bytes(tensor) for tensor in tensors])
