"""Attention: in float32 a block of queries at a time, and in fixed16 by its own kernels.

Either way, the backward pass computes the weights again.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mesh.kernels.axes.exponentials import Softmax
from mesh.kernels.common.counter import derive_key
from mesh.kernels.fixed16.attention import Attending
from mesh.kernels.fixed16.tokens import pitch_for
from mesh.kernels.pointwise import functions, layers
from mesh.views.pytorch.exact.fixed16 import Sweeps
from mesh.views.pytorch.exact.formulas import apply
from mesh.views.pytorch.exact.launch import launch, materialized, unchecked
from mesh.views.pytorch.exact.operators.activations import plan_softmax
from mesh.views.pytorch.exact.operators.products import float32_product
from mesh.views.pytorch.exact.operators.random import drop, dropped, next_key
from mesh.views.pytorch.exact.operators.reductions import Terms, sums
from mesh.views.pytorch.exact.precision import is_fixed16
from mesh.views.pytorch.exact.table import Way, covers, require

#: The gradients of keys and values are sums over blocks of this many queries, so it is part of the numerics.
BLOCK = 128


class _Options(NamedTuple):
    scale: float
    is_causal: bool
    rate: float
    key: int
    #: That of fixed16's tokens, or 0 for float32.
    pitch: int


class _Block(NamedTuple):
    queries: slice
    #: Those that any of its queries sees. The others would only add zeros.
    keys: slice
    weights: Tensor
    key: int


def _blocks(q: Tensor, k: Tensor, mask: Tensor | None, options: _Options) -> Iterator[_Block]:
    for first in range(0, q.shape[2], BLOCK):
        queries = slice(first, min(first + BLOCK, q.shape[2]))
        keys, scale = slice(queries.stop if options.is_causal else None), options.scale
        scores = float32_product(q[:, :, queries], k[:, :, keys].mT)
        if mask is not None:
            apply(functions.add_product, mask[:, :, queries, keys], scores, 1, scale, out=scores)
            scale = 1.0
        launch(plan_softmax, Softmax.SAFE, scores, scores, scale, first + 1 if options.is_causal else None)
        yield _Block(queries, keys, scores, derive_key(options.key, first))


def _like(x: Tensor, width: int) -> Tensor:
    """Laid out as x is, if a product can write that."""
    out = torch.empty_like(x) if x.shape[3] == width and 0 not in x.stride() else None
    return out if out is not None and out.stride(3) == 1 else x.new_empty(*x.shape[:3], width)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """Tensors are (examples, heads, tokens, width). A mask is added to the scores, and has four axes."""

    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: _Options
    ) -> Tensor:
        context.save_for_backward(q, k, v, mask)
        context.options = options
        with unchecked():
            out, mask = _like(q, v.shape[3]), _expanded(mask, q, k)
            for queries, keys, weights, key in _blocks(q, k, mask, options):
                if options.rate:
                    drop(weights, weights, options.rate, key, k.shape[2])
                float32_product(weights, v[:, :, keys], out=out[:, :, queries])
        return out

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, mask), options = context.saved_tensors, context.options
        if torch.is_grad_enabled():
            return *_differentiable_backward(g, [q, k, v, mask], options), None
        with unchecked():
            g = materialized(g)
            dq, dk, dv = _like(q, q.shape[3]), torch.zeros_like(k), torch.zeros_like(v)
            dmask = torch.zeros_like(mask) if context.needs_input_grad[3] else None
            for queries, keys, weights, key in _blocks(q, k, _expanded(mask, q, k), options):
                kept, change = weights, float32_product(g[:, :, queries], v[:, :, keys].mT)
                if options.rate:
                    drop(weights, kept := torch.empty_like(weights), options.rate, key, k.shape[2])
                    drop(change, change, options.rate, key, k.shape[2])
                dv[:, :, keys].add_(float32_product(kept.mT, g[:, :, queries]))
                dot = sums(weights, (3,), Terms.PRODUCTS, change)
                if dmask is not None:
                    _add_to_mask(
                        dmask, queries, keys, apply(layers.softmax_backward, change, weights, dot, 1)
                    )
                apply(layers.softmax_backward, change, weights, dot, options.scale, out=change)
                float32_product(change, k[:, :, keys], out=dq[:, :, queries])
                dk[:, :, keys].add_(float32_product(change.mT, q[:, :, queries]))
        return dq, dk, dv, dmask, None


class _Fixed16Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: _Options
    ) -> Tensor:
        with unchecked():
            statistics = _sweeps(q, k, v, mask, options).forward(out := _like(q, v.shape[3]))
        context.save_for_backward(out, statistics, q, k, v, mask)
        context.options = options
        return out

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (out, statistics, q, k, v, mask), options = context.saved_tensors, context.options
        if torch.is_grad_enabled():
            return *_differentiable_backward(g, [q, k, v, mask], options), None
        with unchecked():
            wanted = zip((q, k, v), context.needs_input_grad, strict=False)
            gradients = [_like(x, x.shape[3]) if is_wanted else None for x, is_wanted in wanted]
            _sweeps(q, k, v, mask, options).backward(materialized(g), out, statistics, *gradients)
        return *gradients, None, None


def _sweeps(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: _Options) -> Sweeps:
    how = Attending(q.shape[2], k.shape[2], options.pitch, options.scale, options.is_causal, options.rate)
    return Sweeps(how, q, k, v, _expanded(mask, q, k), options.key)


def _whole(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: _Options) -> Tensor:
    """The same result from plain operators, which have derivatives of every order but keep all weights."""
    scores = (q @ k.mT) * options.scale
    scores = scores if mask is None else scores + mask
    if options.is_causal:
        is_later = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(is_later, -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    if options.pitch:
        return (dropped(weights, options.rate, options.key) if options.rate else weights) @ v
    blocks = weights.split(BLOCK, 2)
    if options.rate:
        blocks = [
            dropped(each, options.rate, derive_key(options.key, n * BLOCK)) for n, each in enumerate(blocks)
        ]
    return torch.cat(blocks, 2) @ v


def _differentiable_backward(g: Tensor, inputs: list[Any], options: _Options) -> list[Tensor | None]:
    # Views, since one tensor may be given several times.
    q, k, v, mask = own = [x if x is None else x.view_as(x) for x in inputs]
    wanted = [x for x in own if x is not None and x.requires_grad]
    gradients = iter(torch.autograd.grad(_whole(q, k, v, mask, options), wanted, g, create_graph=True))
    return [next(gradients) if x is not None and x.requires_grad else None for x in own]


def _expanded(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    return None if mask is None else mask.expand(*q.shape[:3], k.shape[2])


def _add_to_mask(total: Tensor, queries: slice, keys: slice, change: Tensor) -> None:
    axes = tuple(axis for axis in range(4) if total.shape[axis] == 1 < change.shape[axis])
    part = total[:, :, queries if total.shape[2] > 1 else slice(None), keys]
    part.add_(sums(change, axes) if axes else change)


@covers("scaled_dot_product_attention", Way.COMPOSITE)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, rate: float = 0.0, is_causal: bool = False,
    scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    require(min(q.dim(), k.dim(), v.dim()) >= 2, "attention needs tensors of at least 2 dimensions")
    require(k.shape[-2] == v.shape[-2], "attention needs as many values as keys")
    require(q.shape[-1] == k.shape[-1], "attention needs queries and keys of one width")
    require(0 <= rate <= 1, "the rate of dropout must be between 0 and 1")
    if enable_gqa:
        k, v = (_repeat_heads(x, q.shape[-3]) for x in (k, v))
    lead = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    if mask is not None:
        require(mask.dtype in (torch.bool, q.dtype), f"an attention mask cannot be {mask.dtype}")
        mask = q.new_zeros(mask.shape).masked_fill_(~mask, -math.inf) if mask.dtype is torch.bool else mask
        mask = (
            mask[(None,) * (4 - mask.dim())] if len(lead) <= 2 else _four_axes(torch.atleast_2d(mask), lead)
        )
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    is_fused = is_fixed16() and q.numel() and v.numel() and not (mask is not None and mask.requires_grad)
    pitch = pitch_for(q.shape[-1], v.shape[-1]) if is_fused else 0
    options = _Options(scale, is_causal, rate, next_key() if rate else 0, pitch)
    attend: Any = (_Fixed16Attention if pitch else _Attention).apply
    attend = _whole if torch._C._are_functorch_transforms_active() else attend
    out = attend(*(_four_axes(x, lead) for x in (q, k, v)), mask, options)
    return out if len(lead) == 2 else out.reshape(*lead, *out.shape[2:]).contiguous()


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    require(heads % x.shape[-3] == 0, "the heads of keys and values must divide those of the queries")
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)


def _four_axes(x: Tensor, lead: tuple[int, ...]) -> Tensor:
    if x.shape[:-2] == lead and len(lead) == 2:
        return x
    return x.expand(*lead, *x.shape[-2:]).reshape(math.prod(lead[:-1]), math.prod(lead[-1:]), *x.shape[-2:])
