"""Arithmetic and elementary functions."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mesh.kernels.pointwise import functions, layers
from mesh.views.pytorch.exact.errors import not_covered
from mesh.views.pytorch.exact.formulas import apply
from mesh.views.pytorch.exact.table import IEEE, Integers, Way, covers, require

#: A formula and its operands, a result, or NotImplemented.
Call = Any


def _unary(names: str) -> None:
    for name in names.split():
        covers(name, Way.FORMULA, Integers.OURS)(partial(lambda *call: call, getattr(functions, name)))


_unary("sqrt rsqrt exp expm1 log log1p tanh sinh cosh erf erfc erfinv")
covers("sin", Way.FORMULA, Integers.OURS)(lambda x: (functions.sine, x, 0))
covers("cos", Way.FORMULA, Integers.OURS)(lambda x: (functions.sine, x, 1))
covers("atan", Way.FORMULA, Integers.OURS)(lambda x: (functions.atan2, x, 1))
covers("atan2", Way.FORMULA, Integers.OURS)(lambda y, x: (functions.atan2, y, x))
covers("log2", Way.FORMULA, Integers.OURS)(lambda x: (functions.logarithm, x, 2))
covers("log10", Way.FORMULA, Integers.OURS)(lambda x: (functions.logarithm, x, 10))
covers("exp2", Way.FORMULA, Integers.OURS)(lambda x: (functions.power, 2, x))
covers("reciprocal", Way.FORMULA, Integers.OURS)(lambda x: (functions.divide, 1, x))
covers("lerp", Way.FORMULA)(lambda *operands: (functions.lerp, *operands))
covers("fmod", Way.FORMULA, Integers.NATIVE)(lambda a, b: (functions.fmod, a, b))
covers("addcmul", Way.FORMULA, Integers.NATIVE)(lambda *abc, value=1: (functions.add_product, *abc, value))
covers("addcdiv", Way.FORMULA)(lambda *abc, value=1: (functions.add_quotient, *abc, value))
covers("tanh_backward", Way.FORMULA)(lambda g, y: (layers.tanh_backward, g, y))


def _is_single(*operands: Any) -> bool:
    """Whether they promote to float32, given that the table lets only it and float64 through."""
    kinds = [each for each in operands if isinstance(each, Tensor) and each.is_floating_point()]
    if not kinds:
        return bool(torch.get_default_dtype() is torch.float32)
    return all(each.dtype is torch.float32 for each in [each for each in kinds if each.dim()] or kinds)


@covers("add", Way.FORMULA, Integers.NATIVE, IEEE)
def _add(a: Any, b: Any, alpha: Any = 1) -> Call:
    """With a factor, some devices would fuse it."""
    if alpha in (1, -1):
        return NotImplemented
    is_float = any(isinstance(x, float) or (isinstance(x, Tensor) and x.is_floating_point()) for x in (a, b))
    require(is_float, "for integers, alpha must be an integer")
    return (functions.add_product, a, b, 1, alpha) if _is_single(a, b) else a + b * alpha


covers("sub", Way.FORMULA, Integers.NATIVE, IEEE)(lambda a, b, alpha=1: _add(a, b, -alpha))
covers("rsub", Way.FORMULA, Integers.NATIVE, IEEE)(lambda a, b, alpha=1: _add(b, a, -alpha))


@covers("div", Way.FORMULA, Integers.OURS, IEEE)
def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Call:
    """A GPU would multiply by the reciprocal of a number."""
    if rounding_mode:
        require(rounding_mode in ("trunc", "floor"), f"rounding_mode cannot be {rounding_mode!r}")
        if not torch.result_type(a, b).is_floating_point:
            return NotImplemented
        return _quotient(a, b).trunc() if rounding_mode == "trunc" else _floor_divide(a, b)
    return (functions.divide, a, b) if _is_single(a, b) else _quotient(a, b)


def _quotient(a: Any, b: Any) -> Tensor:
    if _is_single(a, b):
        return apply(functions.divide, a, b)
    device = next((x.device for x in (a, b) if isinstance(x, Tensor) and not x.is_cpu), "cpu")
    return torch.div(*(torch.as_tensor(x, dtype=torch.float64, device=device) for x in (a, b)))


def _wraps(rest: Tensor, b: Any) -> Tensor:
    return (rest != 0) & ((rest < 0) != (b < 0))


@covers("floor_divide", Way.KERNEL, Integers.NATIVE)
def _floor_divide(a: Any, b: Any) -> Tensor:
    """As Python's, which agrees with the remainder."""
    if not _is_single(a, b):
        raise not_covered("floor division for torch.float64")
    rest, plain = apply(functions.fmod, a, b), _quotient(a, b)
    whole = (_quotient(a - rest, b) - _wraps(rest, b).float()).round()
    return torch.where(torch.as_tensor(b == 0), plain, torch.where(whole == 0, whole.copysign(plain), whole))


