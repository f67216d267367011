"""What a loss function returns for a shard, and the loss of a module that computes its own."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mesh.errors import BadValue
from mesh.views.pytorch.compiling import uncompiled, unwrapped
from mesh.views.pytorch.nested import named_tensors
from mesh.views.pytorch.runtime import generators_kept

#: Takes a shard's batch. Returns its examples' mean loss, or (sum, count), or (sum, count, metrics).
Loss = Callable[[Any], Any]
IGNORED_LABEL = -100


@dataclass
class ShardLoss:
    total: torch.Tensor
    count: torch.Tensor | float
    metrics: Mapping[str, Any]
    #: Whether the function gave a mean and no count.
    is_mean: bool
    #: By how much a GradScaler has multiplied the total. The gradients keep that, and the loss does not.
    scale: torch.Tensor | float = 1.0

    @classmethod
    def of(cls, result: Any, examples: int) -> "ShardLoss":
        is_mean = not isinstance(result, tuple)
        parts = (result, examples) if is_mean else result
        total, count, metrics = (
            parts if len(parts) == 3 else (*parts, {}) if len(parts) == 2 else (None, None, None)
        )
        if not (
            _is_scalar(total)
            and (_is_scalar(count) or isinstance(count, Real))
            and isinstance(metrics, Mapping)
        ):
            raise BadValue(
                "the loss must return one number as a tensor, which is the examples' mean; or (sum, count), "
                "or (sum, count, a dict of sums)"
            )
        total = total.reshape(())
        return cls(total * examples if is_mean else total, count, metrics, is_mean)

    def backward(self, shrink: float = 1.0) -> tuple[float, float]:
        """Return the sum and the count. With a count of 0, the gradients may be NaN and must be dropped.

        They are those of the sum times `shrink`.
        """
        total = self.total.detach().float()
        both = (
            torch.stack([total, self.count.to(total).reshape(())])
            if isinstance(self.count, torch.Tensor)
            else total[None]
        )
        # On a GPU, the wait is only for the forward pass, while the backward pass is already queued.
        both, arrived = both.detach().to("cpu", non_blocking=True), None
        if total.is_cuda:
            arrived = torch.cuda.current_stream(total.device).record_event()
        if self.total.requires_grad:
            (self.total if shrink == 1 else self.total * shrink).backward()
        if arrived:
            arrived.synchronize()
        value, count = [*both.tolist(), self.count][:2]
        if not count >= 0:
            raise BadValue(f"the loss returned a count of {count}")
        if count and not torch.is_grad_enabled():
            raise BadValue("gradients cannot be computed under torch.no_grad")
        return value / float(self.scale) if count else 0.0, float(count)


@contextmanager
def noting_scale(scalers: Sequence[Any]) -> Iterator[list[torch.Tensor]]:
    """Gives the factor of each scaler that is used meanwhile."""
    factors: list[torch.Tensor] = []

    def scale(scaler: Any, outputs: Any) -> Any:
        scaled = type(scaler).scale(scaler, outputs)
        factors.append(scaler._scale)
        return scaled

    for scaler in scalers:
        scaler.scale = partial(scale, scaler)
    try:
        yield factors
    finally:
        for scaler in scalers:
            del scaler.scale


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


class CrossEntropies(TorchFunctionMode):  # type: ignore[misc]
    """Notes the arguments of each cross-entropy that takes a mean."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[dict[str, Any]] = []

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.cross_entropy, functional.nll_loss):
            bound = inspect.signature(function).bind(*args, **kwargs or {})
            bound.apply_defaults()
            if bound.arguments["reduction"] == "mean" and not bound.arguments["target"].is_floating_point():
                self.calls.append(bound.arguments)
        return function(*args, **kwargs or {})


class _Counting(NamedTuple):
    #: The labels at each row's start that the model leaves out.
    shift: int
    ignored: int


class ModelLoss:
    """See `model_loss`."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        base = unwrapped(model)
        self._base = base.get_base_model() if hasattr(base, "get_base_model") else base
        self._takes_labels = "labels" in inspect.signature(self._base.forward).parameters
        self._countings: list[_Counting | None] = []

    def __call__(self, batch: Any) -> Any:
        return self.with_outputs(batch)[0]

    def with_outputs(self, batch: Any) -> tuple[Any, Any]:
        if not isinstance(batch, Mapping | list | tuple):
            raise BadValue(
                "a model that returns its own loss needs each batch as a dict, or as inputs and labels"
            )
        if isinstance(batch, Mapping) and self._takes_labels and "labels" not in batch and "label" in batch:
            batch = {"labels" if key == "label" else key: value for key, value in batch.items()}
        labels: Any = batch.get("labels") if isinstance(batch, Mapping) else batch[-1]
        has_classes = isinstance(labels, torch.Tensor) and not labels.is_floating_point()
        if has_classes and not self._countings:
            self._countings.append(self._observe(batch, labels))
        mean = _loss_in(outputs := self._run(batch, labels))
        if not (has_classes and (counting := self._countings[0])):
            return mean, outputs
        count = (labels[..., counting.shift :] != counting.ignored).sum()
        return (mean.float() * count, count), outputs

    def guesses(self, outputs: Any, labels: Any) -> tuple[torch.Tensor | None, Any]:
        """The logits and the labels that they are for, if the model has both."""
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
        counting = self._countings[0] if self._countings else None
        if not (counting and isinstance(logits, torch.Tensor) and logits.shape[:-1] == labels.shape):
            return None, None
        return (logits[..., :-1, :], labels[..., 1:]) if counting.shift else (logits, labels)

    def _run(self, batch: Any, labels: Any) -> Any:
        if isinstance(batch, Mapping):
            return self._model(**{**batch, **({"labels": labels} if "labels" in batch else {})})
        *inputs, _ = batch
        if isinstance(inputs[0], Mapping):
            return self._model(**inputs[0], labels=labels)
        return self._model(*inputs, labels=labels) if self._takes_labels else self._model(*inputs, labels)

    def _observe(self, batch: Any, labels: torch.Tensor) -> _Counting | None:
        """See how many labels the cross-entropy gets. Without padding, every batch gives one answer."""
        if isinstance(batch, Mapping) and isinstance(mask := batch.get("attention_mask"), torch.Tensor):
            batch = {**batch, "attention_mask": torch.ones_like(mask)}
        with (
            generators_kept(),
            evaluating(self._model),
            torch.no_grad(),
            uncompiled(),
            CrossEntropies() as seen,
        ):
            self._run(batch, torch.ones_like(labels))
        if len(seen.calls) != 1 or seen.calls[0]["weight"] is not None:
            return None
        ignored = seen.calls[0]["ignore_index"]
        count = int((seen.calls[0]["target"] != ignored).sum())
        return next((_Counting(s, ignored) for s in (0, 1) if labels[..., s:].numel() == count), None)


def model_loss(model: torch.nn.Module) -> Loss:
    """A loss for `step.backward`, for a module that returns its own, as Hugging Face's do.

    It counts the labels as the module's cross-entropy does, so that padding weighs nothing.
    """
    return ModelLoss(model)


def _loss_in(outputs: Any) -> torch.Tensor:
    if isinstance(outputs, Mapping):
        found = [outputs["loss"]] if "loss" in outputs else []
    else:
        found = [tensor for _, tensor in named_tensors(outputs) if not tensor.dim()]
    if len(found) != 1 or not _is_scalar(found[0]):
        raise BadValue("the model returned no loss, or several; does the batch have `labels`?")
    return found[0]
