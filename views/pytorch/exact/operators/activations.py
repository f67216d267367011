"""Activations, the softmax, and their derivatives."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mesh.kernels.axes.exponentials import Softmax, softmax
from mesh.kernels.common.tilings import group_for_row
from mesh.kernels.core.manifest import Launch
from mesh.kernels.pointwise import functions, layers
from mesh.views.pytorch.exact.formulas import apply
from mesh.views.pytorch.exact.launch import launch
from mesh.views.pytorch.exact.layouts import dense
from mesh.views.pytorch.exact.operators.reductions import Terms, axes_of, sums
from mesh.views.pytorch.exact.table import Integers, Way, covers, require

_composed = partial(covers, way=Way.COMPOSED)

covers("relu", Way.FORMULA, Integers.NATIVE)(lambda x: (layers.relu, x))
covers("leaky_relu _prelu_kernel", Way.FORMULA)(lambda x, slope=0.01: (layers.leak, x, x, slope))
covers("leaky_relu_backward", Way.FORMULA)(lambda g, x, slope, _is_result: (layers.leak, g, x, slope))
covers("hardtanh", Way.FORMULA, Integers.NATIVE)(lambda x, low=-1, high=1: (functions.clamp, x, low, high))
covers("sigmoid", Way.FORMULA, Integers.OURS)(lambda x: (layers.sigmoid, x))
covers("sigmoid_backward", Way.FORMULA)(lambda g, y: (layers.sigmoid_backward, g, y))
covers("silu", Way.FORMULA)(lambda x: (layers.silu, x))
covers("silu_backward", Way.FORMULA)(lambda g, x: (layers.silu_backward, g, x))
# These only choose between values.
covers("threshold threshold_backward", Way.NATIVE, Integers.NATIVE)(lambda: NotImplemented)


def _is_tanh(approximate: str) -> bool:
    require(approximate in ("none", "tanh"), "approximate must be none or tanh")
    return approximate == "tanh"


@covers("gelu", Way.FORMULA)
def _gelu(x: Tensor, approximate: str = "none") -> Any:
    return layers.gelu_tanh if _is_tanh(approximate) else layers.gelu, x


@covers("gelu_backward", Way.FORMULA)
def _gelu_backward(g: Tensor, x: Tensor, approximate: str = "none") -> Any:
    return layers.gelu_tanh_backward if _is_tanh(approximate) else layers.gelu_backward, g, x


def _unless(condition: Tensor, x: Tensor) -> Tensor:
    return torch.where(condition, 0.0, x)


_composed("_prelu_kernel_backward")(lambda g, x, slope: (g.where(x > 0, g * slope), _unless(x > 0, g * x)))
_composed("hardtanh_backward")(lambda g, x, low, high: _unless((x <= low) | (x >= high), g))
_composed("hardsigmoid")(lambda x: (x + 3).clamp(0, 6) / 6)
_composed("hardsigmoid_backward")(lambda g, x: _unless(x.abs() >= 3, g / 6))
_composed("hardswish")(lambda x: x * (x + 3).clamp(0, 6) / 6)
_composed("hardswish_backward")(lambda g, x: _unless(x <= -3, g.where(x >= 3, g * (x / 3 + 0.5))))
_composed("hardshrink")(lambda x, bound=0.5: _unless(x.abs() <= bound, x))
_composed("hardshrink_backward softshrink_backward")(lambda g, x, bound: _unless(x.abs() <= bound, g))
_composed("log_sigmoid_forward")(
    lambda x: ((x.clamp(max=0) - (-x.abs()).exp().log1p()).contiguous(), x.new_empty(0))
)
_composed("log_sigmoid_backward")(lambda g, x, _buffer: g * (-x).sigmoid())


@covers("softshrink", Way.COMPOSED)
def _softshrink(x: Tensor, bound: float = 0.5) -> Tensor:
    require(bound >= 0, "softshrink's lambda must not be negative")
    return x - x.clamp(-bound, bound)


@covers("elu", Way.COMPOSED)
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@covers("elu_backward", Way.COMPOSED)
def _elu_backward(
    g: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return g * torch.where(x > 0, scale, slope * input_scale)


@covers("softplus", Way.COMPOSED)
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@covers("softplus_backward", Way.COMPOSED)
def _softplus_backward(g: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, g, g * (x * beta).sigmoid())


_composed("mish")(lambda x: x * _softplus(x).tanh())
_composed("celu")(lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha))


@covers("mish_backward", Way.COMPOSED)
def _mish_backward(g: Tensor, x: Tensor) -> Tensor:
    gate = _softplus(x).tanh()
    return g * (gate + x * x.sigmoid() * (1 - gate * gate))


@covers("logit", Way.COMPOSED, Integers.OURS)
def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x.float() if eps is None else x.clamp(eps, 1 - eps)
    return (x / (1 - x)).log()


@covers("logit_backward", Way.COMPOSED)
def _logit_backward(g: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    is_outside = (x < (eps or 0)) | (x > 1 - (eps or 0))
    return torch.where(is_outside, torch.nan if eps is None else 0.0, g / (x * (1 - x)))


@covers("glu", Way.COMPOSED)
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    require(x.dim() and x.shape[dim] % 2 == 0, "glu needs an axis of even length")
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@covers("glu_backward", Way.COMPOSED)
def _glu_backward(g: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = x.chunk(2, dim)
    gate = gate.sigmoid()
    return torch.cat([g * gate, g * value * (gate * (1 - gate))], dim)


def plan_softmax(kind: Softmax, x: Any, y: Any, scale: float = 1.0, first_seen: int | None = None) -> Launch:
    """Along the last axis. Each matrix's first row sees `first_seen` columns, and each next row one more."""
    width = x.shape[-1]
    period, seen = (1, width) if first_seen is None else (x.shape[-2], first_seen)
    return softmax(kind, x, y, x.size // width, width, scale, period, seen, tuning=group_for_row(width))


def _softmax(kind: Softmax, x: Tensor, dim: int) -> Tensor:
    axes_of(x, dim)
    rows = dense(torch.atleast_1d(x).movedim(dim, -1))
    launch(plan_softmax, kind, rows, out := torch.empty_like(rows))
    return dense(out.movedim(-1, dim)).view(x.shape)


covers("_softmax", Way.KERNEL)(lambda x, dim, _widens: _softmax(Softmax.PLAIN, x, dim))
covers("_log_softmax", Way.KERNEL)(lambda x, dim, _widens: _softmax(Softmax.LOG, x, dim))
# Only their forms with `out` come here.
_composed("softmax")(lambda x, dim, dtype=None: x.softmax(dim, dtype))
_composed("log_softmax")(lambda x, dim, dtype=None: x.log_softmax(dim, dtype))
covers("_safe_softmax", Way.KERNEL)(lambda x, dim, dtype=None: _softmax(Softmax.SAFE, x, dim))


@covers("_softmax_backward_data", Way.KERNEL)
def _softmax_backward(g: Tensor, p: Tensor, dim: int, _dtype: torch.dtype) -> Tensor:
    return apply(layers.softmax_backward, g, p, sums(p, axes_of(p, dim), Terms.PRODUCTS, g), 1)


@covers("_log_softmax_backward_data", Way.KERNEL)
def _log_softmax_backward(g: Tensor, y: Tensor, dim: int, _dtype: torch.dtype) -> Tensor:
    return apply(layers.log_softmax_backward, g, y, sums(g, axes_of(g, dim)))
