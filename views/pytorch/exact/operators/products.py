"""Matrix products. `linear`, `matmul` and `einsum` come down to these."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mesh.kernels.core.jit import blocks
from mesh.kernels.linalg.matmul import matmul
from mesh.views.pytorch.exact.errors import not_covered
from mesh.views.pytorch.exact.fixed16 import plan_product
from mesh.views.pytorch.exact.launch import launch
from mesh.views.pytorch.exact.operators.reductions import Terms, sums
from mesh.views.pytorch.exact.precision import is_fixed16
from mesh.views.pytorch.exact.table import Integers, Way, covers, require

#: A longer sum is cut into chains of this many terms. That depends on no other size, as the batch's.
CHAIN = 1 << 14
#: Tensor cores gain nothing on a sum this short, and a table of angles needs every bit.
_MOST_FLOAT32_TERMS = 16


def product(a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Of matrices, or of stacks with up to two axes. `out` may have any strides but its columns'."""
    shape, terms = _result_shape(a, b), a.shape[-1]
    if not is_fixed16() or terms <= _MOST_FLOAT32_TERMS or 0 in shape:
        return float32_product(a, b, bias, out)
    launch(plan_product, a, b, out := a.new_empty(shape) if out is None else out, bias)
    return out


def _result_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    left, right = a.shape, b.shape
    if left[:-2] != right[:-2] or left[-1] != right[-2] or a.dtype != b.dtype:
        raise RuntimeError(f"{list(left)} of {a.dtype} and {list(right)} of {b.dtype} cannot be multiplied")
    return *left[:-1], right[-1]


def float32_product(a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    shape, terms = _result_shape(a, b), a.shape[-1]
    if 0 < terms <= CHAIN:
        launch(matmul, a, b, out := a.new_empty(shape) if out is None else out, bias)
        return out
    parts = a.new_empty(blocks(terms, CHAIN), *shape)
    for part, left, right in zip(parts, a.split(CHAIN, -1), b.split(CHAIN, -2), strict=False):
        launch(matmul, left, right, part)
    total = sums(parts, (0,))[0]
    total = total if bias is None else total.add_(bias)
    return total if out is None else out.copy_(total)


def _of_ranks(a: Tensor, b: Tensor, *ranks: int) -> Tensor:
    require((a.dim(), b.dim()) == ranks, f"expected factors of {ranks} dimensions, not {(a.dim(), b.dim())}")
    return product(a, b[:, None])[:, 0] if ranks[1] == 1 else product(a, b)


covers("mm", Way.KERNEL, Integers.NATIVE)(lambda a, b: _of_ranks(a, b, 2, 2))
covers("bmm", Way.KERNEL, Integers.NATIVE)(lambda a, b: _of_ranks(a, b, 3, 3))
covers("mv", Way.KERNEL, Integers.NATIVE)(lambda a, b: _of_ranks(a, b, 2, 1))


@covers("dot vdot", Way.KERNEL, Integers.NATIVE)
def _dot(a: Tensor, b: Tensor) -> Tensor:
    """As (a b).sum(), since one long chain would keep one thread busy."""
    require(
        a.dim() == 1 and a.shape == b.shape and a.dtype == b.dtype, "dot needs two vectors that are alike"
    )
    return sums(a, (0,), Terms.PRODUCTS, b)[0]


def _plus(c: Tensor, result: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """alpha result + beta c, unfused. With beta = 0, c is not read."""
    c, result = c.expand(result.shape), result if alpha == 1 else result.mul_(alpha)
    return result.add_(c if beta == 1 else c * beta) if beta else result


@covers("addmm", Way.KERNEL, Integers.NATIVE)
def _addmm(c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if a.dim() == b.dim() == 2 and c.shape == b.shape[1:] and c.dtype == a.dtype and alpha == beta == 1:
        return product(a, b, c.contiguous())
    return _plus(c, _of_ranks(a, b, 2, 2), beta, alpha)


def _adding(name: str, multiply: Any) -> None:
    covers(name, Way.KERNEL, Integers.NATIVE)(lambda c, a, b, **factors: _plus(c, multiply(a, b), **factors))


_adding("baddbmm", lambda a, b: _of_ranks(a, b, 3, 3))
_adding("addbmm", lambda a, b: sums(_of_ranks(a, b, 3, 3), (0,))[0])
_adding("addmv", lambda a, b: _of_ranks(a, b, 2, 1))
_adding("addr", torch.outer)


@covers("_grouped_mm", Way.KERNEL)
def _grouped(a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Any = None, dtype: Any = None) -> Tensor:
    """For mixtures of experts. `ends` cuts the rows, columns or terms of a factor that is no stack."""
    if bias is not None:
        raise not_covered("grouped_mm with a bias")
    if ends is None:
        return _of_ranks(a, b, 3, 3)
    cuts = [slice(*pair) for pair in pairwise([0, *ends.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([_of_ranks(a[:, cut], b[cut], 2, 2) for cut in cuts])
    out = a.new_zeros(a.shape[-2], b.shape[-1])
    for cut, matrix in zip(cuts, b if a.dim() == 2 else a, strict=True):
        if a.dim() == 2:
            product(a[cut], matrix, out=out[cut])
        else:
            product(matrix, b[:, cut], out=out[:, cut])
    return out


@covers("tensordot", Way.COMPOSITE, Integers.NATIVE)
def _tensordot(a: Tensor, b: Tensor, left: list[int], right: list[int]) -> Tensor:
    """PyTorch would take other operators for a batch of one, and for some strides."""
    require(len(left) == len(right), "tensordot needs as many dimensions of both factors")
    count = len(left)
    a, b = a.movedim(left, list(range(-count, 0))), b.movedim(right, list(range(count)))
    rows, columns = a.shape[: a.dim() - count], b.shape[count:]
    terms = torch.broadcast_shapes(a.shape[len(rows) :], b.shape[:count])
    a = a.expand(rows + terms).reshape(rows.numel(), terms.numel())
    return a.mm(b.expand(terms + columns).reshape(terms.numel(), columns.numel())).view(rows + columns)


@covers("bilinear", Way.COMPOSITE)
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = (torch.einsum("...i,oij->...oj", a, weight) * b.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@covers("linalg_qr", Way.COMPOSED)
def _qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """By Householder's reflections, for `nn.init.orthogonal_`."""
    if a.dim() != 2 or mode != "reduced":
        raise not_covered("linalg.qr for a stack, or with a mode other than 'reduced'")
    r, rank, reflections = a.clone(), min(a.shape), []
    for j in range(min(rank, len(a) - 1)):
        v = r[j:, j].clone()
        is_done = ~v[1:].any()
        v[0] += torch.linalg.vector_norm(v).copysign(v[0])
        reflections.append((j, v, torch.where(is_done, 0.0, v * (2 / v.dot(v)))))
        r[j:, j:] -= reflections[-1][2].outer(float32_product(v[None], r[j:, j:])[0])
    q = torch.eye(len(a), rank, dtype=a.dtype, device=a.device)
    for j, v, scaled in reversed(reflections):
        q[j:, j:] -= scaled.outer(float32_product(v[None], q[j:, j:])[0])
    return q, r[:rank].triu()