@covers("remainder", Way.KERNEL, Integers.NATIVE)
def _remainder(a: Any, b: Any) -> Tensor:
    rest = apply(functions.fmod, a, b)
    return torch.where(_wraps(rest, b), rest + b, rest)


@covers("round", Way.KERNEL, Integers.NATIVE, IEEE)
def _round(x: Tensor, decimals: int = 0) -> Any:
    if not decimals:
        return NotImplemented
    scale = float(10 ** abs(decimals))
    return _quotient((x * scale).round(), scale) if decimals > 0 else _quotient(x, scale).round() * scale


@covers("clamp", Way.FORMULA, Integers.NATIVE)
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Call:
    """Devices differ in which of two zeros they keep."""
    require(low is not None or high is not None, "clamp needs min or max")
    return functions.clamp, x, -math.inf if low is None else low, math.inf if high is None else high


covers("maximum clamp_min", Way.FORMULA, Integers.NATIVE)(lambda x, low: _clamp(x, low, None))
covers("minimum clamp_max", Way.FORMULA, Integers.NATIVE)(lambda x, high: _clamp(x, None, high))


@covers("pow", Way.FORMULA, Integers.NATIVE)
def _power(x: Any, y: Any) -> Call:
    if isinstance(y, Tensor):
        return functions.power, x, y
    if y in (2, 3):
        return functions.add_product, -0.0, x, x, x if y == 3 else 1
    shortcuts = {0.5: (functions.sqrt, x), -0.5: (functions.rsqrt, x), -1: (functions.divide, 1, x)}
    return x.to(torch.float32, copy=True) if y == 1 else shortcuts.get(y, (functions.power, x, y))


def _cathetus(x: Tensor) -> Tensor:
    return ((1 - x) * (1 + x)).sqrt()


_composed = partial(covers, way=Way.COMPOSED, integers=Integers.OURS)
_composed("tan")(lambda x: x.sin() / x.cos())
_composed("asin")(lambda x: x.atan2(_cathetus(x.float())))
_composed("acos")(lambda x: _cathetus(x.float()).atan2(x))
_composed("atanh")(lambda x: 0.5 * (x.log1p() - (-x.float()).log1p()))
_composed("deg2rad")(lambda x: x * (math.pi / 180))
_composed("rad2deg")(lambda x: x * (180 / math.pi))
covers("allclose", Way.COMPOSED, Integers.NATIVE, IEEE)(lambda *args: bool(torch.isclose(*args).all()))
covers("fmax", Way.COMPOSED, Integers.NATIVE)(lambda a, b: torch.where((a >= b) | b.isnan(), a, b))
covers("fmin", Way.COMPOSED, Integers.NATIVE)(lambda a, b: torch.where((a <= b) | b.isnan(), a, b))


@covers("xlogy", Way.COMPOSED, Integers.OURS)
def _xlogy(x: Any, y: Any) -> Tensor:
    y = y if isinstance(y, Tensor) else torch.full((), y, dtype=torch.float32, device=x.device)
    return torch.where((x == 0) & ~y.isnan(), 0.0, x * y.log())


@covers("logaddexp", Way.COMPOSED)
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return a.maximum(b) + torch.where(a == b, 0.0, -(a - b).abs()).exp().log1p()
