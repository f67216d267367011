"""Random draws. Each takes one integer from PyTorch's CPU generator, as the key of our counter-based one.

So seeds, saved generator states and gradient checkpointing work as ever, and alike on every device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mesh.kernels.basic import draws
from mesh.kernels.pointwise import functions
from mesh.views.pytorch.exact.errors import not_covered
from mesh.views.pytorch.exact.formulas import apply
from mesh.views.pytorch.exact.launch import launch, materialized, unchecked
from mesh.views.pytorch.exact.table import IEEE, Integers, Way, covers, require

_CHANCES = 1 << 24
Generator: TypeAlias = torch.Generator | None


def next_key(generator: Generator = None) -> int:
    if generator is not None and generator.device.type != "cpu":
        raise not_covered("a GPU's generator", "Here a torch.Generator() of the CPU serves every device")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise not_covered("a random draw in a CUDA graph, which every replay would repeat")
    with unchecked():
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def _uniform(like: Tensor, generator: Generator) -> Tensor:
    out = torch.empty(like.shape, dtype=torch.float32, device=like.device)
    launch(draws.uniform, out, out.numel(), 0, key=next_key(generator))
    return out


def _bits(like: Tensor, generator: Generator) -> Tensor:
    """63 of them for each element."""
    high, middle, low = ((_uniform(like, generator) * _CHANCES).long() for _ in range(3))
    return high << 39 | middle << 15 | low >> 9


def _require_floats(x: Tensor) -> None:
    require(x.is_floating_point(), f"cannot draw fractions for {x.dtype}")


@covers("uniform_", Way.KERNEL)
def _fill_uniform(x: Tensor, low: float = 0, high: float = 1, generator: Generator = None) -> Tensor:
    _require_floats(x)
    require(low <= high, "uniform_ needs from <= to")
    return apply(functions.add_product, low, _uniform(x, generator), 1, high - low, out=x)


@covers("normal_", Way.KERNEL)
def _fill_normal(x: Tensor, mean: Any = 0, deviation: Any = 1, generator: Generator = None) -> Tensor:
    _require_floats(x)
    require(bool(torch.as_tensor(deviation >= 0).all()), "a standard deviation must not be negative")
    return apply(functions.box_muller, _uniform(x, generator), _uniform(x, generator), mean, deviation, out=x)


@covers("exponential_", Way.KERNEL)
def _fill_exponential(x: Tensor, rate: float = 1, generator: Generator = None) -> Tensor:
    _require_floats(x)
    require(rate > 0, "the rate must be positive")
    # Neither 0 nor 1, so that the result is finite and has a logarithm.
    chances = _uniform(x, generator).clamp_(min=0.5 / _CHANCES)
    return apply(functions.divide, apply(functions.log, chances), -rate, out=x)


@covers("bernoulli_", Way.KERNEL, Integers.OURS, IEEE)
def _fill_bernoulli(x: Tensor, chance: Any = 0.5, generator: Generator = None) -> Tensor:
    torch._assert_async(
        torch.as_tensor((chance >= 0) & (chance <= 1)).all(), "a chance must be between 0 and 1"
    )
    return x.copy_(_uniform(x, generator) < chance)


@covers("bernoulli", Way.KERNEL, Integers.OURS, IEEE)
def _bernoulli(x: Tensor, chance: Any = None, generator: Generator = None) -> Tensor:
    return _fill_bernoulli(x.new_empty(x.shape), x if chance is None else chance, generator)


@covers("random_", Way.KERNEL, Integers.OURS, IEEE)
def _fill_integers(x: Tensor, *bounds: int | None, generator: Generator = None) -> Tensor:
    if x.is_floating_point():
        most = round(2 / torch.finfo(x.dtype).eps)
    else:
        most = 1 if x.dtype is torch.bool else torch.iinfo(x.dtype).max
    low, end = (0, None, *bounds)[-2:] if len(bounds) != 1 else (0, *bounds)
    end = most + 1 if end is None else end
    assert low is not None
    require(low < end <= most + 1, f"cannot draw from {low} up to {end} for {x.dtype}")
    if end - low > 1 << 63:
        raise not_covered("random integers from a range wider than 2^63")
    bits = _bits(x, generator)
    return x.copy_((bits % (end - low) if end - low < 1 << 63 else bits) + low)


def _empty(size: Sequence[int], options: dict[str, Any], dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(size, dtype=options.get("dtype") or dtype, device=options.get("device") or "cpu")


def _cover_factories(name: str, fill: Callable[..., Tensor]) -> None:
    @covers(name, Way.KERNEL, Integers.OURS)
    def new(size: Sequence[int], generator: Generator = None, **options: Any) -> Tensor:
        return fill(_empty(size, options), generator=generator)

    @covers(f"{name}_like", Way.KERNEL, Integers.OURS)
    def like(x: Tensor, generator: Generator = None, **options: Any) -> Tensor:
        return fill(torch.empty_like(x, **options), generator=generator)


_cover_factories("rand", _fill_uniform)
_cover_factories("randn", _fill_normal)


@covers("normal", Way.KERNEL, Integers.OURS)
def _normal(
    mean: Any, deviation: Any = 1, size: Any = None, generator: Generator = None, **options: Any
) -> Tensor:
    tensors = [each for each in (mean, deviation) if isinstance(each, Tensor)]
    out = (
        torch.empty_like(torch.broadcast_tensors(*tensors)[0].contiguous())
        if tensors
        else _empty(size, options)
    )
    return _fill_normal(out, mean, deviation, generator)


@covers("randint", Way.KERNEL, Integers.OURS, IEEE)
def _randint(*args: Any, generator: Generator = None, **options: Any) -> Tensor:
    return _fill_integers(_empty(args[-1], options, torch.int64), *args[:-1], generator=generator)


@covers("randint_like", Way.KERNEL, Integers.OURS, IEEE)
def _randint_like(x: Tensor, *bounds: Any, generator: Generator = None, **options: Any) -> Tensor:
    return _fill_integers(torch.empty_like(x, **options), *map(int, bounds), generator=generator)


@covers("randperm", Way.KERNEL, Integers.OURS, IEEE)
def _randperm(count: int, generator: Generator = None, **options: Any) -> Tensor:
    out = _empty([count], options, torch.int64)
    return out.copy_(_bits(out, generator).argsort(stable=True))


@covers("multinomial", Way.KERNEL, floats=IEEE)
def _multinomial(weights: Tensor, count: int, replaces: bool = False, generator: Generator = None) -> Tensor:
    require(weights.dim() in (1, 2) and weights.numel(), "multinomial needs weights of 1 or 2 dimensions")
    require(count > 0 and (replaces or count <= weights.shape[-1]), f"cannot draw {count} of those weights")
    shares = weights.double() / weights.double().amax(-1, keepdim=True)
    torch._assert_async(
        ((shares >= 0) & (weights >= 0)).all(), "weights must be finite, not negative, and not all 0"
    )
    if not replaces and count > 1:
        # A race, in which each place's time is exponential at its own rate.
        times = _fill_exponential(torch.empty_like(weights, dtype=torch.float32), generator=generator)
        return (times.double() / shares.abs()).argsort(stable=True)[..., :count].contiguous()
    ends = (shares * float(1 << 52 - weights.shape[-1].bit_length())).long().cumsum(-1)
    points = _bits(weights.new_empty(*weights.shape[:-1], count), generator) % ends[..., -1:]
    return torch.searchsorted(ends.contiguous(), points, right=True)


def drop(x: Tensor, out: Tensor, rate: float, key: int, pitch: int | None = None) -> None:
    """Both are dense. With a `pitch`, their rows are the starts of rows of that length."""
    width = x.numel() if pitch is None else x.shape[-1]
    sizes, scale = (x.numel() // max(width, 1), width, pitch or width), 1 / (1 - rate) if rate < 1 else 0.0
    launch(draws.dropout, x, out, *sizes, 0, math.ceil(rate * _CHANCES), scale, key=key)


class _Dropout(torch.autograd.Function):  # type: ignore[misc]
    """It keeps no mask, since the key gives it again."""

    @staticmethod
    def forward(context: Any, x: Tensor, rate: float, key: int) -> Tensor:
        context.settings = rate, key
        with unchecked():
            drop(dense := materialized(x).contiguous(), out := torch.empty_like(dense), rate, key)
            return out if dense is x else torch.empty_like(x).copy_(out)

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor, None, None]:
        return dropped(g, *context.settings), None, None


def dropped(x: Tensor, rate: float, key: int) -> Tensor:
    if torch._C._are_functorch_transforms_active():
        raise not_covered("dropout under torch.func")
    return _Dropout.apply(x, rate, key)


@covers("dropout", Way.COMPOSITE, Integers.NATIVE, None)
def _dropout(x: Tensor, rate: float, trains: bool) -> Tensor:
    require(0 <= rate <= 1, "the rate of dropout must be between 0 and 1")
    if not (trains and rate):
        return x
    if x.dtype is not torch.float32:
        raise not_covered(f"aten.dropout for {x.dtype}", "Use float32, and no autocast")
    return dropped(x, rate, next_key())


@covers("dropout_", Way.COMPOSITE, Integers.NATIVE, None)
def _dropout_in_place(x: Tensor, rate: float, trains: bool) -> Tensor:
    return x if (out := _dropout(x, rate, trains)) is x else x.copy_(out)
