"""Losses. Cross-entropy is a log-softmax and `nll_loss`, and PyTorch makes many others of plain operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mesh.views.pytorch.exact.table import Way, covers, require

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _unreduced(g: Tensor, slopes: Tensor, reduction: int) -> Tensor:
    return slopes * (g / slopes.numel() if reduction == _MEAN else g)


def _cover(name: str, loss: Callable[..., Tensor], slope: Callable[..., Tensor]) -> None:
    """Both functions take the input, the target and any further arguments."""

    def forward(x: Tensor, y: Tensor, reduction: int = _MEAN, *rest: Any) -> Tensor:
        return _reduced(loss(x, y, *rest), reduction)

    def backward(g: Tensor, x: Tensor, y: Tensor, reduction: int, *rest: Any) -> Tensor:
        return _unreduced(g, slope(x, y, *rest), reduction)

    covers(name, Way.COMPOSED)(forward)
    covers(f"{name}_backward", Way.COMPOSED)(backward)


def _huber(x: Tensor, y: Tensor, delta: float = 1.0) -> Tensor:
    require(delta > 0, "delta must be positive")
    gap = (x - y).abs()
    return torch.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


def _smooth_l1(x: Tensor, y: Tensor, beta: float = 1.0) -> Tensor:
    return _huber(x, y, beta) / beta if beta else (x - y).abs()


_cover("mse_loss", lambda x, y: (x - y) ** 2, lambda x, y: 2 * (x - y))
_cover("huber_loss", _huber, lambda x, y, delta: (x - y).clamp(-delta, delta))
_cover(
    "smooth_l1_loss", _smooth_l1, lambda x, y, beta: ((x - y) / beta).clamp(-1, 1) if beta else (x - y).sign()
)
_cover("soft_margin_loss", lambda x, y: -functional.logsigmoid(x * y), lambda x, y: -y * (-x * y).sigmoid())


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight


@covers("binary_cross_entropy", Way.COMPOSED)
def _binary(p: Tensor, y: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    torch._assert_async(((p >= 0) & (p <= 1)).all(), "all elements of input should be between 0 and 1")
    torch._assert_async(((y >= 0) & (y <= 1)).all(), "all elements of target should be between 0 and 1")
    losses = (y - 1) * (-p).log1p().clamp(min=-100) - y * p.log().clamp(min=-100)
    return _reduced(_weighted(losses, weight), reduction)


@covers("binary_cross_entropy_backward", Way.COMPOSED)
def _binary_backward(
    g: Tensor, p: Tensor, y: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    return _unreduced(g, _weighted((p - y) / (p * (1 - p)).clamp(min=1e-12), weight), reduction)


@covers("binary_cross_entropy_with_logits", Way.COMPOSED)
def _binary_with_logits(
    x: Tensor, y: Tensor, weight: Tensor | None = None, positive: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    logs = _weighted(functional.logsigmoid(x), None if positive is None else (positive - 1) * y + 1)
    return _reduced(_weighted((1 - y) * x - logs, weight), reduction)


def _labels(x: Tensor, y: Tensor, weight: Tensor | None, ignored: int) -> tuple[int, Tensor, Tensor, Tensor]:
    """The classes' axis; and with that axis added, each label, whether it counts, and its weight."""
    axis = min(x.dim() - 1, 1)
    y = y.reshape(()) if x.dim() == 1 and y.numel() == 1 else y
    require(y.dtype in (torch.int64, torch.uint8), f"expected labels of torch.int64, not {y.dtype}")
    fits = y.shape == x.shape[:axis] + x.shape[axis + 1 :]
    require(fits, f"labels of shape {list(y.shape)} do not fit an input of {list(x.shape)}")
    require(weight is None or weight.shape == (x.shape[axis],), f"weight must have {x.shape[axis]} elements")
    y = y.long().unsqueeze(axis)
    counts = y != ignored
    labels = y * counts
    return axis, labels, counts, counts.float() if weight is None else weight[labels].where(counts, 0.0)


@covers("nll_loss_forward nll_loss2d_forward", Way.COMPOSED)
def _nll(x: Tensor, y: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    axis, labels, counts, weights = _labels(x, y, weight, ignored)
    losses, total = (-x.gather(axis, labels) * weights).where(counts, 0.0).squeeze(axis), weights.sum()
    return (
        losses if reduction == _NONE else losses.sum() / total if reduction == _MEAN else losses.sum(),
        total,
    )


@covers("nll_loss_backward nll_loss2d_backward", Way.COMPOSED)
def _nll_backward(
    g: Tensor, x: Tensor, y: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    axis, labels, counts, weights = _labels(x, y, weight, ignored)
    g = g / total if reduction == _MEAN else g.unsqueeze(axis) if g.dim() else g
    return x.new_zeros(x.shape).scatter_add_(axis, labels, (-g * weights).where(counts, 0.0))
