"""Exact mode with fixed16: its written bits, PyTorch's results in float64, and one digest on every device."""

import numpy as np
import pytest
import torch
from torch.nn import functional as fn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mesh.errors import BadValue
from mesh.torch import exact
from tests.support import fixed16
from tests.support.jobs import noise


def attend(q, k, v, **options):
    return fn.scaled_dot_product_attention(q, k, v, **options)


def padded(q, k, v):
    return attend(q, k, v, attn_mask=torch.arange(k.shape[2], device=q.device)[None] % 5 > 0)


HEADS = (2, 3, 70, 20)
#: A function, and its arguments' shapes.
CASES = {
    "linear": (fn.linear, (3, 50, 130), (67, 130), (67,)),
    "a long sum": (fn.linear, (3, 9000), (5, 9000), (5,)),
    "a long stack": (torch.bmm, (2, 3, 4100), (2, 4100, 2)),
    "a vector": (torch.mv, (20, 33), (33,)),
    "no rows": (fn.linear, (0, 40), (30, 40), (30,)),
    "convolution": (lambda *given: fn.conv2d(*given, 2, 3), (3, 3, 45, 61), (5, 3, 7, 7), (5,)),
    "transposed": (lambda *given: fn.conv_transpose2d(*given, 2, 1, 1), (2, 6, 5, 4), (6, 19, 3, 3), (19,)),
    "grouped": (lambda *given: fn.conv1d(*given, groups=2, dilation=2), (2, 16, 30), (6, 8, 3), (6,)),
    "causal": (lambda *given: attend(*given, is_causal=True), HEADS, HEADS, HEADS),
    "padded": (padded, HEADS, (2, 3, 9, 20), (2, 3, 9, 70)),
    "a masked row": (lambda q: attend(q, q, q, attn_mask=q.new_full((70, 70), -3e38).triu()), HEADS),
    "shared heads": (lambda *given: attend(*given, enable_gqa=True), HEADS, (2, 1, 9, 20), (2, 1, 9, 20)),
    "overlapping tokens": (lambda x: attend(*[x.contiguous().unfold(2, 8, 1)] * 3), (1, 2, 11)),
    "a learned mask": (lambda q, mask: attend(q, q, q, attn_mask=mask), HEADS, (3, 70, 70)),
    "deep heads": (attend, *[(1, 1, 5, 130)] * 3),
}


def results(name, change):
    function, *shapes = CASES[name]
    given = [change(torch.tensor(noise(key, *shape))).requires_grad_() for key, shape in enumerate(shapes, 1)]
    out = function(*given)
    found = out.detach(), *torch.autograd.grad(out, given, change(torch.tensor(noise(9, *out.shape))))
    return [each.cpu().numpy() for each in found]


def scattered(x):
    """The same values, with every stride changed."""
    return (
        torch.stack([x, x], -1)
        .permute(*range(x.dim())[::-1], -1)
        .contiguous()[..., 0]
        .permute(*range(x.dim())[::-1])
    )


@pytest.mark.parametrize("name", CASES)
def test_results_follow_float64_and_depend_on_neither_strides_nor_device(name, device):
    with exact(precision="fixed16"):
        ours, others = results(name, lambda x: x), results(name, lambda x: scattered(x.to(device)))
    with exact():
        plain = results(name, lambda x: x)
    # PyTorch's quick attention is wrong for overlapping tokens, and for a masked row's gradients.
    with sdpa_kernel(SDPBackend.MATH):
        rights = results(name, torch.Tensor.double)
    for result, other, right in zip(ours, others, rights, strict=True):
        assert result.tobytes() == other.tobytes()
        assert np.linalg.norm(result - right) <= 2e-4 * np.linalg.norm(right)
    stays_in_float32 = name in ("no rows", "a learned mask", "deep heads")
    assert (ours[0].tobytes() == plain[0].tobytes()) == stays_in_float32


def test_products_and_attention_have_the_written_bits(device):
    with exact(precision="fixed16"):
        y, dx, dweight, _ = results("linear", lambda x: x.to(device))
        attention = results("causal", lambda x: x.to(device))
    x, weight, g = noise(1, 150, 130), noise(2, 67, 130), noise(9, 150, 67)
    wanted = (
        fixed16.product(x, weight) + noise(3, 67),
        fixed16.product(g, weight.T),
        fixed16.product(g.T, x.T),
    )
    assert [each.tobytes() for each in (y, dx, dweight)] == [each.tobytes() for each in wanted]
    wanted = fixed16.attention(
        *(noise(key, *HEADS)[1, 2] for key in (1, 2, 3, 9)), 20**-0.5, np.tri(70, dtype=bool)
    )
    assert [each[1, 2].tobytes() for each in attention] == [each.tobytes() for each in wanted]


def test_a_table_of_angles_keeps_every_bit():
    rates, places = torch.tensor(noise(1, 1, 32, 1)), torch.arange(5000.0)[None, None]
    with exact(precision="fixed16"):
        angles = rates @ places
    assert torch.equal(angles, rates * places)


def test_attentions_dropout_is_the_same_in_every_derivative(device):
    q, v = (
        torch.tensor(noise(1, 2, 2, 140, 8), device=device),
        torch.eye(140, 100, device=device).expand(2, 2, -1, -1),
    )
    gradients = []
    for create_graph in (False, True):
        with exact(seed=3, precision="fixed16"):
            out = attend(x := q.clone().requires_grad_(), x, v, dropout_p=0.3)
            gradients += torch.autograd.grad(out.square().sum(), x, create_graph=create_graph)
    assert (out == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert gradients[1].requires_grad and (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


def test_an_inner_mode_keeps_the_precision_and_cannot_change_it():
    x = torch.tensor(noise(1, 40, 40))
    with exact(precision="Fixed16"):
        with exact(seed=1):
            inner = x @ x.T
        with pytest.raises(BadValue, match="cannot change from fixed16 to fp32"), exact(precision="fp32"):
            pass
    with exact():
        after = x @ x.T
    assert (
        inner.numpy().tobytes() == fixed16.product(x.numpy(), x.numpy()).tobytes() != after.numpy().tobytes()
    )
