"""Try a loss before training on it: a shard must repeat, write only what can be kept, and add up."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from mesh.errors import BadValue, MeshError
from mesh.kernels.core.backend import Array
from mesh.views.pytorch.compiling import uncompiled
from mesh.views.pytorch.exact.launch import unchecked
from mesh.views.pytorch.feed import Feed
from mesh.views.pytorch.losses import CrossEntropies, Loss, ShardLoss
from mesh.views.pytorch.nested import checksum, have_equal_bits, map_leaves, named_tensors
from mesh.views.pytorch.runtime import Runtime
from mesh.views.pytorch.tensors import Buffers, Modules, attributes

_log = logging.getLogger("mesh")
_GROUPS, _MOST_EXAMPLES = 4, 8
_NORM_STATISTICS = "running_mean", "running_var", "num_batches_tracked"
_DRAWS = {torch.randn, torch.randn_like, torch.normal}
# By how much a whole may differ from its parts, for a loss and for gradients. Errors of weighting are larger.
_TOLERANCES = {"float32": (1e-4, 2e-3), "tf32": (2e-3, 2e-2), "half": (2e-2, 0.12)}


class _Result(NamedTuple):
    total: float
    weight: float
    gradients: list[torch.Tensor | None]
    buffers: list[torch.Tensor]
    examples: int
    is_mean: bool


class _Still(CrossEntropies):
    """Holds noise and shuffles still, and notes how precise the arithmetic is."""

    precision = "float32"

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, _types, args, kwargs)
        if isinstance(result, torch.Tensor):
            if result.is_floating_point() and result.itemsize < 4:
                self.precision = "half"
            elif result.is_cuda and self.precision == "float32":
                self.precision = "tf32"
            if function in _DRAWS:
                result.detach().fill_(0.5)
            elif function is torch.randperm:
                result = result.sort().values
            elif function is torch.randint:
                result.fill_(args[0] if len(args) > 2 else 0)
        return result


class Trial:
    """It leaves the weights and the buffers as it found them, and the parameters' gradients cleared."""

    def __init__(
        self,
        loss: Loss,
        modules: Modules,
        parameters: Mapping[str, nn.Parameter],
        buffers: Mapping[str, tuple[nn.Module, str]],
        feed: Feed,
        runtime: Runtime,
        skip: str,
    ) -> None:
        """`loss` takes batches on the host. `skip` tells the user how to do without the check of the sum."""
        self._loss, self._modules, self._parameters, self._homes = loss, modules, parameters, buffers
        self._feed, self._runtime, self._skip, self._buffers = feed, runtime, skip, Buffers(buffers)
        self._weights = {name: checksum(parameter) for name, parameter in parameters.items()}
        self._fresh = [
            (held, dict(held)) for module in modules.values() for held in (vars(module), module._buffers)
        ]
        self._attributes = attributes(modules, buffers)
        #: The ids of all tensors that the loss gives a gradient, and the names of the buffers that it writes.
        self.leaves: set[int] = set()
        self.moved: set[str] = set()

    def require_repeatable(self, step: int, with_attributes: bool) -> None:
        first, after_one = self._run_first_shard(step), attributes(self._modules, self._homes)
        second, after_two = self._run_first_shard(step), attributes(self._modules, self._homes)
        if with_attributes and (odd := _first_change(after_one, after_two)):
            raise BadValue(
                f"{odd} changes with each forward pass, but is not part of the state, so peers and resumed "
                "runs would disagree on it. Make it a buffer; or if it has no effect on training, "
                f"{self._skip}"
            )
        if first != second:
            raise BadValue(
                "the same step gives other gradients the second time. The model or the data set keeps state "
                "outside parameters and buffers, or draws from a generator of its own"
            )
        if odd := _first_change(self._attributes, after_one):
            # It may be a cache. If so, it does not matter which batch filled it.
            for held, fresh in self._fresh:
                for name in [name for name in held if name not in fresh]:
                    if isinstance(held[name], torch.Tensor | int | float):
                        del held[name]
                held.update({name: value for name, value in fresh.items() if name != "training"})
            self._run(*self._other_batch(step))
            if self._run_first_shard(step) != first:
                raise BadValue(
                    f"{odd} is set by the first batch that a process sees, but is not part of the state. "
                    "Set it before training"
                )

    def require_additive(self, step: int) -> None:
        """Compare a few examples as one batch with the same examples as two uneven parts."""
        groups = self._groups(step) if self._feed.schedule.shards > 1 else []
        norms = (
            module for module in self._modules.values() if isinstance(module, nn.modules.batchnorm._BatchNorm)
        )
        try:
            with uncompiled():
                if self._feed.source is None and self._feed.schedule.shards > 1:
                    with CrossEntropies() as seen:
                        _require_plain_mean(self._run(*self._feed.take(step, 0)), seen, allows_padding=False)
                if groups and self._homes:
                    self._check_buffers(groups[0])
                if groups and any(norm.running_mean is None for norm in norms):
                    obstacle = "a batch norm has no running statistics"
                else:
                    obstacle = "" if all(map(self._check_sum, groups)) else "it is random"
        except MeshError:
            raise
        except Exception as error:
            obstacle = f"on a few examples it fails with {type(error).__name__}: {str(error)[:200]}"
        if obstacle:
            _log.warning("it could not be checked that the loss adds up over shards: %s", obstacle)

    def _run_first_shard(self, step: int) -> list[int | None]:
        """Return the gradients' checksums."""
        result = self._run(*self._feed.take(step, 0))
        for name, parameter in self._parameters.items():
            if name not in self._homes and checksum(parameter) != self._weights[name]:
                raise BadValue(
                    f"the forward pass writes to the parameter {name}, and each shard would write its own. "
                    "Set it before training"
                )
        pairs = zip(self._homes, result.buffers, self._buffers.values, strict=True)
        self.moved.update(name for name, *pair in pairs if not have_equal_bits(*pair))
        return [None if gradient is None else int(checksum(gradient)) for gradient in result.gradients]

    def _other_batch(self, step: int) -> tuple[Any, int]:
        if (source := self._feed.source) is None:
            return self._feed.take(step + 1, 0)
        indices = self._feed.indices(self._feed.cursor(step, 0))
        return self._feed.fetch((indices + 1) % source.count, 1), len(indices)

    def _groups(self, step: int) -> list[Array]:
        if self._feed.source is None:
            return []
        schedule = self._feed.schedule
        indices = self._feed.indices(schedule.at(step))
        size = max(2, min(schedule.rows, _MOST_EXAMPLES))
        groups = [indices[start : start + size] for start in range(0, size * _GROUPS, size)]
        return [group for group in groups if len(group) > 1]

    def _check_buffers(self, indices: Array) -> None:
        """A buffer is kept as the mean of the shards' values, which must be what one batch would give."""
        whole = self._run(self._feed.fetch(indices, 1), len(indices))
        moved = [
            (place, name)
            for place, (name, (owner, own_name)) in enumerate(self._homes.items())
            if not have_equal_bits(whole.buffers[place], self._buffers.values[place])
            and not (own_name in _NORM_STATISTICS and hasattr(owner, "running_var"))
        ]
        if not moved:
            return
        # Even halves, because a batch norm elsewhere may need two examples.
        batch, cut = self._feed.fetch(indices, 1), len(indices) // 2
        parts = self._sliced(batch, len(indices), cut) or self._fetched(indices, cut)
        for place, name in moved:
            before = self._buffers.values[place].double().nan_to_num(0, 0, 0)
            change = whole.buffers[place].double() - before
            mean = sum((p.buffers[place].double() - before) * p.examples for p in parts) / len(indices)
            with unchecked():
                error, size, start = (
                    float(x.nan_to_num(0, 0, 0).norm()) for x in (change - mean, change, before)
                )
            if error > 0.02 * size + 1e-5 * start:
                raise BadValue(
                    f"the forward pass writes to {name}, and the mean of what shards write is not what one "
                    f"batch would. Use shards = 1; or to take that mean, {self._skip}"
                )

    def _check_sum(self, indices: Array) -> bool:
        """Return False if randomness hides the answer."""
        with self._held_still() as still:
            return self._compare(indices, still)

    def _compare(self, indices: Array, still: _Still) -> bool:
        count, cut = len(indices), max(1, len(indices) // 3)
        whole = self._run(self._feed.fetch(indices, 1), count, 1)
        _require_plain_mean(whole, still, allows_padding=True)
        tolerances = _TOLERANCES[still.precision]
        if not (fault := _difference(whole, self._fetched(indices, cut), tolerances)):
            return True
        # The collate function may be what differs, as when it pads or mixes. It is meant to see one shard.
        parts = self._sliced(self._feed.fetch(indices, 1), count, cut)
        if parts and not (fault := _difference(whole, parts, tolerances)):
            return True
        again = self._run(self._feed.fetch(indices, 1 if parts else 2), count, 2)
        if _difference(whole, [again], tolerances):
            return False
        raise BadValue(
            f"the loss does not add up over shards: for {count} examples as one batch and in two parts, "
            f"{fault}. If it is a sum, or a mean over tokens or weights, return (sum, count). If it compares "
            f"examples with each other, use shards = 1; or to have each shard on its own, {self._skip}"
        )

    def _fetched(self, indices: Array, cut: int) -> list[_Result]:
        return [self._run(self._feed.fetch(part, 1), len(part), 1) for part in (indices[:cut], indices[cut:])]

    def _sliced(self, batch: Any, count: int, cut: int) -> list[_Result]:
        """Empty unless every tensor has the examples along its first axis."""
        if {len(tensor) for _, tensor in named_tensors(batch) if tensor.dim()} != {count}:
            return []

        def part(rows: slice) -> Any:
            return map_leaves(
                batch, lambda x: x[rows].clone() if isinstance(x, torch.Tensor) and x.dim() else x
            )

        return [self._run(part(slice(cut)), cut, 1), self._run(part(slice(cut, None)), count - cut, 1)]

    @contextmanager
    def _held_still(self) -> Iterator[_Still]:
        with ExitStack() as stack:
            for module in self._modules.values():
                stack.callback(setattr, module, "training", module.training)
                # cuDNN has no backward pass for a recurrent layer outside training.
                if isinstance(module, nn.RNNBase):
                    stack.callback(setattr, module, "dropout", module.dropout)
                    module.dropout = 0.0
                elif _may_be_random(module):
                    module.training = False
            yield stack.enter_context(_Still())

    def _run(self, batch: Any, examples: int, key: int | None = None) -> _Result:
        if key is not None:
            self._runtime.seed(key)
        try:
            loss = ShardLoss.of(self._loss(batch), examples)
            self.leaves |= _leaves(loss.total)
            total, count = loss.backward()
            gradients = [
                p.grad.to_dense() if count and p.grad is not None else None for p in self._parameters.values()
            ]
            buffers = [tensor.detach().clone() for tensor in self._buffers.now()]
            return _Result(total, count, gradients, buffers, examples, loss.is_mean)
        finally:
            self._buffers.restore()
            for parameter in self._parameters.values():
                parameter.grad = None


def _first_change(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    return next((name for name, value in after.items() if before.get(name) != value), "")


def _require_plain_mean(result: _Result, seen: CrossEntropies, allows_padding: bool) -> None:
    """A few examples may lack the rare class that would show the fault in numbers."""
    for call in seen.calls if result.is_mean else ():
        if call["weight"] is not None:
            raise BadValue(
                "the loss is a mean with class weights, which divides by the sum of the weights, and so does "
                'not add up over shards. Return (sum, count): reduction="sum", and weight[labels].sum()'
            )
        if not allows_padding and (call["target"] == call["ignore_index"]).any():
            raise BadValue("the loss is a mean over the labels that are not padding; return (sum, count)")


def _may_be_random(module: nn.Module) -> bool:
    """Other modules stay in training, since some compute their loss only there."""
    if getattr(module, "gradient_checkpointing", False):
        return False
    is_leaf = next(module.children(), None) is None
    return is_leaf or any("drop" in name or "mask" in name for name in (*vars(module), *module._modules))


def _difference(whole: _Result, parts: Sequence[_Result], tolerances: tuple[float, float]) -> str:
    """In words; empty if they agree, or if something is not finite and so tells nothing."""
    weight = sum(part.weight for part in parts)
    if not (whole.weight and weight):
        return "only one has any weight" if whole.weight or weight else ""
    one, other = whole.total / whole.weight, sum(part.total for part in parts) / weight
    if abs(one - other) > tolerances[0] * (sum(abs(part.total) for part in parts) / weight + 1e-3):
        return f"it is {one:.5g} and {other:.5g}"
    error = size = 0.0
    for place, gradient in enumerate(whole.gradients):
        terms = [g.float() / weight for part in parts if (g := part.gradients[place]) is not None]
        if terms or gradient is not None:
            ours = 0.0 if gradient is None else gradient.float() / whole.weight
            error += float(torch.linalg.vector_norm(ours - sum(terms))) ** 2
            size += sum(float(term.norm()) for term in terms) ** 2
    if error > tolerances[1] ** 2 * size + 1e-12:
        return f"its gradients differ by {(error / max(size, error)) ** 0.5:.0%}"
    return ""


def _leaves(total: torch.Tensor) -> set[int]:
    seen, todo = set(), [total.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
